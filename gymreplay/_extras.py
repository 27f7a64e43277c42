"""Optional packages, imported when they are used."""

import importlib
from types import ModuleType

from gymreplay._errors import MissingExtra


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say which of the project's extras brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtra(
            f"{error.name or module} is not installed; in gymreplay's folder, "
            f'run: pip install ".[{extra}]"'
        ) from error
