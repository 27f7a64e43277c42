# examples/dqn.py on pixels. Pong takes about a million steps to learn, which wants a GPU.
env: {id: ALE/Pong-v5, preset: atari}
buffer:
  capacity: 1e6
  n_step: 3
  priority: {alpha: 0.5, beta: 0.4}
  device: auto
  transforms: [scale, clip_reward]
run: {steps: 2e6, seed: 0}
agent:
  batch_size: 32
  learning_rate: 1e-4
  warm_up: 20_000
  steps_per_update: 4
  updates_per_target: 500
  exploring_steps: 200_000
  target_return: 18
  test_episodes: 5
  picture: runs/dqn_pong.png
