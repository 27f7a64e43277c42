"""The error of a step that no episode is open for."""

import gymnasium as gym

from gymreplay._errors import GymReplayError


class ResetNeeded(GymReplayError, gym.error.ResetNeeded):
    """`step` was called before `reset`, or after an episode's end."""
