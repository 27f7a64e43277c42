# A first run: vector observations as 3-step transitions. Needs no extra.
env:
  id: CartPole-v1
buffer:
  kind: transitions
  capacity: 100_000
  n_step: 3
  gamma: 0.99
policy: random
run:
  steps: 10_000
  seed: 0
output: runs/cartpole
