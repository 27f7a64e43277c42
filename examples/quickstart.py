"""Record Pong in an ordinary Gymnasium loop, sample it in two ways, save it and load it again.

Needs the atari extra. Run it with `python examples/quickstart.py`.
"""

import tempfile
from pathlib import Path

import gymreplay as gr
from gymreplay.wrappers import Record, make_atari

STEPS = 2_000

buffer = gr.ReplayBuffer(100_000, gr.Transitions(n_step=3), device="auto", seed=0)
env = Record(make_atari("ALE/Pong-v5"), buffer)

# There is no buffer code in the loop: the wrapper records every step.
env.action_space.seed(0)
obs, _ = env.reset(seed=0)
for _ in range(STEPS):
    obs, reward, terminated, truncated, _ = env.step(env.action_space.sample())
    if terminated or truncated:
        obs, _ = env.reset()
env.close()
print(f"Recorded {len(buffer):,} steps.")

# DQN's batch. Its target is always reward + discount * value(next_obs).
batch = buffer.sample(32)
print("Transitions:", tuple(batch.obs.shape), batch.obs.dtype, "on", batch.obs.device)

# The same steps as a world model reads them: time first, with pixels scaled to [0, 1].
chunks = buffer.sample(8, gr.Sequences(50, time_major=True), transforms=[gr.Scale()])
print("Sequences:  ", tuple(chunks.obs.shape), chunks.obs.dtype)

with tempfile.TemporaryDirectory() as folder:
    path = Path(folder) / "pong"
    buffer.save(path)
    loaded = gr.load(path)
    print("The loaded frames are the same:", loaded.get(batch.key).obs.equal(batch.obs.cpu()))
