# examples/dqn.py: n-step returns and priorities.
env: CartPole-v1
buffer:
  capacity: 50_000
  n_step: 5
  priority: {alpha: 0.5, beta: 0.4}
  device: auto
run: {steps: 60_000, seed: 0}
agent:
  batch_size: 128
  learning_rate: 1e-3
  warm_up: 1000
  steps_per_update: 3
  updates_per_target: 100
  exploring_steps: 6000
  target_return: 499  # stop once twenty greedy episodes average this
  test_episodes: 20
  picture: runs/dqn_cartpole.png
