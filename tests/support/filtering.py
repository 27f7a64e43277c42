"""Episodes whose numbers show where they came from."""

import numpy as np

import gymreplay as gr


def write(path, episodes, first=1, **arguments):
    """A dataset of (length, return) episodes. Episode e shows 100 * e + t, and pays at its end."""
    with gr.ReplayBuffer(None, path=path, **arguments) as buffer:
        for number, (length, score) in enumerate(episodes, first):
            add(buffer, number, length, score)
    return path


def add(buffer, number, length, score=0.0, **arguments):
    obs = 100 * number + np.arange(length + 1)[:, None]
    rewards = [0.0] * (length - 1) + [score]
    buffer.add_episode(obs, np.arange(length), rewards, terminated=True, **arguments)


def numbers(path):
    """The episodes that a dataset has, env by env."""
    return list(dict.fromkeys((gr.load(path)["obs"].ravel() // 100).tolist()))


def items(buffer, view=None):
    [batch] = buffer.batches(buffer.count(view), view, shuffle=False)
    return batch.numpy()
