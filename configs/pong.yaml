# DQN's frames: 84x84 grey, each stored once and stacked by 4 when sampled. Needs the atari extra.
env:
  id: ALE/Pong-v5
  preset: atari
  num_envs: 4
buffer:
  kind: transitions
  capacity: 1e6
  n_step: 3
  device: auto
  transforms:
    - clip_reward: {low: -1, high: 1}  # in batches only: the true scores stay stored
policy: random
run:
  steps: 20_000
  seed: 0
output: runs/pong
