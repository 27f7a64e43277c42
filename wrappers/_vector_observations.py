"""Rows of a vector env's batched observation."""

from __future__ import annotations

from typing import Any

import numpy as np

from gymreplay._errors import InvalidInput
from gymreplay._store.layout import Leaf, Tree
from gymreplay._store.ragged import is_same
from gymreplay._store.rows import Array, Bools
from gymreplay._store.values import as_array, leaf_array
from gymreplay.wrappers._infos import column
from gymreplay.wrappers._nested import value_at, with_value


def with_final_observations(tree: Tree, obs: Any, infos: Any, ended: Bools) -> Any:
    """For SAME_STEP: a copy of the batch in which envs that `ended` show their last one."""
    finals = column(infos, "final_obs", len(ended))
    if finals is None or not finals[1][ended].all():
        raise InvalidInput(
            'an episode ended under SAME_STEP, but info has no "final_obs" for it; if the env '
            "resets in another way, correct its autoreset_mode"
        )
    envs = np.flatnonzero(ended).tolist()
    of_each_env = [tree.flatten(finals[0][env]) for env in envs]
    for place, (leaf, batch) in enumerate(zip(tree.leaves, tree.flatten(obs), strict=True)):
        rows: Any = leaf_array(leaf, batch, len(ended)).copy() if leaf.fixed else list(batch)
        for env, parts in zip(envs, of_each_env, strict=True):
            rows[env] = _checked_final(leaf, parts[place]) if leaf.fixed else parts[place]
        obs = with_value(obs, leaf.path, rows if leaf.fixed else tuple(rows))
    return obs


def _checked_final(leaf: Leaf, final: Any) -> Array:
    shape = as_array(leaf.name, final).shape
    if shape != leaf.shape:
        raise InvalidInput(
            f"final_obs has shape {shape} for {leaf.name}, but its space says {leaf.shape}; "
            "the env must end on an observation of its space, and under SAME_STEP a vector "
            "wrapper must change final_obs as it changes observations"
        )
    return leaf_array(leaf, final)


def changed_rows(tree: Tree, before: Any, after: Any, num_envs: int) -> Bools:
    changed = np.zeros(num_envs, np.bool_)
    for leaf in tree.leaves:
        old, new = value_at(before, leaf.path), value_at(after, leaf.path)
        if leaf.fixed:
            old, new = as_array(leaf.name, old), as_array(leaf.name, new)
        for index in range(num_envs):
            changed[index] |= not is_same(old[index], new[index])
    return changed
