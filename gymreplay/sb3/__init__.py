"""A replay buffer for Stable-Baselines3: `replay_buffer_class=gymreplay.sb3.ReplayBuffer`."""

from gymreplay._optional import require

require("stable_baselines3", "sb3")

from gymreplay.sb3._buffer import ReplayBuffer  # noqa: E402

__all__ = ["ReplayBuffer"]
