"""`key.path=value` changes to a config's data, made before it is checked."""

from typing import Any

from gymreplay._errors import ConfigError
from gymreplay._runs.document import MAX_DEPTH, read_value
from gymreplay._runs.places import KeyPath, Place, Places, dotted
from gymreplay._runs.settings import SECTIONS, VIEWS, kind_of, view_arguments

ORIGIN = "override"

# Setting one of these takes the place of the file's other.
_RIVALS: dict[KeyPath, str] = {
    ("run", "steps"): "episodes",
    ("run", "episodes"): "steps",
    ("policy", "factory"): "function",
}


def apply_override(data: dict[Any, Any], override: str, places: Places) -> None:
    """Change `data` in place. Numbers in the path count the entries of a list from 0."""
    name, equals, text = override.partition("=")
    keys = name.strip().split(".")
    if not equals or not all(keys) or len(keys) > MAX_DEPTH:
        raise ConfigError(f"{ORIGIN}: {override!r} is not key.path=value, as in run.steps=1000")

    section: Any = data
    path: KeyPath = ()
    for word in keys[:-1]:
        key = _key_in(section, word, path)
        path = (*path, key)
        places.by_path.setdefault(path, Place(ORIGIN))
        inner = section[key] if isinstance(section, list) else section.get(key)
        section[key] = _as_section(inner, path)
        section = section[key]
    key = _key_in(section, keys[-1], path)
    path = (*path, key)

    for stale in [known for known in places.by_path if known[: len(path)] == path]:
        del places.by_path[stale]
    value = read_value(text.strip(), path, places, ORIGIN)
    for rival in _displaced(section, path, value):
        if places.origin((*path[:-1], rival)) != ORIGIN or rival == "function":
            section.pop(rival, None)
    section[key] = value


def _key_in(section: Any, word: str, path: KeyPath) -> Any:
    if not isinstance(section, list):
        return word
    if word in map(str, range(len(section))):
        return int(word)
    raise ConfigError(
        f"{ORIGIN}: {dotted(path)} is a list of {len(section)}, so it has no entry {word}; "
        f"count from 0, or give the whole list: '{dotted(path)}=[...]'"
    )


def _as_section(value: Any, path: KeyPath) -> Any:
    if isinstance(value, dict | list):
        return value
    if value is None:
        return {}
    section = SECTIONS.get(dotted(path))
    if section is not None and section.shorthand:
        return {section.shorthand: value}
    if isinstance(value, str) and isinstance(path[-1], int):
        return {value: {}}  # a wrapper or a transform that had no arguments
    raise ConfigError(f"{ORIGIN}: {dotted(path)} is a single value, with no settings below it")


def _displaced(section: Any, path: KeyPath, value: Any) -> list[str]:
    """The settings beside `path` that make no sense once it has this value."""
    if not isinstance(section, dict) or value is None:
        return []
    if path in _RIVALS:
        return [_RIVALS[path]]
    old, new = kind_of(section), kind_of({"kind": value})
    if path == ("buffer", "kind") and old in VIEWS and new in VIEWS:
        return [name for name in view_arguments(old) if name not in view_arguments(new)]
    return []
