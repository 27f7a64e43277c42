# MuZero's targets: 5-step unrolls with 10-step values, in a buffer of trajectories. Needs no extra.
env:
  id: CartPole-v1
buffer:
  kind: unrolls
  capacity: null
  max_episodes: 500
  unroll: 5
  n_step: 10
  gamma: 0.997
policy:  # it must return the extras "policy" and "value", as a tree search would
  factory: gymreplay.configs._untrained:UntrainedAgent
run:
  episodes: 100
  seed: 0
output: runs/unrolls
