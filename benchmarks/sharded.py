"""What a remote shard costs an actor, the network and the shard itself. Linux only.

make bench-cluster
"""

import itertools
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import gymnasium as gym
import ray

import gymreplay as gr
from benchmarks.overhead import overhead, stepper
from benchmarks.table import line
from benchmarks.timing import Result
from gymreplay.distributed import ShardedBuffer
from gymreplay.wrappers import Record, make_atari

CAPACITY = 100_000


class Rerun(gym.Env):
    """Shows another env's observations again, far faster than it made them."""

    def __init__(self, env: gym.Env, count: int) -> None:
        self.observation_space, self.action_space = env.observation_space, env.action_space
        shown = [env.reset(seed=0)[0]]
        for _ in range(count):
            obs, _, terminated, truncated, _ = env.step(env.action_space.sample())
            shown.append(env.reset()[0] if terminated or truncated else obs)
        self._shown = itertools.cycle(shown)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        return next(self._shown), {}

    def step(self, action: object) -> tuple:
        return next(self._shown), 0.0, False, False, {}


def loopback_bytes() -> int:
    """All that has crossed the only interface: headers, replies and Ray's own chatter too."""
    return int(Path("/proc/net/dev").read_text().partition("lo:")[2].split()[0])


def shard_seconds(buffer: ShardedBuffer, work: Callable[[], object]) -> float:
    """The CPU time of all the shard's threads during `work`."""
    clock = buffer._shards[0].__ray_call__
    before = ray.get(clock.remote(lambda _: time.process_time()))
    work()
    return float(ray.get(clock.remote(lambda _: time.process_time())) - before)


def repeated(call: Callable[[], object], times: int, buffer: ShardedBuffer) -> Callable[[], None]:
    def work() -> None:
        for _ in range(times):
            call()
        buffer.flush()

    return work


def actor_costs(folder: Path) -> Iterator[Result]:
    with ShardedBuffer(CAPACITY, shards=1, path=folder) as buffer:
        step = stepper(Record(make_atari("ALE/Pong-v5"), buffer))
        repeated(step, 1000, buffer)()
        before = loopback_bytes()
        repeated(step, 5000, buffer)()
        size = (loopback_bytes() - before) / 5000
        yield overhead("Record Pong to a remote shard", buffer, target=15)
        yield Result("On the wire", f"{size:,.0f} bytes a step", "1,500", size <= 1500)


def shard_costs(name: str, env: gym.Env, steps: int, folder: Path, **settings) -> Iterator[Result]:
    """With priorities and a dataset, as Ape-X would have it."""
    view, priority = gr.Transitions(3), gr.Prioritized()
    with ShardedBuffer(
        CAPACITY, view, shards=1, priority=priority, path=folder, **settings
    ) as buffer:
        step = stepper(Record(Rerun(env, 3000), buffer))

        def learn() -> None:
            buffer.update_priorities(buffer.sample(256).key, 0.5)

        for call, times, work in ((step, steps, "store"), (learn, 200, "sample and update")):
            repeated(call, times // 10, buffer)()
            seconds = shard_seconds(buffer, repeated(call, times, buffer))
            rate = f"{times * (1 if call is step else 256) / seconds:,.0f} a CPU second"
            yield Result(f"A shard, {name}: {work}", rate, "", None)


def main() -> None:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise SystemExit("This counts the bytes on loopback; run it with: make bench-cluster")
    ray.init("local", include_dashboard=False, log_to_driver=False)
    with tempfile.TemporaryDirectory() as scratch:
        frames = make_atari("ALE/Pong-v5").env  # Beneath the stack, which sampling redoes.
        for result in itertools.chain(
            actor_costs(Path(scratch, "actor")),
            shard_costs(
                "Pong steps", frames, 100_000, Path(scratch, "pong"), transforms=[gr.Stack(4)]
            ),
            shard_costs(
                "CartPole steps", gym.make("CartPole-v1"), 500_000, Path(scratch, "states")
            ),
        ):
            print(line(result), flush=True)


if __name__ == "__main__":
    main()
