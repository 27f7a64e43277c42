"""Stable-Baselines3's replay buffer interface, over a gymreplay buffer."""

import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecNormalize

import gymreplay as gr
from gymreplay._buffer.checkpoint import save_now
from gymreplay._buffer.core import core_of
from gymreplay._buffer.indexing import pick
from gymreplay._sampling.batch import map_arrays
from gymreplay._store.addressing import POSITION_BITS
from gymreplay._store.layout import Space
from gymreplay._store.rows import Array
from gymreplay._store.values import host_array
from gymreplay.sb3._stacks import Parts, Stacks, find_stacks, fits, newest_frames

_OWN_ARGUMENTS = ("compress", "storage", "seed")
_STEP_FIELDS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")


class ReplayBuffer(buffers.ReplayBuffer):
    """Holds the same transitions as Stable-Baselines3's own buffer, each frame once, compressed.

    For DQN, SAC and TD3, with plain or Dict observations. Frame stacks are found in the data and
    checked at every step. `buffer` is the `gr.ReplayBuffer` inside.

    Give these in `replay_buffer_kwargs`:

    Args:
        n_steps: For n-step returns. The algorithm's own `n_steps` does not reach a custom buffer.
        gamma: Their discount; give the algorithm's.
        handle_timeout_termination: As in the stock buffer.
        optimize_memory_usage: Always in effect: each observation is stored once either way.
        arguments: `compress`, `storage` and `seed`, as in `gr.ReplayBuffer`.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: Space,
        action_space: Space,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_steps: int = 1,
        gamma: float = 0.99,
        **arguments: Any,
    ) -> None:
        if unknown := set(arguments) - set(_OWN_ARGUMENTS):
            raise gr.InvalidInput(
                f"replay_buffer_kwargs has {min(unknown)!r}; it takes n_steps, gamma, "
                f"handle_timeout_termination, {', '.join(_OWN_ARGUMENTS)}"
            )
        # Not the parent's constructor, which allocates the whole capacity.
        buffers.BaseBuffer.__init__(
            self, buffer_size, observation_space, action_space, device, n_envs
        )
        self.buffer_size = max(buffer_size // n_envs, 1)
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        self.n_steps, self.gamma = n_steps, gamma
        if n_steps == 1 and gamma != 0.99:
            warnings.warn(
                "gamma in replay_buffer_kwargs discounts only n-step returns; with n_steps=1 the "
                "algorithm's own gamma applies, so set it there",
                stacklevel=2,
            )
        # NumPy's global generator is what the algorithm's seed sets.
        seed = int(np.random.randint(2**31))  # noqa: NPY002
        self._arguments: dict[str, Any] = {"seed": seed} | arguments
        self.reset()

    @property
    def dones(self) -> Array:  # type: ignore[override]
        """A dummy: a second `learn` writes a flag here, but `add` detects that reset itself."""
        return np.empty((self.buffer_size, 1), bool)

    def reset(self) -> None:
        """Remove every transition."""
        super().reset()
        self._replace_buffer({})

    def _replace_buffer(self, stacks: Stacks, buffer: gr.ReplayBuffer | None = None) -> None:
        buffer = self._new_buffer(stacks) if buffer is None else buffer
        # Each env's last observation. Where it is None, a stack must be an episode's first.
        self._expected: list[list[bytes] | None] = [None] * self.n_envs
        self._stacks, self.buffer, self._breaks = stacks, buffer, core_of(buffer).store.breaks

    def _check_for_cuts(self) -> None:
        """`buffer.close()` and a lack of memory cut every env's episode."""
        if (breaks := core_of(self.buffer).store.breaks) != self._breaks:
            self._expected, self._breaks = [None] * self.n_envs, breaks

    @property
    def _storage_device(self) -> torch.device | str:
        """Batches from RAM stay on the host at first, since `VecNormalize` works on arrays."""
        return get_device(self.device) if self._arguments.get("storage") == "device" else "cpu"

    def _new_buffer(self, stacks: Stacks) -> gr.ReplayBuffer:
        return gr.ReplayBuffer(
            self.buffer_size * self.n_envs,
            gr.Transitions(self.n_steps, self.gamma),
            device=self._storage_device,
            dtype=None,
            transforms=list(stacks.values()),
            **self._arguments,
        )

    def add(
        self, obs: Any, next_obs: Any, action: Array, reward: Array, done: Array, infos: list[Any]
    ) -> None:
        """Store one step of each env."""
        before, after = self._by_env(obs), self._by_env(next_obs)
        dtype = self._maybe_cast_dtype(self.action_space.dtype)
        actions = np.asarray(action, dtype).reshape(self.n_envs, self.action_dim)
        rewards = np.asarray(reward, np.float32).reshape(self.n_envs).tolist()
        if not self.size() and (stacks := find_stacks(before[0], after[0])):
            self._replace_buffer(stacks)
        for env, is_done in enumerate(np.reshape(done, self.n_envs).tolist()):
            timed_out = self.handle_timeout_termination and infos[env].get("TimeLimit.truncated")
            ends = bool(is_done and not timed_out), bool(is_done and timed_out)
            self._add_step(env, before[env], actions[env], rewards[env], after[env], ends)
        pos = (self.pos + 1) % self.buffer_size
        self.pos, self.full = pos, self.full or pos == 0

    def _add_step(
        self,
        env: int,
        obs: Parts,
        action: Array,
        reward: float,
        next_obs: Parts,
        ends: tuple[bool, bool],
    ) -> None:
        step, expected, stacks = None, None, self._stacks
        if stacks:
            self._check_for_cuts()
            # A second `learn` resets the envs without telling us, so detect it in the data.
            is_start = [obs[key].tobytes() for key in obs] != self._expected[env]
            if not fits(stacks, obs, next_obs, is_start):
                self._store_whole()
                return self._add_step(env, obs, action, reward, next_obs, ends)
            expected = None if any(ends) else [next_obs[key].tobytes() for key in obs]
            obs, next_obs = newest_frames(stacks, obs), newest_frames(stacks, next_obs)
            step = 0 if is_start else None
        before, after = obs.get(None, obs), next_obs.get(None, next_obs)
        self._expected[env] = None  # After an interruption, no stack may span the gap.
        self.buffer.add(before, action, reward, after, *ends, step=step, lane=env)
        self._expected[env] = expected
        return None

    def _store_whole(self) -> None:
        warnings.warn(
            "the observations no longer form frame stacks, so gymreplay now stores them whole",
            stacklevel=4,
        )
        old, new = self.buffer, self._new_buffer({})
        keys, pool = old["key"], core_of(old).store.pool
        keys = keys[np.argsort(pool.header("serial", pool.rows_of(keys + 1)))]  # Oldest first.
        for start in range(0, len(keys), 256):
            steps = old.get(keys[start : start + 256], gr.Transitions()).numpy().as_dict()
            for place in range(len(steps["key"])):
                step = pick(steps, place)
                values = (step[name] for name in _STEP_FIELDS)
                new.add(*values, lane=int(step["key"] >> POSITION_BITS))
        self._replace_buffer({}, new)

    def _by_env(self, obs: Any) -> list[Parts]:
        space: Any = self.observation_space
        shape: Any = self.obs_shape
        batches: Parts
        if isinstance(space, spaces.Dict):
            batches = {key: self._batch(obs[key], space[key], shape[key]) for key in space}
        else:
            batches = {None: self._batch(obs, space, shape)}
        return [{key: batch[env] for key, batch in batches.items()} for env in range(self.n_envs)]

    def _batch(self, values: Any, space: Space, shape: tuple[int, ...]) -> Array:
        """Only axes of length 1 may differ: reshaping a channels-last image would scramble it."""
        batch, wanted = np.asarray(values, space.dtype), (self.n_envs, *shape)
        if batch.shape == wanted:
            return batch
        if batch.squeeze().shape != tuple(length for length in wanted if length != 1):
            raise gr.InvalidInput(
                f"observations have the shape {batch.shape}, not {wanted}; the buffer gets them "
                "from VecNormalize if there is one, so put that outside VecTransposeImage and "
                "VecFrameStack"
            )
        return batch.reshape(wanted)

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """A uniform batch, normalised by `env` if that is a `VecNormalize`."""
        return self._as_samples(self.buffer.sample(batch_size), env)

    def _as_samples(self, batch: gr.Batch, env: VecNormalize | None) -> Any:
        obs, next_obs = batch.obs, batch.next_obs
        if env is not None:
            obs, next_obs = (
                map_arrays(torch.as_tensor, env.normalize_obs(map_arrays(host_array, one)))
                for one in (obs, next_obs)
            )
        rewards, discounts = batch.reward.float(), None
        if self.n_steps > 1 or env is not None:
            rewards, discounts = self._returns(host_array(batch.key), env)
        fields = obs, batch.action, next_obs, batch.terminated.float()[:, None], rewards[:, None]
        kind = DictReplayBufferSamples if isinstance(obs, dict) else ReplayBufferSamples
        return kind(*map_arrays(lambda tensor: tensor.to(self.device), (*fields, discounts)))

    def _returns(
        self, keys: Array, env: VecNormalize | None
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """`VecNormalize` clips each reward before the sum, by a bound that keeps changing."""
        store, ahead = core_of(self.buffer).store, np.arange(self.n_steps)
        with store.lock:
            rows = store.pool.step_rows(keys[:, None] + ahead)[1]
            rewards = store.pool.header("reward", rows).astype(np.float32)
        is_taken = np.logical_and.accumulate(rows >= 0, axis=1)
        rewards = np.where(is_taken, self._normalize_reward(rewards, env), 0)
        returns = torch.from_numpy(rewards @ self.gamma**ahead).float()
        discounts = torch.from_numpy(self.gamma ** is_taken.sum(axis=1, keepdims=True)).float()
        return returns, discounts if self.n_steps > 1 else None

    def __getstate__(self) -> dict[str, Any]:
        """`save_replay_buffer` pickles this. Steps are stored as compressed dataset files."""
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name, "saved")
            save_now(core_of(self.buffer), folder)
            files = {
                path.relative_to(folder).as_posix(): path.read_bytes()
                for path in folder.rglob("*")
                if path.is_file()
            }
        self._check_for_cuts()
        return vars(self) | {
            "buffer": files,
            "_stacks": list(self._stacks),
            "device": str(self.device),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, device=torch.device(state["device"]))
        options = {name: value for name, value in self._arguments.items() if name != "seed"}
        with tempfile.TemporaryDirectory() as name:
            for file, content in state["buffer"].items():
                Path(name, file).parent.mkdir(parents=True, exist_ok=True)
                Path(name, file).write_bytes(content)
            self.buffer = gr.load(name, device=self._storage_device, **options)
        self._breaks = core_of(self.buffer).store.breaks
        stacks: Any = core_of(self.buffer).transforms
        self._stacks = dict(zip(state["_stacks"], stacks, strict=True))
