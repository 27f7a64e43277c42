"""Picking named entries out of an env's info, and out of a vector env's batched info."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gymreplay._errors import InvalidInput
from gymreplay._store.rows import Bools

# One value for each env, and which envs have one.
Column = tuple[Any, Bools]


def pick(info: Any, keys: Sequence[str]) -> dict[str, Any]:
    """The entries that are there. None counts as absent."""
    picked = {}
    for key in keys:
        value = _entry(info, key)
        if value is not None:
            picked[key] = value
    return picked


def _entry(info: Any, key: str) -> Any:
    """Slashes reach into dicts, but a name may itself hold them."""
    if not isinstance(info, Mapping):
        return None
    if key in info:
        return info[key]
    slash = key.find("/")
    while slash >= 0:
        value = _entry(info.get(key[:slash]), key[slash + 1 :])
        if value is not None:
            return value
        slash = key.find("/", slash + 1)
    return None


def column(infos: Any, key: str, num_envs: int) -> Column | None:
    """One entry of a vector env's info, batched or a list of dicts; None if no env has it."""
    if isinstance(infos, list):
        return _from_list([_entry(info, key) for info in infos])
    everyone = np.ones(num_envs, np.bool_)
    return _batched_column(infos, key, everyone)


def _batched_column(infos: Any, key: str, present: Bools) -> Column | None:
    """An entry counts where its own mask and those of the dicts around it are all true."""
    if not isinstance(infos, Mapping):
        return None
    if key in infos:
        return _unbatched(infos, key, present)
    for name, inner in infos.items():
        if key.startswith(f"{name}/"):
            found = _batched_column(inner, key[len(name) + 1 :], _masked(infos, name, present))
            if found is not None:
                return found
    return None


def _masked(infos: Mapping[str, Any], name: str, present: Bools) -> Bools:
    mask = infos.get(f"_{name}")  # ale-py gives no masks
    return present if mask is None else present & np.asarray(mask, np.bool_)


def _unbatched(infos: Mapping[str, Any], name: str, present: Bools) -> Column | None:
    values = infos[name]
    present = _masked(infos, name, present)
    if isinstance(values, Mapping):
        return _from_list(_dicts(values, present))
    if not hasattr(values, "__len__") or getattr(values, "ndim", 1) == 0 or isinstance(values, str):
        values = [values] * len(present)
    if len(values) != len(present):
        raise InvalidInput(
            f"info[{name!r}] has {len(values)} rows, but the vector env has {len(present)} envs"
        )
    if isinstance(values, list | tuple) or values.dtype == object:
        return _from_list([row if has else None for row, has in zip(values, present, strict=True)])
    return (values, present) if present.any() else None


def _dicts(batched: Mapping[str, Any], present: Bools) -> list[dict[str, Any] | None]:
    """A batched dict as the dict that each env gave."""
    dicts: list[dict[str, Any]] = [{} for _ in present]
    for name in batched:
        is_mask = isinstance(name, str) and name.startswith("_") and name[1:] in batched
        found = None if is_mask else _unbatched(batched, name, present)
        if found is not None:
            for index in np.flatnonzero(found[1]):
                dicts[index][name] = found[0][index]
    return [one if has else None for one, has in zip(dicts, present, strict=True)]


def _from_list(values: list[Any]) -> Column | None:
    present = np.array([value is not None for value in values], np.bool_)
    return (values, present) if present.any() else None


def columns(infos: Any, keys: Sequence[str], num_envs: int) -> dict[str, Column]:
    found = {key: column(infos, key, num_envs) for key in keys}
    return {key: one for key, one in found.items() if one is not None}


def columns_at_ends(
    infos: Any, keys: Sequence[str], ended: Bools, outer_keys: Sequence[str]
) -> dict[str, Column]:
    """The step's own entries under SAME_STEP, where an env that `ended` shows its reset's instead.

    Vector wrappers write `outer_keys` at the top level, about the step, whether it ended or not.
    """
    merged = {}
    for key in keys:
        found = column(infos, key, len(ended))
        if key.partition("/")[0] not in outer_keys:
            found = _either(ended, column(infos, f"final_info/{key}", len(ended)), found)
        if found is not None:
            merged[key] = found
    return merged


def _either(choice: Bools, if_true: Column | None, if_false: Column | None) -> Column | None:
    values = []
    for index, chosen in enumerate(choice):
        source = if_true if chosen else if_false
        values.append(source[0][index] if source is not None and source[1][index] else None)
    return _from_list(values)
