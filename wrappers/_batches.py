"""Rows of a vector env's batched observation."""

from __future__ import annotations

from typing import Any

import numpy as np

from gymreplay._errors import InvalidInput
from gymreplay._store.layout import Tree
from gymreplay._store.ragged import is_same
from gymreplay._store.rows import Bools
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
    for leaf in tree.leaves:
        batch = value_at(obs, leaf.path)
        rows: Any = np.asarray(batch).copy() if leaf.fixed else list(batch)
        for index in np.flatnonzero(ended):
            final = value_at(finals[0][index], leaf.path)
            if leaf.fixed and np.shape(final) != rows.shape[1:]:
                raise InvalidInput(
                    f"final_obs has shape {np.shape(final)} for {leaf.name}, not {rows.shape[1:]}; "
                    "under SAME_STEP, a vector wrapper must change it as it changes observations"
                )
            rows[index] = final
        obs = with_value(obs, leaf.path, rows if leaf.fixed else tuple(rows))
    return obs


def changed_rows(tree: Tree, before: Any, after: Any, num_envs: int) -> Bools:
    changed = np.zeros(num_envs, np.bool_)
    for leaf in tree.leaves:
        old, new = value_at(before, leaf.path), value_at(after, leaf.path)
        for index in range(num_envs):
            rows = [side[index] for side in (old, new)]
            changed[index] |= not is_same(*(map(np.asarray, rows) if leaf.fixed else rows))
    return changed
