# examples/recurrent.py, which also defines the env: padded episodes of unequal length.
env: {id: Corridor-v0, kwargs: {longest: 10}}
buffer: {kind: episodes, capacity: null, max_episodes: 500, device: auto}
run: {episodes: 800, seed: 0}
agent:
  batch_size: 32
  learning_rate: 3e-3
  gamma: 0.95
  test_episodes: 400
  picture: runs/recurrent.png
