"""Optional packages, imported when they are used."""

import importlib
from types import ModuleType

from gymreplay._errors import MissingExtra


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say how to install the extra that provides it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtra(f"{error.name or module} is not installed; {_advice(extra)}") from error


def _advice(extra: str) -> str:
    """Names the extra's own packages, which is right wherever gymreplay was installed from."""
    from importlib import metadata

    try:
        requirements = metadata.requires("gymreplay") or []
    except metadata.PackageNotFoundError:  # A checkout that is on the path, but not installed.
        requirements = []
    packages = [
        f'"{requirement.partition(";")[0].strip()}"'
        for requirement in requirements
        if requirement.endswith(f'extra == "{extra}"')
    ]
    if not packages:
        return f"install gymreplay with its {extra} extra"
    return f"for gymreplay's {extra} extra, run: pip install {' '.join(packages)}"
