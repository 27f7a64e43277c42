"""The recorder of a vector env."""

import itertools
import warnings
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from numpy.typing import ArrayLike

from gymreplay._buffer.destination import destination_of
from gymreplay._buffer.writers.row_builder import Leaves
from gymreplay._buffer.writers.vector_writer import Extras
from gymreplay._errors import InvalidInput
from gymreplay._store.layout import Leaf, Tree
from gymreplay._store.ragged import is_same
from gymreplay._store.rows import Array, Bools
from gymreplay._store.values import as_array, leaf_array
from gymreplay._transforms import Stack
from gymreplay.wrappers._gymnasium_compat import VectorSource
from gymreplay.wrappers._infos import ExtraNames, Names, column, columns
from gymreplay.wrappers._nested import copied, value_at, with_value
from gymreplay.wrappers._provenance import (
    UNSEEDED,
    ResetCall,
    log_reset,
    reset_call,
    unrecorded_steps,
)
from gymreplay.wrappers._recorder import LEFT_OUT, Buffer, Recorder, ResetNeeded

Step = tuple[Any, Any, Any, Any, dict[str, Any]]


class RecordVector(Recorder[Buffer], VectorWrapper):  # Not generic before Gymnasium 1.4.
    """`Record` for any vector env, in any autoreset mode. An autoreset is never a step.

    >>> import gymnasium as gym, gymreplay as gr
    >>> envs = RecordVector(gym.make_vec("CartPole-v1", 4), gr.ReplayBuffer(1000))
    >>> _ = envs.reset(seed=0)
    >>> _ = envs.step(envs.action_space.sample())
    >>> len(envs.buffer)
    4
    """

    def __init__(
        self,
        envs: VectorEnv,
        buffer: Buffer,
        *,
        info_keys: Names = (),
        obs_info_keys: Names = (),
        ragged_keys: Names = (),
        stacked: int | Stack | None = None,
    ) -> None:
        if not isinstance(envs, VectorEnv):
            raise InvalidInput(
                f"RecordVector takes a gymnasium.vector.VectorEnv, not {type(envs).__name__}; "
                "use Record for one env"
            )
        super().__init__(envs)
        self._count = count = envs.num_envs
        extras = ExtraNames(info_keys, obs_info_keys, ragged_keys)
        self._source = source = VectorSource(envs)
        self._attach(envs, buffer, extras, source.layers, stacked, source.provenance)
        self._tree = Tree("obs", envs.single_observation_space)
        source.guard_final_observations()
        self._writer = destination_of(buffer).open_vector_writer(count)
        self._recording = np.ones(count, np.bool_)
        self._annotations: dict[str, tuple[object, Bools | None]] = {}
        # Envs that may not step until they are reset explicitly.
        self._halted = np.ones(count, np.bool_)
        # Envs whose next step is an autoreset, and those for which it may be.
        self._restarting = np.zeros(count, np.bool_)
        self._may_restart = np.zeros(count, np.bool_)
        self._all_envs = np.ones(count, np.bool_)
        # Envs that a failed call may have moved. They are cut at the next call, not at once, so
        # that a flush in between lets a dataset tell these episodes from finished ones.
        self._failed: Bools | None = None
        # Each env's resets since its last recorded step, which a replay needs.
        self._resets: dict[int, list[ResetCall]] = {}
        # Whether a partial reset may change other envs, which only their observations reveal.
        self._compares_obs = not (source.honours_reset_mask and source.keeps_observations)
        self._last_obs: object = None

    @property
    def recording(self) -> Bools:
        """Which envs are recorded: bool (num_envs,), to be changed in place or assigned.

        A step where it is false is left out, and cuts that env's episode. Recording resumes with
        the env's next episode. This is how a run stops at an exact total.
        """
        return self._recording

    @recording.setter
    def recording(self, value: ArrayLike) -> None:
        """Takes one bool for all envs, or one for each."""
        flags = np.asarray(value)
        if flags.dtype != np.bool_ or flags.shape not in ((), (self._count,)):
            raise InvalidInput(f"recording must be one bool or {self._count}, not {value!r}")
        self._recording[:] = flags

    def annotate(self, **extras: Any) -> None:
        """Attaches named values, one row for each env, to the next step.

        They are checked and copied now. Rows that fall on an autoreset are dropped.
        """
        self._extras.refuse_taken(extras)
        marked = {name: self._extras.marked_rows(name, rows) for name, rows in extras.items()}
        self._annotations.update(self._writer.check_extras(marked))

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Resets all envs, or those in `options["reset_mask"]`. Their running episodes are cut."""
        mask = self._reset_mask(options)
        seeds = self._source.seeds(seed, mask)
        passed_on = {key: value for key, value in (options or {}).items() if key != "reset_mask"}
        names = itertools.cycle(self._env_names)
        calls = [reset_call(one, passed_on, next(names)) for one in seeds]
        if self._is_closed:  # Closing released its lanes.
            self._halted = self._all_envs
            destination = destination_of(self.buffer)
            self._writer, self._is_closed = destination.open_vector_writer(self._count), False
        # Gymnasium pops the mask, which would make the caller's next partial reset a full one.
        options = options and dict(options)
        if options and "reset_mask" in options and self._source.honours_reset_mask:
            options["reset_mask"] = mask.copy()  # Gymnasium accepts only a NumPy mask.
        if self._failed is not None:
            self._recover(self._failed, ~mask)
        try:
            self._halt(mask)
            obs, infos = self.env.reset(seed=seed, options=options)
            self._record_reset(mask, obs, infos, calls)
        except BaseException:
            self._failed = self._all_envs if self._compares_obs else mask
            raise
        return obs, infos

    def step(self, actions: Any) -> Step:
        """Steps the envs and records their steps. Actions that cannot be stored are not taken.

        If an env raises, or Ctrl-C interrupts this call, only some envs may have moved or reset.
        Running episodes are then cut, and recording resumes with each env's next episode.
        """
        # On small arrays, count_nonzero is several times quicker than any().
        if self._is_closed or np.count_nonzero(self._halted):
            raise ResetNeeded(
                f"cannot step: envs {np.flatnonzero(self._halted | self._is_closed).tolist()} are "
                "in no episode (not reset yet, ended with autoreset disabled, stopped by an error, "
                "or closed); call reset()"
            )
        packed, result = self._writer.pack_action(actions), None
        if self._failed is not None:
            self._recover(self._failed, self._all_envs)
        try:
            annotations, self._annotations = self._annotations, {}
            is_unsure = self._source.may_reset_twice and self._may_restart.any()
            steps_before = self._source.steps_taken() if is_unsure else None
            result = self.env.step(actions)
            if steps_before is not None:
                self._restarting = self._source.steps_taken() == steps_before
                self._writer.cut(self._restarting)
                self._may_restart[:] = False
            self._record(packed, annotations, *result)
        except BaseException as error:
            self._failed = self._all_envs  # Before any call, which a second Ctrl-C can interrupt.
            if result is not None and isinstance(error, InvalidInput):
                self._halted = self._all_envs
                self._spaces.check(self.env, result[0], self._count)
            raise
        return result

    def close(self, **kwargs: Any) -> None:
        """Cuts running episodes, flushes the buffer's dataset and closes the envs."""
        self._halted, self._is_closed = self._all_envs, True
        try:
            self._writer.close()
        finally:
            self.env.close(**kwargs)
        self._extras.warn_of_unseen()

    def _recover(self, failed: Bools, continuing: Bools) -> None:
        """Cut the episodes of the envs that `failed`, and mark their autoreset state unknown."""
        self._leave_out(failed)
        self._restarting, self._may_restart = self._restarting & ~failed, self._may_restart | failed
        self._last_obs = self._failed = None
        if (failed & continuing & self._recording & ~self._halted).any():
            warnings.warn(LEFT_OUT, stacklevel=3)

    def _record_reset(
        self, mask: Bools, obs: object, infos: object, calls: list[ResetCall]
    ) -> None:
        try:
            if self._compares_obs and not mask.all():
                mask = self._really_reset(mask, obs)
                self._halt(mask)
            self._source.confirm_restarts(infos, mask, explicit=True)
            self._begin(mask, obs, infos, calls)
        except InvalidInput:
            self._spaces.check(self.env, obs, self._count)
            raise
        if self._source.may_reset_twice:
            self._may_restart |= self._restarting & mask
        self._restarting = self._restarting & ~mask
        if (pending := self._source.pending_autoresets()) is not None:
            self._restarting = pending
            self._writer.cut(pending)
        self._halted = self._halted & ~mask
        self._last_obs = copied(obs) if self._compares_obs else None

    def _record(
        self,
        packed: Leaves,
        annotations: Extras,
        obs: object,
        rewards: object,
        terminated: object,
        truncated: object,
        infos: object,
    ) -> None:
        mode, names = self._source.mode, self._extras
        ended = np.logical_or(as_array("terminated", terminated), as_array("truncated", truncated))
        restarted = ended if mode is AutoresetMode.SAME_STEP else self._restarting
        any_restarted = np.count_nonzero(restarted) > 0
        if any_restarted:
            self._source.confirm_restarts(infos, restarted)
        # The envs for which `obs` and `infos` are those of a reset, and not of their step.
        was_reset = ended if any_restarted and mode is AutoresetMode.SAME_STEP else None

        if np.count_nonzero(self._recording) < self._count:
            self._leave_out(~(self._recording | self._restarting))
        mask = self._writer.running  # Excludes envs that are autoresetting.
        next_obs = obs
        if was_reset is not None and (finished := was_reset & mask).any():
            next_obs = with_final_observations(self._tree, obs, infos, finished)
        if self._stored is not None:
            next_obs = self._stored(next_obs, False, mask)
        extras = self._entries(infos, names.of_steps, was_reset)
        if annotations:
            extras = {**extras, **self._marked(annotations)}
        obs_extras = self._entries(infos, names.of_observations, was_reset)
        self._writer.append(
            mask, packed, next_obs, rewards, terminated, truncated, extras, obs_extras
        )
        if names.unseen:
            steps, has_ended = int(np.count_nonzero(mask)), bool((ended & mask).any())
            names.note(_present_names({**extras, **obs_extras}, mask), steps, ended=has_ended)
        if self._resets:
            self._resets = {env: calls for env, calls in self._resets.items() if not mask[env]}

        if any_restarted:
            self._begin(restarted, obs, infos, None)
        if mode is AutoresetMode.NEXT_STEP:
            self._restarting = ended
        elif mode is AutoresetMode.DISABLED:
            self._halted = ended
        if self._compares_obs:
            self._last_obs = copied(obs)

    def _leave_out(self, mask: Bools) -> None:
        self._writer.cut(mask)
        for env in np.flatnonzero(mask).tolist():
            self._resets[env] = unrecorded_steps()

    def _entries(self, infos: object, keys: tuple[str, ...], was_reset: Bools | None) -> Extras:
        if not keys:
            return {}
        outer_keys = self._source.outer_info_keys
        return self._marked(columns(infos, keys, self._count, was_reset, outer_keys))

    def _marked(self, extras: Extras) -> Extras:
        mark = self._extras.marked_rows
        return {name: (mark(name, rows), present) for name, (rows, present) in extras.items()}

    def _begin(
        self, mask: Bools, obs: object, infos: object, calls: list[ResetCall] | None
    ) -> None:
        """`calls` are those of an explicit reset; None for an autoreset."""
        resets: list[list[ResetCall] | None] = [None] * self._count
        for env in mask.nonzero()[0].tolist():
            history = self._resets.setdefault(env, [])
            resets[env] = log_reset(history, UNSEEDED if calls is None else calls[env])
        stored = obs if self._stored is None else self._stored(obs, True, mask)
        obs_extras = self._entries(infos, self._extras.of_observations, None)
        if self._extras.unseen:
            self._extras.note(_present_names(obs_extras, mask))
        self._writer.begin(mask, stored, obs_extras, resets if any(resets) else None)

    def _halt(self, mask: Bools) -> None:
        self._halted = self._halted | mask
        self._writer.cut(mask)

    def _reset_mask(self, options: dict[str, Any] | None) -> Bools:
        if options is None or "reset_mask" not in options:
            return np.ones(self._count, np.bool_)
        given = options["reset_mask"]
        mask = as_array("reset_mask", given) if hasattr(given, "shape") else None
        if mask is None or mask.dtype != bool or mask.shape != (self._count,):
            raise InvalidInput(
                f"reset_mask must be an array or tensor of {self._count} bools, not {given!r}"
            )
        return mask.copy()

    def _really_reset(self, mask: Bools, obs: object) -> Bools:
        """The envs that were reset, judged by the data: a partial reset may affect others too."""
        if self._last_obs is None:
            return mask
        others = changed_rows(self._tree, self._last_obs, obs, self._count) & ~mask
        if others.any() and not self._source.honours_reset_mask:
            return np.ones(self._count, np.bool_)  # As Gymnasium's native CartPole does.
        # A vector wrapper changed these observations, and the agent will act on the new ones.
        return mask | (others & self._writer.running & ~self._halted)


def _present_names(extras: Extras, mask: Bools) -> list[str]:
    """The names for which one of the chosen envs has a value."""
    return [
        name for name, (_, present) in extras.items() if present is None or (present & mask).any()
    ]


def with_final_observations(tree: Tree, obs: object, infos: object, ended: Bools) -> object:
    """For SAME_STEP: a copy of `obs` with the final observations of the envs that `ended`."""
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


def _checked_final(leaf: Leaf, final: object) -> Array:
    shape = as_array(leaf.name, final).shape
    if shape != leaf.shape:
        raise InvalidInput(
            f"final_obs has shape {shape} for {leaf.name}, but its space says {leaf.shape}; "
            "the env must end on an observation of its space, and under SAME_STEP a vector "
            "wrapper must change final_obs as it changes observations"
        )
    return leaf_array(leaf, final)


def changed_rows(tree: Tree, before: object, after: object, num_envs: int) -> Bools:
    changed = np.zeros(num_envs, np.bool_)
    for leaf in tree.leaves:
        old, new = value_at(before, leaf.path), value_at(after, leaf.path)
        if leaf.fixed:
            old, new = as_array(leaf.name, old), as_array(leaf.name, new)
        for index in range(num_envs):
            changed[index] |= not is_same(old[index], new[index])
    return changed
