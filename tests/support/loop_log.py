"""A plain log of a Gymnasium loop, made of deep copies, and its comparison with a buffer."""

import copy

import numpy as np

FIELDS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")


def row(batch, index):
    if isinstance(batch, dict):
        return {key: row(part, index) for key, part in batch.items()}
    if isinstance(batch, tuple) and not isinstance(batch[0], str):
        return tuple(row(part, index) for part in batch)
    return copy.deepcopy(batch[index])


def play(env, steps, seed=0):
    """An ordinary loop; gives its steps as tuples of FIELDS."""
    log = []
    env.action_space.seed(seed)
    obs = copy.deepcopy(env.reset(seed=seed)[0])
    for _ in range(steps):
        action = env.action_space.sample()
        next_obs, reward, terminated, truncated, _ = copy.deepcopy(env.step(action))
        log.append((obs, action, reward, next_obs, terminated, truncated))
        obs = copy.deepcopy(env.reset()[0]) if terminated or truncated else next_obs
    return log


def play_vector(envs, steps, mode="NextStep", seed=0):
    """The same for a vector env; gives the steps env by env."""
    return [step for log in play_each(envs, steps, mode, seed) for step in log]


def play_each(envs, steps, mode="NextStep", seed=0):
    """One log for each env."""
    logs = [[] for _ in range(envs.num_envs)]
    envs.action_space.seed(seed)
    obs = copy.deepcopy(envs.reset(seed=seed)[0])
    ended = np.zeros(envs.num_envs, bool)
    for _ in range(steps):
        actions = envs.action_space.sample()
        next_obs, rewards, terminated, truncated, infos = copy.deepcopy(envs.step(actions))
        for i, log in enumerate(logs):
            if mode == "NextStep" and ended[i]:
                continue
            is_final = mode == "SameStep" and (terminated[i] or truncated[i])
            reached = infos["final_obs"][i] if is_final else row(next_obs, i)
            step = (row(obs, i), row(actions, i), rewards[i], reached, terminated[i], truncated[i])
            log.append(step)
        obs, ended = next_obs, terminated | truncated
        if mode == "Disabled" and ended.any():
            obs = copy.deepcopy(envs.reset(options={"reset_mask": ended.copy()})[0])
    return logs


def everything(buffer):
    """All of a buffer's transitions in one NumPy batch: env by env, oldest first."""
    (batch,) = buffer.batches(buffer.count(), shuffle=False)
    return batch.numpy()


def assert_same(actual, expected, where="the value"):
    """Structure, shapes and values, and dtypes wherever `expected` has one."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), f"{where} has other keys"
        for key in expected:
            assert_same(actual[key], expected[key], f"{where}/{key}")
    elif isinstance(expected, tuple):
        for place, (one, other) in enumerate(zip(actual, expected, strict=True)):
            assert_same(one, other, f"{where}/{place}")
    else:
        for trait in ("shape", "dtype") if hasattr(expected, "dtype") else ("shape",):
            ours, theirs = (getattr(np.asarray(side), trait) for side in (actual, expected))
            assert ours == theirs, f"{where} has the {trait} {ours}, not {theirs}"
        can_be_nan = np.asarray(expected).dtype.kind == "f"
        assert np.array_equal(actual, expected, can_be_nan), f"{where} has other values"


def assert_replays(buffer, log, view=lambda obs: obs):
    """The buffer holds exactly the logged steps. `view` is applied to both sides' observations."""
    assert len(buffer) == len(log), f"the buffer has {len(buffer)} steps, not {len(log)}"
    batch = everything(buffer)
    for index, step in enumerate(log):
        for name, expected in zip(FIELDS, step, strict=True):
            actual = row(getattr(batch, name), index)
            if name == "reward":
                expected = np.float64(expected)  # as every reward is stored
            elif name.endswith("obs"):
                actual, expected = view(actual), view(expected)
            assert_same(actual, expected, f"{name} of step {index}")


def stored_resets(buffer):
    buffer._store.commit()
    chunks = [rows.sparse["resets"] for rows in buffer._store.export() if "resets" in rows.sparse]
    return [calls for chunk in chunks for calls in chunk.values]
