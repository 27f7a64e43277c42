"""The recorder of a vector env."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from numpy.typing import ArrayLike, NDArray

from gymreplay._errors import InvalidInput
from gymreplay._store.layout import Tree
from gymreplay._store.values import as_array
from gymreplay.wrappers._batches import changed_rows, with_final_observations
from gymreplay.wrappers._discovery import with_claim
from gymreplay.wrappers._infos import checked_keys, columns, columns_at_ends, refuse_taken_names
from gymreplay.wrappers._nested import copied
from gymreplay.wrappers._provenance import env_names, identified, reset_call, unrecorded_steps
from gymreplay.wrappers._reset_needed import ResetNeeded
from gymreplay.wrappers._stored_form import attach
from gymreplay.wrappers._vector_source import VectorSource

if TYPE_CHECKING:
    from gymreplay import ReplayBuffer, Stack

Mask = NDArray[np.bool_]
Step = tuple[Any, Any, Any, Any, dict[str, Any]]


class RecordVector(VectorWrapper[Any, Any, Any, Any, Any]):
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
        envs: VectorEnv[Any, Any, Any],
        buffer: ReplayBuffer,
        *,
        info_keys: str | Iterable[str] = (),
        obs_info_keys: str | Iterable[str] = (),
        stacked: int | Stack | None = None,
    ) -> None:
        if not isinstance(envs, VectorEnv):
            raise InvalidInput(
                f"RecordVector takes a gymnasium.vector.VectorEnv, not {type(envs).__name__}; "
                "use Record for one env"
            )
        super().__init__(envs)
        self.buffer = buffer
        self._count = count = envs.num_envs
        self._info_keys, self._obs_info_keys = checked_keys(info_keys, obs_info_keys)
        self._source = source = VectorSource(envs)
        space = envs.single_observation_space
        layers = with_claim(source.layers, space, stacked)
        actions = envs.single_action_space
        provenance = identified(source.provenance)
        self._names = env_names(provenance)  # one for all, if they are alike
        self._stored = attach(buffer, space, actions, layers, provenance, count)
        self._tree = Tree("obs", space)
        source.guard_final_observations()
        self._feed = buffer._vector_feed(count)
        self._is_closed = False
        self._recording = np.ones(count, np.bool_)
        self._annotations: dict[str, Any] = {}
        # Envs that may not step until they are reset by hand.
        self._halted = np.ones(count, np.bool_)
        # Envs whose next step is an autoreset, and those for which it may be.
        self._restarting = np.zeros(count, np.bool_)
        self._doubtful = np.zeros(count, np.bool_)
        # For each env that has taken no step since: its resets, which a replay needs.
        self._resets: dict[int, list[dict[str, Any]]] = {}
        self._watches_rows = not (source.honours_reset_mask and source.keeps_observations)
        self._last_obs: Any = None

    @property
    def recording(self) -> Mask:
        """Which envs are recorded: bool (num_envs,), to be changed in place or assigned.

        A step where it is false is left out, and cuts that env's episode. Recording resumes with
        the env's next episode. This is how a run stops at an exact total.
        """
        return self._recording

    @recording.setter
    def recording(self, value: ArrayLike) -> None:
        flags = np.asarray(value)
        if flags.dtype != np.bool_ or flags.shape not in ((), (self._count,)):
            raise InvalidInput(f"recording must be one bool or {self._count}, not {value!r}")
        self._recording[:] = flags

    def annotate(self, **extras: Any) -> None:
        """Attaches named values, one row for each env, to the next step.

        They are checked and copied now. Rows that fall on an autoreset are dropped.
        """
        refuse_taken_names(extras, self._info_keys + self._obs_info_keys)
        self._annotations.update(self._feed.check_extras(extras))

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Resets all envs, or those in `options["reset_mask"]`. Their running episodes are cut."""
        mask = self._reset_mask(options)
        seeds = self._source.seeds(seed, mask)
        passed_on = {key: value for key, value in (options or {}).items() if key != "reset_mask"}
        names = itertools.cycle(self._names)
        calls = [reset_call(one, passed_on, next(names)) for one in seeds]
        if self._is_closed:  # its lanes went back to the buffer
            self._feed, self._is_closed = self.buffer._vector_feed(self._count), False
        self._halt(mask)
        # Gymnasium pops the mask, which would make the caller's next partial reset a full one.
        obs, infos = self.env.reset(seed=seed, options=options and dict(options))
        if self._watches_rows and not mask.all():
            mask = self._really_reset(mask, obs)
            self._halt(mask)
        self._source.confirm_restarts(infos, mask, by_hand=True)
        self._begin(mask, obs, infos, calls)
        if self._source.may_reset_twice:
            self._doubtful |= self._restarting & mask
        self._restarting &= ~mask
        self._halted &= ~mask
        self._last_obs = copied(obs) if self._watches_rows else None
        return obs, infos

    def step(self, actions: Any) -> Step:
        """Steps the envs and records their steps. Actions that cannot be stored are not taken."""
        if np.count_nonzero(self._halted):  # several times quicker than any() on small arrays
            raise ResetNeeded(
                f"cannot step: envs {np.flatnonzero(self._halted).tolist()} are in no episode (not "
                "reset yet, ended with autoreset disabled, or stopped by an error); call reset()"
            )
        packed = self._feed.pack_action(actions)
        try:
            in_doubt = self._source.may_reset_twice and self._doubtful.any()
            steps_before = self._source.steps_taken() if in_doubt else None
            result: Step = self.env.step(actions)
            if steps_before is not None:
                self._restarting = self._source.steps_taken() == steps_before
                self._doubtful[:] = False
            self._record(packed, *result)
        except BaseException:
            # Some envs may have moved and others not, so no episode can be trusted to go on.
            self._halt(np.ones(self._count, np.bool_))
            raise
        finally:
            self._annotations = {}
        return result

    def close(self, **kwargs: Any) -> None:
        """Cuts running episodes, flushes the buffer's dataset and closes the envs."""
        self._halted[:] = True
        self._is_closed = True
        try:
            self._feed.close()
        finally:
            self.env.close(**kwargs)

    def _record(
        self, packed: Any, obs: Any, rewards: Any, terminated: Any, truncated: Any, infos: Any
    ) -> None:
        mode = self._source.mode
        ended = np.logical_or(as_array("terminated", terminated), as_array("truncated", truncated))
        restarted = ended if mode is AutoresetMode.SAME_STEP else self._restarting
        any_restarted = np.count_nonzero(restarted) > 0
        if any_restarted:
            self._source.confirm_restarts(infos, restarted)
        shows_resets = any_restarted and mode is AutoresetMode.SAME_STEP

        stepped = ~self._restarting
        mask = self._feed.running & stepped
        if np.count_nonzero(self._recording) < self._count:
            self._feed.cut(mask & ~self._recording)
            mask &= self._recording
            for env in np.flatnonzero(stepped & ~self._recording).tolist():
                self._resets[env] = [unrecorded_steps()]
        reached = with_final_observations(self._tree, obs, infos, ended) if shows_resets else obs
        if self._stored is not None:
            reached = self._stored(reached, False, mask)
        extras = self._entries(infos, self._info_keys, ended if shows_resets else None)
        extras.update(self._annotations)
        obs_extras = self._entries(infos, self._obs_info_keys, ended if shows_resets else None)
        self._feed.append(
            mask,
            packed,
            reached,
            rewards,
            terminated,
            truncated,
            extras or None,
            obs_extras or None,
        )
        if self._resets:
            self._resets = {env: calls for env, calls in self._resets.items() if not mask[env]}

        if any_restarted:
            self._begin(restarted, obs, infos, None)
        if mode is AutoresetMode.NEXT_STEP:
            self._restarting = ended
        elif mode is AutoresetMode.DISABLED:
            self._halted = ended
        if self._watches_rows:
            self._last_obs = copied(obs)

    def _entries(self, infos: Any, keys: tuple[str, ...], ended: Mask | None) -> dict[str, Any]:
        if not keys:
            return {}
        if ended is None:
            return columns(infos, keys, self._count)
        return columns_at_ends(infos, keys, ended, self._source.outer_info_keys)

    def _begin(self, mask: Mask, obs: Any, infos: Any, calls: list[dict[str, Any]] | None) -> None:
        """`calls` are those of a reset by hand; None for an autoreset."""
        unseeded = reset_call(None, None)
        resets: list[Any] = [None] * self._count
        for env in np.flatnonzero(mask).tolist():
            history = [*self._resets.get(env, ()), unseeded if calls is None else calls[env]]
            self._resets[env] = history
            if history != [unseeded]:
                resets[env] = history
        stored = obs if self._stored is None else self._stored(obs, True, mask)
        obs_extras = self._entries(infos, self._obs_info_keys, None)
        self._feed.begin(mask, stored, obs_extras or None, resets if any(resets) else None)

    def _halt(self, mask: Mask) -> None:
        self._halted = self._halted | mask
        self._feed.cut(mask)

    def _reset_mask(self, options: dict[str, Any] | None) -> Mask:
        if options is None or "reset_mask" not in options:
            return np.ones(self._count, np.bool_)
        mask = options["reset_mask"]
        if not isinstance(mask, np.ndarray) or mask.dtype != bool or mask.shape != (self._count,):
            raise InvalidInput(
                f"reset_mask must be a NumPy array of {self._count} bools, not {mask!r}"
            )
        return mask.copy()

    def _really_reset(self, mask: Mask, obs: Any) -> Mask:
        """The envs that start anew, judged by the data: a partial reset may touch others too."""
        if self._last_obs is None:
            return mask
        others = changed_rows(self._tree, self._last_obs, obs, self._count) & ~mask
        if others.any() and not self._source.honours_reset_mask:
            return np.ones(self._count, np.bool_)  # as Gymnasium's native CartPole does
        # A vector wrapper showed these anew, and the agent will act on what it showed.
        return mask | (others & self._feed.running)
