"""Small datasets whose every value is known, and ways to spoil them."""

import hashlib
import json

import gymnasium as gym
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import gymreplay as gr
from gymreplay.wrappers import FrameStack, Record


class Counter(gym.Env):
    """Shows base + 100 * episode + t, and pays as much."""

    observation_space = gym.spaces.Box(0, 2**40, (1,), np.int64)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, length=3, base=0):
        self.length, self.value, self.t = length, base, 0

    def reset(self, *, seed=None, options=None):
        self.value, self.t = self.value + 100, 0
        return np.array([self.value]), {}

    def step(self, action):
        self.t += 1
        shown = self.value + self.t
        return np.array([shown]), shown, self.t == self.length, False, {"note": f"at {shown}"}


def play(env, steps, **reset):
    env.action_space.seed(0)
    env.reset(**reset)
    for _ in range(steps):
        *_, terminated, truncated, _ = env.step(env.action_space.sample())
        if terminated or truncated:
            env.reset()
    return env


def stream_counters(folder, lengths, flushes, every, stack=1):
    """Env i has the base 10,000 * i. Each segment has `every` steps of each env."""
    with gr.ReplayBuffer(None, path=folder, flush_seconds=1000) as buffer:
        envs = [Counter(length, 10_000 * place) for place, length in enumerate(lengths)]
        envs = [FrameStack(env, stack) if stack > 1 else env for env in envs]
        envs = [Record(env, buffer, info_keys="note") for env in envs]
        for env in envs:
            env.reset()
        for step in range(1, flushes * every + 1):
            for env in envs:
                if env.step(0)[2]:
                    env.reset()
            if step % every == 0:
                buffer.flush()
    return segments(folder)


def segments(folder):
    return sorted(folder.glob("part-*/*.parquet"))


def flip(file, place=None, bit=1):
    data = bytearray(file.read_bytes())
    data[len(data) // 2 if place is None else place] ^= bit
    file.write_bytes(data)


def reseal(file, change):
    document = json.loads(file.read_text())
    del document["sha256"]
    change(document)
    body = json.dumps(document)[:-1] + ",\n"
    file.write_text(body + f' "sha256": "{hashlib.sha256(body.encode()).hexdigest()}"\n}}\n')


def falsify(folder, lane, episode, step, column, change):
    """Changes one value of the row at `step`, and brings the checksums into line."""
    rows = []
    for file in segments(folder):
        headers = pq.read_table(file, columns=["lane", "step"]).to_pylist()
        rows += [(file, at, row["step"]) for at, row in enumerate(headers) if row["lane"] == lane]
    starts = [place for place, row in enumerate(rows) if row[2] == 0]
    file, at, found = rows[starts[episode] + step]
    assert found == step
    table = pq.read_table(file)
    values, field = table[column].to_pylist(), table.schema.field(column)
    values[at] = change(values[at])
    table = table.set_column(table.column_names.index(column), field, pa.array(values, field.type))
    pq.write_table(table, file, write_page_checksum=True)
    data = file.read_bytes()
    entry = {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    place = segments(folder).index(file)
    reseal(file.with_name("index.json"), lambda it: it["segments"][place].update(entry))


class Graphs(gym.Env):
    """Shows a seeded graph, and is paid for the nodes of the graph that it is given."""

    def __init__(self):
        node, edge = gym.spaces.Box(0, 1, (2,)), gym.spaces.Discrete(3)
        self.observation_space = gym.spaces.Graph(node, edge)
        self.action_space = gym.spaces.Graph(gym.spaces.Box(0, 1, (1,)), None)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(action.nodes.sum()), False, False, {}
