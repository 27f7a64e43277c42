# examples/fasttd3.py, which also defines the env. It makes a DeviceBuffer from the keys below.
env: {id: TorchPendulum-v0, num_envs: 1024}
buffer: {capacity: 262_144, n_step: 3, gamma: 0.97, device: auto}
run: {steps: 716_800, seed: 0}
agent:
  batch_size: 2048
  learning_rate: 3e-3
  warm_up: 10_240
  least_noise: 0.05
  most_noise: 0.8
  picture: runs/fasttd3.png
