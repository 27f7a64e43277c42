"""`buffer[...]`, `episode` and `update`: steps as they are stored, as NumPy arrays."""

import math
from typing import Any

import numpy as np

from gymreplay._buffer.writers.env_writer import Named, named_values
from gymreplay._errors import InvalidInput
from gymreplay._sampling.extras import (
    STEPLESS,
    STEPLESS_NAME,
    observation_extras,
    step_extras,
    stored_weights,
    write_stepless,
)
from gymreplay._sampling.index import STEPS, ItemRule
from gymreplay._sampling.keys import checked_ranks
from gymreplay._sampling.sampler import Sampler
from gymreplay._store.layout import Tree
from gymreplay._store.rows import (
    EXTRAS,
    OBS_EXTRAS,
    TERMINATED,
    TRUNCATED,
    Ints,
    Sparse,
    objects,
)
from gymreplay._store.store import Store
from gymreplay._store.values import as_array, extra_values, host_array

FIELDS = ("obs", "action", "reward", "next_obs", "terminated", "truncated", "step", "key", "weight")


def read_index(sampler: Sampler, index: Any) -> Any:
    """The result of `buffer[index]`."""
    store, steps = sampler.store, sampler.indexes.get(ItemRule(STEPS))
    if isinstance(index, str):
        return read_field(store, steps.keys_at(np.arange(steps.count, dtype=np.int64)), index)
    if isinstance(index, slice):
        index = np.arange(*index.indices(steps.count), dtype=np.int64)
    keys = steps.keys_at(checked_ranks(index, steps.count))
    fields = {name: read_field(store, keys, name) for name in FIELDS}
    fields |= _read_extras(store, store.pool.rows_of(keys), store.pool.rows_of(keys + 1))
    return fields if host_array(index).ndim else pick(fields, 0)


def read_field(store: Store, keys: Ints, name: str) -> Any:
    """One field, or one extra, of the steps with these keys."""
    pool, layout = store.pool, store.layout
    rows, next_rows = pool.rows_of(keys), pool.rows_of(keys + 1)
    match name:
        case "obs" | "next_obs" | "action":
            if layout is None:
                return np.zeros(0)
            tree = layout.action if name == "action" else layout.obs
            return _read_tree(store, tree, rows if name == "obs" else next_rows)
        case "reward":
            return pool.header("reward", next_rows)
        case "terminated" | "truncated":
            bit = TERMINATED if name == "terminated" else TRUNCATED
            return pool.header("flags", next_rows) & bit != 0
        case "step":
            return pool.header("step", rows).astype(np.int64)
        case "key":
            return keys
        case "weight":
            return stored_weights(store, keys, np.dtype(np.float64))
    extras = _read_extras(store, rows, next_rows)
    if name in extras:
        return extras[name]
    if name in extras["extras"]:
        return extras["extras"][name]
    known = ", ".join([*FIELDS, *extras, *extras["extras"]])
    raise KeyError(f"the buffer has no column {name!r}; it has {known}")


def pick(fields: Any, place: int) -> Any:
    """One step of a batch of fields. Absent text is "", which a DataLoader can collate."""
    if isinstance(fields, dict):
        return {name: pick(member, place) for name, member in fields.items()}
    if isinstance(fields, tuple):
        return tuple(pick(member, place) for member in fields)
    value = fields[place]
    if isinstance(value, list):  # Along a time axis.
        return ["" if member is None else member for member in value]
    return "" if value is None else value


def read_episode(store: Store, number: int) -> dict[str, Any]:
    episodes, pool = store.pool.finished_episodes(), store.pool
    if not -len(episodes) <= number < len(episodes):
        raise IndexError(f"there is no episode {number}: the buffer holds {len(episodes)}")
    keys = np.arange(episodes["first"][number], episodes["last"][number] + 1, dtype=np.int64)
    rows = pool.rows_of(keys)
    if pool.header("age", rows)[-1] != len(rows) - 1:
        raise InvalidInput(f"episode {number} has gaps; read its steps one by one, with buffer[i]")
    assert store.layout is not None
    names = ("action", "reward", "terminated", "truncated")
    return {
        "obs": _read_tree(store, store.layout.obs, rows),
        **{name: read_field(store, keys[:-1], name) for name in names},
        "keys": keys[:-1],
        **_read_extras(store, rows[:-1], rows[1:]),
    }


def rewrite_extras(store: Store, keys: Ints, extras: Named, dry_run: bool = False) -> None:
    """Overwrite extras at the keys that are still held, or raise and change nothing."""
    rows, next_rows = store.pool.step_rows(keys.ravel())
    sparse, places = {}, {}
    for name, given in named_values(extras):
        of_obs = name in store.sparse.of_observations
        is_new = not of_obs and name not in store.sparse.of_steps
        is_field = is_new and name in FIELDS and name != "weight"
        if is_field or name in ("priority", STEPLESS_NAME):
            fix = "use update_priorities" if name == "priority" else "give an extra another name"
            raise InvalidInput(f"update rewrites extras, and cannot change a step's {name}; {fix}")
        column = (OBS_EXTRAS if of_obs else EXTRAS) + name
        flat = _flatten(column, given, keys.shape)
        places[column], values = extra_values(column, flat, keys.size, wanted=rows >= 0)
        sparse[column] = Sparse(rows[places[column]], values)
        if not of_obs and len(stepless := rows[places[column] & (next_rows < 0)]):
            sparse[STEPLESS] = Sparse(stepless[:1], objects([{}]))  # Only to create the column.
    if dry_run:
        store.sparse.admit(sparse, dry_run=True)
        return
    store.note_change()
    for column, (own_rows, values) in store.sparse.admit(sparse).items():
        if column.startswith(EXTRAS):
            targets = next_rows[places[column]]
            if (is_stepless := targets < 0).any():
                name = column.removeprefix(EXTRAS)
                write_stepless(store.sparse, name, own_rows[is_stepless], values[is_stepless])
                targets, values = targets[~is_stepless], values[~is_stepless]
            if len(targets):
                store.sparse.columns[column].write(targets, values)
        elif column != STEPLESS:
            store.sparse.columns[column].write(own_rows, values)


def _flatten(name: str, values: Any, shape: tuple[int, ...]) -> Any:
    try:
        array = as_array(name, values)
    except InvalidInput:
        array = np.array(values, object) if shape else objects([values]).reshape(())
    if array.shape[: len(shape)] != shape:
        raise InvalidInput(f"{name} has the shape {array.shape}; start it with the keys' {shape}")
    return array.reshape(math.prod(shape), *array.shape[len(shape) :])


def _read_tree(store: Store, tree: Tree, rows: Ints) -> Any:
    return tree.unflatten([_listed(store.gather_on_host(leaf, rows)) for leaf in tree.leaves])


def _read_extras(store: Store, rows: Ints, next_rows: Ints) -> dict[str, dict[str, Any]]:
    own = [*step_extras(store.sparse, rows, next_rows), *observation_extras(store.sparse, rows)]
    fields = {
        "extras": {name: _listed(values) for name, values, _ in own},
        "present": {name: present for name, _, present in own},
    }
    if following := list(observation_extras(store.sparse, next_rows)):
        fields["next_extras"] = {name: _listed(values) for name, values, _ in following}
        fields["next_present"] = {name: present for name, _, present in following}
    return fields


def _listed(values: Any) -> Any:
    return values.tolist() if values.dtype.hasobject else values
