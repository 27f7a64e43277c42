"""What a dataset's provenance must look like, so that no command needs to doubt it."""

from typing import Any

_NOTHING = type(None)
_ENV = {
    "env_id": (str, _NOTHING),
    "wrappers": [{"name": str, "kwargs": (dict, _NOTHING)}],
}
# A dict gives the types of the keys that are there, and a list that of each entry.
_SHAPE = {
    "sources": [_ENV],
    "versions": dict,
    "resumes": list,
    "converted_from": {"metadata": dict, "num_trajectories": int},
}


def check_provenance(provenance: Any) -> None:
    """Raises ValueError unless it is plain JSON, with the right types where it is read."""
    _require_json(provenance)
    _require("provenance", provenance, _SHAPE)


def _require_json(value: Any) -> None:
    pending = [value]
    for each in pending:
        if isinstance(each, dict) and all(isinstance(key, str) for key in each):
            pending += each.values()
        elif isinstance(each, list):
            pending += each
        elif type(each) not in (str, int, float, bool, _NOTHING):
            raise ValueError(f"provenance has a {type(each).__name__} that is not JSON")


def _require(name: str, value: Any, shape: Any) -> None:
    if not isinstance(value, type(shape) if isinstance(shape, dict | list) else shape):
        raise ValueError(f"{name} cannot be {value!r:.40}")
    if isinstance(shape, dict):
        for key in shape.keys() & set(value):
            _require(f"{name}.{key}", value[key], shape[key])
    elif isinstance(shape, list):
        for place, entry in enumerate(value):
            _require(f"{name}.{place}", entry, shape[0])
