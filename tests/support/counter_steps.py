"""Counter episodes written straight into a buffer: the observation is 100 * episode + t."""

import numpy as np


def counter(value):
    return np.array([value], np.float32)


def add_counter(buffer, episode, steps, end=None, *, start=0, rewards=None, extras=None, lane=0):
    """Adds steps `start` onwards. `end` is "terminated", "truncated" or None; the action is t."""
    for offset in range(steps):
        t = start + offset
        flags = [offset == steps - 1 and end == flag for flag in ("terminated", "truncated")]
        reward = 1.0 if rewards is None else rewards[offset]
        now = 100 * episode + t
        values = None if extras is None else extras(now)
        buffer.add(counter(now), t, reward, counter(now + 1), *flags, extras=values, lane=lane)


def everything(buffer, view=None):
    """All the items of a view as one NumPy batch, lane by lane and oldest first."""
    (batch,) = buffer.batches(buffer.count(view), view, shuffle=False)
    return batch.numpy()


def numbers(obs):
    return obs[..., 0].tolist()
