"""The recorder of one env."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any, NoReturn, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.wrappers import Autoreset

from gymreplay._buffer.destination import Recordable, destination_of
from gymreplay._errors import InvalidInput
from gymreplay.wrappers._detection import find_layers, with_claim
from gymreplay.wrappers._infos import ExtraNames, Names, pick
from gymreplay.wrappers._provenance import (
    describe,
    identified,
    reset_call,
    unrecorded_steps,
)
from gymreplay.wrappers._recorder import LEFT_OUT, ResetNeeded
from gymreplay.wrappers._stored_form import attach
from gymreplay.wrappers._wrapper_chain import DeclaredSpaces, unwrap

if TYPE_CHECKING:
    from gymreplay import Stack

Step = tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]

_UNSEEDED = reset_call(None, None)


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
        buffer: Recordable,
        *,
        info_keys: Names = (),
        obs_info_keys: Names = (),
        ragged_keys: Names = (),
        stacked: int | Stack | None = None,
    ) -> None:
        if isinstance(env, gym.vector.VectorEnv):
            raise InvalidInput("Record takes one env; use RecordVector for a vector env")
        super().__init__(env)
        self.buffer: Any = buffer  # The caller's own ReplayBuffer or ShardedBuffer.
        self._extras = ExtraNames(info_keys, obs_info_keys, ragged_keys)
        layers = with_claim(find_layers(env), env.observation_space, stacked)
        provenance = identified({**describe(env), "num_envs": None, "autoreset_mode": None})
        self._source_id = provenance["id"]
        self._stored = attach(
            env, buffer, env.observation_space, env.action_space, layers, provenance, stacked
        )
        self._spaces = DeclaredSpaces(env)
        self._writer = destination_of(buffer).open_writer()
        self._is_closed = False
        self._autoresets = [one for one in unwrap(env)[0] if isinstance(one, Autoreset)]
        self._annotations: dict[str, Any] = {}
        self._resets: list[dict[str, Any]] = []
        self._is_plain = not self._extras.unseen
        self._recording = True
        self._step = 0  # Calls of the env's `step` in this episode, failed ones included.
        self._has_failed = False  # The last call raised, so the env may have moved unseen.
        self._is_left_out = False  # The rest of this episode is not recorded.
        self._why_no_episode: str | None = "the env has not been reset"
        # True while a step has nothing to do but be stored.
        self._is_routine = False

    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        """The env's own spec: it makes the env again, without a recorder or a buffer."""
        return self.env.spec

    @property
    def recording(self) -> bool:
        """Whether steps are recorded; assign to it.

        A step where it is false is left out, and cuts the episode. Recording resumes with the next
        episode.
        """
        return self._recording

    @recording.setter
    def recording(self, value: bool) -> None:
        """Takes one bool."""
        flag = np.asarray(value)
        if flag.dtype != np.bool_ or flag.shape:
            raise InvalidInput(f"recording must be one bool, not {value!r}")
        self._recording, self._is_routine = bool(flag), False

    def __deepcopy__(self, memo: dict[int, Any]) -> NoReturn:
        raise InvalidInput(
            "a recorder cannot be copied; to plan without recording, copy the env beneath it: "
            "copy.deepcopy(recorder.env)"
        )

    def annotate(self, **extras: Any) -> None:
        """Attaches named values to the next step. They are checked and copied now."""
        self._extras.refuse_taken(extras)
        self._is_routine = False
        self._annotations.update(self._writer.check_extras(self._extras.marked(extras)))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Resets the env. An episode that was still running is cut."""
        call = reset_call(seed, options, self._source_id)
        if self._is_closed:  # its lane went back to the buffer
            self._writer, self._is_closed = destination_of(self.buffer).open_writer(), False
        self._stop("the last reset failed")
        try:
            obs, info = self.env.reset(seed=seed, options=options)
            self._begin(obs, info, call)
        except BaseException:
            self._has_failed = True
            raise
        return obs, info

    def step(self, action: Any) -> Step:
        """Steps the env and records the step. An action that cannot be stored is not taken.

        If the env raises, or Ctrl-C lands here, the env may have moved. The next step is then left
        out, and the episode goes on after a gap.
        """
        writer = self._writer
        if not (self._is_routine and writer.running):
            return self._step_in_full(action)
        packed, result = writer.pack_action(action), None
        try:
            self._step += 1
            result = self.env.step(action)
            obs, reward, terminated, truncated, _ = result
            if self._stored is not None:
                obs = self._stored(obs, False)
            writer.append(packed, obs, reward, terminated, truncated)
        except BaseException as error:
            # Before any call, since that is where a second Ctrl-C could land.
            self._has_failed, self._is_routine = True, False
            self._note_failure(error, result)
            raise
        return result

    def close(self) -> None:
        """Cuts a running episode, flushes the buffer's dataset and closes the env."""
        self._is_closed, self._is_routine = True, False
        try:
            self._writer.close()
        finally:
            self.env.close()
        self._extras.warn_of_unseen()

    def _step_in_full(self, action: Any) -> Step:
        writer = self._writer
        if self._is_closed or self._why_no_episode is not None:
            self._refuse_step("the env is closed" if self._is_closed else self._why_no_episode)
        is_recorded = writer.running and self._recording and not self._has_failed
        restarts = not is_recorded and any(one.autoreset for one in self._autoresets)
        if not (writer.running or restarts or self._has_failed or self._is_left_out):
            self._refuse_step("the episode has ended")
        packed, result = None if restarts else writer.pack_action(action), None
        try:
            extras, self._annotations, self._is_routine = self._annotations, {}, False
            self._step = 0 if restarts else self._step + 1
            if restarts:
                self._is_left_out = False
                writer.cut()
            result = self.env.step(action)
            if is_recorded:
                self._record(packed, result, extras)
            elif restarts:
                self._begin(result[0], result[4], _UNSEEDED)
            else:
                self._leave_out(result)
        except BaseException as error:
            self._has_failed, self._is_routine = True, False
            self._note_failure(error, result)
            raise
        return result

    def _record(self, packed: Any, result: Step, annotations: dict[str, Any]) -> None:
        obs, reward, terminated, truncated, info = result
        names, writer = self._extras, self._writer
        if self._stored is not None:
            obs = self._stored(obs, False)
        extras = names.marked(annotations | pick(info, names.of_steps))
        obs_extras = names.marked(pick(info, names.of_observations))
        writer.append(packed, obs, reward, terminated, truncated, extras, obs_extras)
        self._resets = []
        if names.unseen:
            names.note([*extras, *obs_extras], 1, ended=not writer.running)
        self._is_routine = self._is_plain and self._recording and not self._annotations

    def _leave_out(self, result: Step) -> None:
        """After a failure, the episode goes on from this step's observation if it can."""
        obs, _, terminated, truncated, info = result
        self._resets = [unrecorded_steps()]
        goes_on = not (terminated or truncated)
        is_wanted = goes_on and self._has_failed and self._recording
        # Replay pads a stack after a gap, but the agent's still has the frames from before it.
        has_stack = self._stored is not None and self._stored.has_stack
        if is_wanted and not (self._is_left_out or has_stack):
            self._writer.resume(*self._first_row(obs, info), self._step)
            self._has_failed = False
            return
        self._writer.cut()
        self._is_left_out, self._has_failed = goes_on, False
        if is_wanted:
            warnings.warn(LEFT_OUT, stacklevel=4)

    def _note_failure(self, error: BaseException, result: Any) -> None:
        """`result` is None if it was the env that raised."""
        if result is None or len(result) != 5:
            return
        if isinstance(error, InvalidInput):
            self._stop("the last step could not be recorded")
            self._spaces.check(self.env, result[0])
        elif result[2] or result[3]:
            self._is_left_out = True  # The caller missed the end, and may step on past it.

    def _begin(self, obs: Any, info: dict[str, Any], call: dict[str, Any]) -> None:
        if self._has_failed:
            self._resets = [unrecorded_steps()]
        # Resets that led to no step still moved the env's random state, so a replay needs them.
        self._resets.append(call)
        resets = None if self._resets == [_UNSEEDED] else self._resets
        try:
            self._writer.begin(*self._first_row(obs, info), resets)
        except InvalidInput:
            self._spaces.check(self.env, obs)
            raise
        self._step, self._is_left_out, self._has_failed = 0, False, False
        self._why_no_episode = None

    def _first_row(self, obs: Any, info: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        names = self._extras
        obs_extras = names.marked(pick(info, names.of_observations))
        if names.unseen:
            names.note(obs_extras)
        return obs if self._stored is None else self._stored(obs, True), obs_extras

    def _stop(self, reason: str) -> None:
        self._why_no_episode, self._is_routine = reason, False
        self._writer.cut()

    def _refuse_step(self, reason: str | None) -> NoReturn:
        raise ResetNeeded(f"cannot step: {reason}; call reset() first")
