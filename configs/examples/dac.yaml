# examples/dac.py: imitation of a few subsampled expert episodes, without rewards.
env: {id: MountainCarContinuous-v0, kwargs: {max_episode_steps: 300}}
wrappers: [absorbing_state]
buffer: {capacity: 100_000, gamma: 0.95, device: auto}
run: {steps: 4000, seed: 0}
agent:
  expert_episodes: 10
  subsample: 4
  batch_size: 128
  learning_rate: 1e-3
  warm_up: 500
  test_episodes: 20
  picture: runs/dac.png
