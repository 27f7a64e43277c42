# examples/world_model.py: PlaNet's chunks of 5-bit pixels. Short episodes show many poses.
env: {id: dm_control/walker-walk-v0, preset: dmc, kwargs: {max_episode_steps: 25}}
wrappers:
  - bit_depth: 5
buffer: {kind: sequences, length: 10, time_major: true, boundary: within, device: auto}
run: {steps: 2000, seed: 0}
output: runs/world_model
agent:
  held_out_steps: 300
  updates: 600
  batch_size: 12
  learning_rate: 1e-3
  context: 5  # frames shown; the rest of a chunk is predicted from the actions alone
  picture: runs/world_model.png
