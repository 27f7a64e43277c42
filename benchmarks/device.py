"""DeviceBuffer beside a plain [time, env] torch ring, on the CPU and on any CUDA GPU. Linux only.

python -m benchmarks.device [--envs 4096] [--batch 32768]

The CUDA part has never been run on a GPU.
"""

import argparse
import multiprocessing
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

import gymreplay as gr
from benchmarks.table import line
from benchmarks.timing import Call, Result, race
from gymreplay.wrappers import RecordVector

OBS, ACTION, EPISODE = 48, 12, 200
HELD = 256  # Steps of each env.
RING, ADD_BATCH, RECORDER, BARE = "ring", "add_batch", "RecordVector", "simulator"
OURS = (ADD_BATCH, RECORDER)


class Steps(NamedTuple):
    obs: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor
    terminated: Tensor
    truncated: Tensor


class Simulator(gym.vector.VectorEnv):
    """Every value is a function of its env and time, so any sampled step can be checked."""

    def __init__(self, num_envs: int, device: str) -> None:
        self.num_envs, self.envs = num_envs, torch.arange(num_envs, device=device)
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
        self.single_observation_space = gym.spaces.Box(-np.inf, np.inf, (OBS,))
        self.single_action_space = gym.spaces.Box(-np.inf, np.inf, (ACTION,))
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (num_envs, OBS))
        self.action_space = gym.spaces.Box(-np.inf, np.inf, (num_envs, ACTION))
        self.time = torch.zeros_like(self.envs)
        self._columns = torch.arange(OBS, dtype=torch.float32, device=device)

    def steps_at(self, env: Tensor, time: Tensor) -> Steps:
        return Steps(self._obs(env, time), self.action(env, time), *self._outcome(env, time))

    def advance(self) -> Steps:
        steps = self.steps_at(self.envs, self.time)
        self.time += 1
        return steps

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self._obs(self.envs, self.time), {}

    def step(self, action: Tensor) -> Any:
        """With `action`, the same work as `advance`."""
        reward, final_obs, terminated, truncated = self._outcome(self.envs, self.time)
        self.time += 1
        obs = self._obs(self.envs, self.time)
        return obs, reward, terminated, truncated, {"final_obs": final_obs}

    def action(self, env: Tensor, time: Tensor) -> Tensor:
        return self._numbers(env, time, ACTION)

    def _obs(self, env: Tensor, time: Tensor) -> Tensor:
        """A reset's observation differs from the final one by a half."""
        return self._numbers(env, time + 0.5 * ((time + env) % EPISODE == 0), OBS)

    def _outcome(self, env: Tensor, time: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Episodes are staggered. Those of odd envs terminate, and the others are truncated."""
        ends, is_odd = (time + 1 + env) % EPISODE == 0, env % 2 == 1
        next_obs = self._numbers(env, time + 1, OBS)
        return (time - env).float(), next_obs, ends & is_odd, ends & ~is_odd

    def _numbers(self, env: Tensor, time: Tensor, width: int) -> Tensor:
        """Column i is `time + i * env`."""
        return time.float()[:, None] + env.float()[:, None] * self._columns[:width]


class Ring:
    """What research code pastes: six preallocated tensors, and one flat index to sample them."""

    def __init__(self, num_envs: int, device: str) -> None:
        shapes = (OBS,), (ACTION,), (), (OBS,), (), ()
        dtypes = [torch.float32] * 4 + [torch.bool] * 2
        self.columns = [
            torch.zeros((HELD, num_envs, *shape), dtype=dtype, device=device)
            for shape, dtype in zip(shapes, dtypes, strict=True)
        ]
        self.num_envs, self.device, self.count = num_envs, device, 0

    def add_batch(self, *steps: Tensor) -> None:
        for column, values in zip(self.columns, steps, strict=True):
            column[self.count % HELD] = values
        self.count += 1

    def sample(self, n: int) -> Steps:
        rows = torch.randint(min(self.count, HELD) * self.num_envs, (n,), device=self.device)
        return Steps(*(column.flatten(0, 1).index_select(0, rows) for column in self.columns))


class CompilableRing(Ring):
    """Its cursor is a tensor, as a CUDA graph needs. It is sampled only once it is full."""

    def __init__(self, num_envs: int, device: str) -> None:
        super().__init__(num_envs, device)
        self.count, self.cursor = HELD, torch.zeros(1, dtype=torch.int64, device=device)

    def add_batch(self, *steps: Tensor) -> None:
        for column, values in zip(self.columns, steps, strict=True):
            column.index_copy_(0, self.cursor, values[None])
        self.cursor.copy_((self.cursor + 1) % HELD)


class Rival:
    """A full buffer, and the simulator that feeds it."""

    def __init__(self, name: str, num_envs: int, device: str, ring: type[Ring] = Ring) -> None:
        self.name, self.simulator = name, Simulator(num_envs, device)
        self.buffer: Any = (
            ring(num_envs, device)
            if name == RING
            else gr.DeviceBuffer(HELD * num_envs, device=device, seed=0)
        )
        if name == RECORDER:
            self.recorder = RecordVector(self.simulator, self.buffer)
            self.recorder.reset()
        for _ in range(HELD + EPISODE):  # Past the point where eviction starts.
            self.step()

    def step(self) -> None:
        if self.name == RECORDER:
            self.recorder.step(self.simulator.action(self.simulator.envs, self.simulator.time))
        else:
            self.buffer.add_batch(*self.simulator.advance())

    def eager(self, n: int) -> Callable[[], Steps]:
        def step_then_sample() -> Steps:
            self.step()
            return fields(self.buffer.sample(n))

        return step_then_sample

    def compiled(self, n: int) -> Callable[[], Steps]:
        """The simulator stays outside, so that its work is not fused with the buffer's."""

        @torch.compile(fullgraph=True)
        def add_then_sample(*steps: Tensor) -> Steps:
            self.buffer.add_batch(*steps)
            return fields(self.buffer.sample(n))

        return lambda: add_then_sample(*self.simulator.advance())

    def check(self, batch: Steps) -> None:
        """The buffer must be full, and the batch must be of the simulator's newest steps."""
        time = batch.action[:, 0].long()
        env = batch.action[:, 1].long() - time
        for got, expected in zip(batch, self.simulator.steps_at(env, time), strict=True):
            assert torch.equal(got, expected), self.name
        age = self.simulator.time[env] - time
        assert 1 <= age.min() < HELD / 2 < age.max() <= HELD, self.name
        assert self.name == RING or len(self.buffer) == self.buffer.capacity, self.name


def fields(batch: Any) -> Steps:
    return Steps(
        batch.obs, batch.action, batch.reward, batch.next_obs, batch.terminated, batch.truncated
    )


def run(num_envs: int, batch: int) -> Iterator[Result]:
    for device in ("cpu", "cuda") if torch.cuda.is_available() else ("cpu",):
        yield from memory(num_envs, device)
        rivals = {name: Rival(name, num_envs, device) for name in (*OURS, RING)}
        calls: dict[str, Call] = {name: rival.eager(batch) for name, rival in rivals.items()}
        calls[BARE] = Simulator(num_envs, device).advance
        yield from times("eager", device, rivals, calls, 1.3 if device == "cpu" else None)
        if device == "cuda":
            rivals = {
                name: Rival(name, num_envs, device, CompilableRing) for name in (ADD_BATCH, RING)
            }
            calls = {name: rival.compiled(batch) for name, rival in rivals.items()}
            calls[BARE] = Simulator(num_envs, device).advance
            yield from times("compiled", device, rivals, calls, 1)
            graphs = {name: captured(call) for name, call in calls.items()}
            yield from times("compiled in a CUDA graph", device, rivals, graphs, 1)


def memory(num_envs: int, device: str) -> Iterator[Result]:
    sizes = {}
    for name in (*OURS, RING):
        # A process each, since a process's peak never falls.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            sizes[name] = process.submit(held_and_peak, name, num_envs, device).result()
    for name in OURS:
        for place, work in enumerate(("Memory", "Its peak while it fills")):
            ours, ring = sizes[name][place], sizes[RING][place]
            measured = f"{ours / ring:.3f}x the ring's ({ours / 1e6:,.0f} and {ring / 1e6:,.0f} MB)"
            yield Result(f"{work}: {name}, {device}", measured, "0.65x", ours <= 0.65 * ring)


def held_and_peak(name: str, num_envs: int, device: str) -> tuple[int, int]:
    """The bytes of a full buffer's tensors, and the most that filling it added to the process."""
    torch.set_num_threads(1)
    Rival(name, 1, device)  # Loads the code.
    before = torch.cuda.memory_allocated() if device == "cuda" else process_bytes("VmRSS")
    buffer = Rival(name, num_envs, device).buffer
    peak = torch.cuda.max_memory_allocated() if device == "cuda" else process_bytes("VmHWM")
    held = sum(column.nbytes for column in buffer.columns) if name == RING else buffer.stats.nbytes
    return held, peak - before


def process_bytes(field: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0])


def times(
    mode: str,
    device: str,
    rivals: Mapping[str, Rival],
    calls: Mapping[str, Any],
    target: float | None,
) -> Iterator[Result]:
    """A step, then a sample, less the simulator's own time."""
    repeats = 20 if device == "cuda" else 1  # A training loop lets the GPU's queue fill.

    def turn(call: Call) -> Call:
        def repeat() -> None:
            for _ in range(repeats):
                call()
            if device == "cuda":
                torch.cuda.synchronize()

        return repeat

    gross = race({name: turn(call) for name, call in calls.items()}, seconds=0.1)
    net = {name: (gross[name] - gross[BARE]) / repeats for name in rivals}
    for name, rival in rivals.items():
        rival.check(calls[name]())  # Afterwards, so that a graph that stood still is caught.
    for name in filter(rivals.__contains__, OURS):
        ratio = net[name] / net[RING]
        yield Result(
            f"A step, then a sample: {name}, {device}, {mode}",
            f"{ratio:.2f}x the ring's time",
            "" if target is None else f"{target:g}x",
            None if target is None else ratio <= target,
            {name: net[name], RING: net[RING]},
        )


def captured(call: Call) -> Call:
    """`call` as a CUDA graph. Each replay overwrites the same output."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # Capturing needs a warm-up away from the default stream.
        for _ in range(3):
            call()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        output = call()

    def replay() -> object:
        graph.replay()
        return output

    return replay


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.device", description=__doc__)
    parser.add_argument("--envs", type=int, default=4096)
    parser.add_argument("--batch", type=int, default=32_768)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print("| Work | Measured | Target | | Microseconds a call |\n|---|---|---|---|---|", flush=True)
    for result in run(arguments.envs, arguments.batch):
        print(line(result), flush=True)
    if not torch.cuda.is_available():
        print(line(Result("On a GPU: eager, compiled and in a CUDA graph", "unmeasured", "", None)))


if __name__ == "__main__":
    main()
