# Transitions with absorbing states, for imitation learning as in DAC. Needs no extra.
env:
  id: CartPole-v1
wrappers:
  - absorbing_state
buffer:
  kind: transitions
  capacity: 1e6
policy: random
run:
  steps: 5_000
  seed: 0
output: runs/absorbing
