# PlaNet's chunks: 64x64 frames at 5 bits, with fresh noise in every batch. Needs the dmc extra.
env:
  id: dm_control/walker-walk-v0
  preset: dmc
wrappers:
  - bit_depth: {bits: 5}
buffer:
  kind: sequences
  capacity: 1e6
  length: 50
  time_major: true
  device: auto
policy: random
run:
  steps: 1_000  # two episodes; without a GPU, rendering takes most of the time
  seed: 0
output: runs/walker
