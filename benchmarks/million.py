"""Records 1,000,000 real Pong steps and reports the memory. Linux only; takes minutes.

python -m benchmarks.million [DATASET]
"""

import sys
from pathlib import Path

from ale_py.vector_env import AtariVectorEnv

import gymreplay as gr
from gymreplay.wrappers import RecordVector

STEPS, ENVS = 1_000_000, 4
PROTOCOL = {
    "repeat_action_probability": 0.25,
    "reward_clipping": False,
    "autoreset_mode": "SameStep",
}


def megabytes(field: str) -> float:
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) * 1024 / 1e6


def main(path: str | None = None) -> None:
    buffer = gr.ReplayBuffer(STEPS, path=path)
    envs = RecordVector(AtariVectorEnv("pong", ENVS, num_threads=1, **PROTOCOL), buffer)
    envs.reset(seed=0)
    envs.action_space.seed(0)
    for turn in range(STEPS // ENVS):
        envs.step(envs.action_space.sample())
        if turn == 5000:  # By now torch, the kernels and the writer have taken their memory.
            buffer.sample(32)
            before, held_before = megabytes("VmRSS"), buffer.stats.nbytes / 1e6
    assert buffer.sample(32).obs.shape == (32, 4, 84, 84)
    grown, held = megabytes("VmRSS") - before, buffer.stats.nbytes / 1e6
    envs.close()
    print(f"{len(buffer):,} steps: stats.nbytes is {held:,.0f} MB")
    print(f"since warm-up it grew by {held - held_before:,.0f} MB, the process by {grown:,.0f} MB")
    print(f"the whole process peaked at {megabytes('VmHWM'):,.0f} MB")


if __name__ == "__main__":
    main(*sys.argv[1:])
