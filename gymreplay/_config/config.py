"""Loads a config from a file, a shipped name or a dict, and explains validation errors."""

import os
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from gymreplay import configs
from gymreplay._config.overrides import apply_overrides
from gymreplay._config.scalars import LimitExceeded
from gymreplay._config.settings import VIEWS, Settings
from gymreplay._config.source_locations import KeyPath, Places, suggest
from gymreplay._config.yaml_reader import SizeCounter, read_file
from gymreplay._errors import ConfigError

if TYPE_CHECKING:
    from gymreplay._datasets.filesystem.locations import Location
    from gymreplay._datasets.json_codec import JSON

Source = str | os.PathLike[str] | Mapping[str, object]

# What each kind of pydantic error expects. Braces are filled from the error's context.
_WANTED = {
    "int_type": "a whole number, such as 20000, 2e4 or 20k",
    "float_type": "a number",
    "finite_number": "a finite number",
    "bool_type": "true or false",
    "string_type": "text (put it in quotes)",
    "string_unicode": "valid Unicode text",
    "string_too_short": "some text",
    "list_type": "a list",
    "dict_type": "a mapping of key: value",
    "model_type": "a mapping of key: value",
    "literal_error": "{expected}",
    "greater_than": "above {gt}",
    "greater_than_equal": "at least {ge}",
    "less_than_equal": "at most {le}",
    "less_than": "below {lt}",
}
# For a setting with several forms, each of pydantic's errors names only one.
_FORMS: dict[KeyPath, str] = {
    ("buffer", "kind"): f"one of {', '.join(VIEWS)}",
    ("buffer", "compress"): "true, false or auto",
    ("buffer", "priority"): "true, false or its arguments, as in {alpha: 0.6}",
}


@dataclass(frozen=True)
class Config:
    """Validated settings, and where each was written."""

    settings: Settings
    places: Places

    @property
    def output(self) -> "Location | None":
        """Its text suits messages: a relative path stays relative, and a URI hides credentials."""
        output = self.settings.output
        if output is None:
            return None
        from gymreplay._datasets.filesystem.locations import (  # pyarrow is slow to load
            as_location,
            is_uri,
        )

        with self.places.blame("output"):
            return as_location(output) if is_uri(output) else Path(os.path.expanduser(output))

    @property
    def action_seed(self) -> int:
        """With the env's own seed, random actions would repeat the env's random numbers."""
        sequence = np.random.SeedSequence(self.settings.run.seed, spawn_key=(1,))
        return int(sequence.generate_state(1)[0])

    def resolved(self) -> "dict[str, JSON]":
        """JSON data with every default filled in. It is itself a config."""
        data: dict[str, JSON] = _plain(self.settings.model_dump(), as_json=True)
        return data

    def for_provenance(self) -> "dict[str, JSON]":
        """Like `resolved`, without any credentials in the output's URI."""
        if self.settings.output is None:
            return self.resolved()
        from gymreplay._datasets.filesystem.locations import without_secrets

        return self.resolved() | {"output": without_secrets(self.settings.output)}


def load_config(source: Source, overrides: Iterable[str] = ()) -> Config:
    """Read and validate a config, or raise a ConfigError that says where it is wrong."""
    size = SizeCounter()
    if isinstance(source, Mapping):
        try:
            size.add_all(source)
        except LimitExceeded as error:
            raise ConfigError(f"config: {error}") from None
        data, places = _plain(source), Places("config")
    elif isinstance(source, str | os.PathLike):
        data, places = read_file(*_find(os.fspath(source)), size)
    else:
        raise ConfigError(f"a config is a path, a name or a dict, not {reprlib.repr(source)}")
    if data is None:
        data = {}
    if not isinstance(data, dict):
        raise places.error((), "must be a mapping of settings, such as `env: {id: CartPole-v1}`")

    # Keys that start with x- are ignored, so that users can define anchors there.
    data = {key: value for key, value in data.items() if not str(key).startswith("x-")}
    apply_overrides(data, overrides, places, size)
    typed = places.by_path.get(("output",))
    if typed and isinstance(data.get("output"), int | float):
        data["output"] = typed.text  # a folder named 007 or 1e6

    try:
        return Config(Settings.model_validate(data), places)
    except ValidationError as error:
        raise _explain(error.errors()[0], places) from None


def shipped_configs() -> dict[str, Path]:
    folder = Path(configs.__file__).parent
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def _find(name: str) -> tuple[Path, str]:
    """The file, and its name for messages. The user's own file wins over a shipped one."""
    path = Path(os.path.expanduser(name))
    shipped = shipped_configs()
    if os.path.exists(path) and not os.path.isdir(path):
        return path, name
    if name in shipped:
        return shipped[name], shipped[name].name
    problem = "is a folder, not a YAML file" if os.path.isdir(path) else "is not a file"
    hint = suggest(path.stem, shipped)
    raise ConfigError(f"{name} {problem}, nor the name of a shipped config; {hint}")


def _plain(value: object, as_json: bool = False) -> Any:
    """A copy made of dicts and lists. With `as_json`, other objects become their repr."""
    if isinstance(value, Mapping):
        return {
            str(key) if as_json else key: _plain(inner, as_json) for key, inner in value.items()
        }
    if isinstance(value, list) or (as_json and isinstance(value, tuple)):
        return [_plain(inner, as_json) for inner in value]
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if as_json and not isinstance(value, str | int | float | None):
        return repr(value)
    return value


def _explain(error: ErrorDetails, places: Places) -> ConfigError:
    path: KeyPath = error["loc"]
    if path[:1] == ("buffer",):
        path = ("buffer", *path[2:])  # pydantic puts the kind in between
    context = error.get("ctx", {})

    if error["type"] == "setting_error":
        return places.error((*path, *context["path"]), context["problem"])
    if error["type"] == "union_tag_invalid":
        kind, shown = context["tag"], reprlib.repr(context["tag"])
        return places.error((*path, "kind"), f"cannot be {shown}; {suggest(kind, VIEWS)}")
    if error["type"] == "missing":
        return places.error(path, "is missing; add it")
    if path[-1:] == ("[key]",):
        return places.error(path[:-1], "is not a name; keys here are text, so put it in quotes")
    if error["type"] == "too_long":
        return places.error(path, f"can have at most {context['max_length']} entries")
    if error["type"] not in _WANTED:
        return places.error(path, f"is not valid: {error['msg']}")

    wanted = _WANTED[error["type"]].format(**context)
    if path[:2] in _FORMS:
        path, wanted = path[:2], _FORMS[path[:2]]
    if error["input"] is None:
        return places.error(path, f"has no value; it must be {wanted}")
    typed = places.by_path.get(path)
    given = reprlib.repr(typed.text if typed and typed.text else error["input"])
    return places.error(path, f"must be {wanted}, not {given}")
