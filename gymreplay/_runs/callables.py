"""Finding the classes and functions that a config names, and fitting its arguments to them."""

import hashlib
import importlib
import importlib.util
import inspect
import os
import re
import sys
import typing
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from gymreplay._runs.places import KeyPath, Places, suggest
from gymreplay._runs.scalars import convert

_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower().replace("-", "_")


def search_folders(places: Places) -> list[Path]:
    """Where the user's own code may be: beside the config, then in the working folder."""
    return [folder for folder in (places.folder, Path.cwd()) if folder is not None]


def expose_user_modules(places: Places) -> None:
    """An installed command does not have the user's folders on its path, as a script has."""
    sys.path.extend(str(folder) for folder in search_folders(places) if str(folder) not in sys.path)


def import_callable(reference: str, path: KeyPath, places: Places) -> Callable[..., Any]:
    """What "module:name" or "file.py:name" refers to. A fault in that code keeps its traceback."""
    source, _, name = reference.strip().rpartition(":")
    if not source or not name:
        raise places.error(path, f'must be "module:name" or "file.py:name", not {reference!r}')
    expose_user_modules(places)
    found: Any
    if source.endswith(".py"):
        found = _import_file(source, path, places)
    else:
        found = import_module(source, path, places)
    for part in name.split("."):
        if not hasattr(found, part):
            public = [each for each in dir(found) if callable(getattr(found, each, None))]
            hint = suggest(part, [each for each in public if not each.startswith("_")])
            raise places.error(path, f"names {part}, which {source} does not have; {hint}")
        found = getattr(found, part)
    if not callable(found):
        raise places.error(path, f"names {reference}, which is not a function or a class")
    return typing.cast(Callable[..., Any], found)


def import_module(name: str, path: KeyPath, places: Places) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise places.error(path, f"names {name}, which is neither a module nor a .py file")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        fix = "install it, or put it beside the config"
        raise places.error(path, f"needs the module {error.name}; {fix}") from error


def _import_file(name: str, path: KeyPath, places: Places) -> ModuleType:
    candidates = [folder / os.path.expanduser(name) for folder in search_folders(places)]
    file = next((each.resolve() for each in candidates if each.is_file()), None)
    if file is None:
        raise places.error(path, f"names {name}, which is not beside the config or in {Path.cwd()}")
    # Named after its whole path, so that it hides no module and two policy.py can both load.
    module_name = f"{file.stem}_{hashlib.sha256(os.fsencode(file)).hexdigest()[:8]}"
    if module_name in sys.modules:
        return sys.modules[module_name]
    spec = importlib.util.spec_from_file_location(module_name, file)
    assert spec is not None
    assert spec.loader is not None
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[module_name]
        raise
    return module


def fit_arguments(
    target: Callable[..., Any], given: Any, path: KeyPath, places: Places, skip: int = 0
) -> dict[str, Any]:
    """`given` as keyword arguments for `target`, after its first `skip` parameters.

    Names are checked against the signature, and values read as its annotations ask. A value that
    is not a mapping stands for the first argument.
    """
    parameters = _parameters(target)[skip:]
    names = [parameter.name for parameter in parameters if parameter.kind in _BY_NAME]
    if given is None:
        given = {}
    elif not isinstance(given, Mapping):
        if not names:
            raise places.error(path, "must be a mapping of arguments: {key: value}")
        given = {names[0]: given}
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        for key in given:
            if key not in names:
                raise places.error((*path, key), f"is not a setting; {suggest(key, names)}")
    hints = _type_hints(target)
    return {key: convert(value, hints.get(key)) for key, value in given.items()}


def parameter_names(target: Callable[..., Any]) -> list[str]:
    return [parameter.name for parameter in _parameters(target) if parameter.kind in _BY_NAME]


def _parameters(target: Callable[..., Any]) -> list[inspect.Parameter]:
    # For a Generic class, such as any wrapper, older Pythons show the signature of __new__.
    is_class = inspect.isclass(target)
    try:
        parameters = list(inspect.signature(_constructor(target)).parameters.values())
    except ValueError:  # compiled code that does not say
        return [
            inspect.Parameter("args", inspect.Parameter.VAR_POSITIONAL),
            inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD),
        ]
    return parameters[1:] if is_class else parameters


def _type_hints(target: Callable[..., Any]) -> dict[str, Any]:
    try:
        return typing.get_type_hints(_constructor(target))
    except (NameError, TypeError, AttributeError):  # annotations meant for type checkers only
        return {}


def _constructor(target: Any) -> Any:
    return target.__init__ if inspect.isclass(target) else target
