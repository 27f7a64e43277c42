"""What recorders say of a step that no episode is open for."""

import gymnasium as gym

from gymreplay._errors import GymReplayError

LEFT_OUT = (
    "a call to the env failed or was interrupted, so the rest of the running episode cannot be "
    "stored exactly and is left out; recording resumes with the next episode, or after reset()"
)


class ResetNeeded(GymReplayError, gym.error.ResetNeeded):
    """`step` was called before `reset`, or after an episode's end."""
