# examples/cloning.py: a scripted policy is recorded to a dataset, which a network then imitates.
env: CartPole-v1
buffer: {device: auto}
run: {steps: 10_000, seed: 0}
output: runs/cloning
agent:
  batch_size: 128
  learning_rate: 3e-3
  epochs: 10
  test_episodes: 20
  picture: runs/cloning.png
