"""The recorder of one env."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NoReturn, SupportsFloat

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.wrappers import Autoreset

from gymreplay._errors import InvalidInput
from gymreplay.wrappers._discovery import find_layers, with_claim
from gymreplay.wrappers._extra_names import ExtraNames, Names
from gymreplay.wrappers._infos import pick
from gymreplay.wrappers._provenance import describe, identified, reset_call, unwrap
from gymreplay.wrappers._reset_needed import ResetNeeded
from gymreplay.wrappers._stored_form import attach

if TYPE_CHECKING:
    from gymreplay import ReplayBuffer, Stack
    from gymreplay.distributed import ShardedBuffer

Step = tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]


class Record(gym.Wrapper[Any, Any, Any, Any]):
    """Records every step into `buffer`, and changes nothing that the env returns. Goes outermost.

    `info_keys` name entries of each step's info to keep ("episode/r" reaches into a dict), and
    `obs_info_keys` those that describe an observation, which are kept at resets too. `ragged_keys`
    name those of them, or of the annotations, whose length changes; they are lists in a batch.
    `stacked` (a size or a `Stack`) tells of frame stacking that the recorder cannot see; False
    stores stacks whole.

    >>> import gymreplay as gr
    >>> env = Record(gym.make("CartPole-v1"), gr.ReplayBuffer(1000))
    >>> _ = env.reset(seed=0)
    >>> _ = env.step(0)
    >>> len(env.buffer)
    1
    """

    def __init__(
        self,
        env: gym.Env[Any, Any],
        buffer: ReplayBuffer | ShardedBuffer,
        *,
        info_keys: Names = (),
        obs_info_keys: Names = (),
        ragged_keys: Names = (),
        stacked: int | Stack | None = None,
    ) -> None:
        if isinstance(env, gym.vector.VectorEnv):
            raise InvalidInput("Record takes one env; use RecordVector for a vector env")
        super().__init__(env)
        self.buffer = buffer
        self._extras = ExtraNames(info_keys, obs_info_keys, ragged_keys)
        layers = with_claim(find_layers(env), env.observation_space, stacked)
        provenance = identified({**describe(env), "num_envs": None, "autoreset_mode": None})
        self._source_id = provenance["id"]
        self._stored = attach(
            env, buffer, env.observation_space, env.action_space, layers, provenance
        )
        self._feed = buffer._feed()
        self._is_closed = False
        self._autoresets = [one for one in unwrap(env)[0] if isinstance(one, Autoreset)]
        self._annotations: dict[str, Any] = {}
        self._resets: list[dict[str, Any]] = []
        self._is_plain = not (self._extras.of_steps or self._extras.of_observations)
        self._why_no_episode: str | None = "the env has not been reset"
        # True while a step has nothing to do but be stored.
        self._is_routine = False

    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        """The env's own spec: it makes the env again, without a recorder or a buffer."""
        return self.env.spec

    def __deepcopy__(self, memo: dict[int, Any]) -> NoReturn:
        raise InvalidInput(
            "a recorder cannot be copied; to plan without recording, copy the env beneath it: "
            "copy.deepcopy(recorder.env)"
        )

    def annotate(self, **extras: Any) -> None:
        """Attaches named values to the next step. They are checked and copied now."""
        self._extras.refuse_taken(extras)
        self._annotations.update(self._feed.check_extras(self._extras.marked(extras)))
        self._is_routine = False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Resets the env. An episode that was still running is cut."""
        call = reset_call(seed, options, self._source_id)
        if self._is_closed:  # its lane went back to the buffer
            self._feed, self._is_closed = self.buffer._feed(), False
        self._stop("the last reset failed")
        obs, info = self.env.reset(seed=seed, options=options)
        self._begin(obs, info, call)
        return obs, info

    def step(self, action: Any) -> Step:
        """Steps the env and records the step. An action that cannot be stored is not taken."""
        feed = self._feed
        if not (self._is_routine and feed.running):
            return self._step_in_full(action)
        packed = feed.pack_action(action)
        result = self.env.step(action)
        try:
            obs, reward, terminated, truncated, _ = result
            if self._stored is not None:
                obs = self._stored(obs, False)
            feed.append(packed, obs, reward, terminated, truncated)
        except BaseException:
            self._stop("the last step could not be recorded")
            raise
        return result

    def close(self) -> None:
        """Cuts a running episode, flushes the buffer's dataset and closes the env."""
        self._why_no_episode = "the env is closed"
        self._is_closed = True
        try:
            self._feed.close()
        finally:
            self.env.close()

    def _step_in_full(self, action: Any) -> Step:
        feed, names = self._feed, self._extras
        if not feed.running:
            return self._step_outside_an_episode(action)
        packed = feed.pack_action(action)
        result = self.env.step(action)
        extras, self._annotations = self._annotations, {}
        try:
            obs, reward, terminated, truncated, info = result
            if self._stored is not None:
                obs = self._stored(obs, False)
            extras = names.marked(extras | pick(info, names.of_steps))
            obs_extras = names.marked(pick(info, names.of_observations))
            feed.append(packed, obs, reward, terminated, truncated, extras, obs_extras)
        except BaseException:
            self._stop("the last step could not be recorded")
            raise
        self._resets = []
        self._is_routine = self._is_plain
        return result

    def _step_outside_an_episode(self, action: Any) -> Step:
        if self._why_no_episode is not None or not any(one.autoreset for one in self._autoresets):
            reason = self._why_no_episode or "the episode has ended"
            raise ResetNeeded(f"cannot step: {reason}; call reset() first")
        self._annotations = {}
        self._stop("the last reset failed")
        result = self.env.step(action)
        self._begin(result[0], result[4], reset_call(None, None))
        return result

    def _begin(self, obs: Any, info: dict[str, Any], call: dict[str, Any]) -> None:
        # Resets that led to no step still moved the env's random state, so a replay needs them.
        self._resets = [*self._resets, call]
        is_usual = self._resets == [reset_call(None, None)]
        stored = obs if self._stored is None else self._stored(obs, True)
        obs_extras = self._extras.marked(pick(info, self._extras.of_observations))
        self._feed.begin(stored, obs_extras, None if is_usual else self._resets)
        self._why_no_episode = None

    def _stop(self, reason: str) -> None:
        self._why_no_episode = reason
        self._is_routine = False
        self._feed.cut()
