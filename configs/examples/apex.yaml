# examples/apex.py: actors and a learner in processes of their own, around a sharded buffer.
env: CartPole-v1
buffer:
  capacity: 50_000
  n_step: 5
  priority: {alpha: 0.5, beta: 0.4}
  device: auto
run:
  steps: 120_000  # over all actors
  seed: 0
  address: null  # of a Ray cluster; by default a local Ray is started
agent:
  epsilons: [0.2, 0.02]  # one actor for each
  shards: 2
  samples_per_insert: 32
  batch_size: 256
  learning_rate: 1e-3
  warm_up: 1000
  steps_per_refresh: 200  # how often an actor fetches the learner's weights
  updates_per_target: 50
  target_return: 499  # stop once twenty greedy episodes average this
  test_episodes: 20
  picture: runs/apex.png
