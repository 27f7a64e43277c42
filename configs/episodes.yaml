# Whole episodes for a recurrent agent, padded, with masks and lengths. Needs no extra.
env:
  id: CartPole-v1
  num_envs: 4
buffer:
  kind: episodes
  capacity: null  # no limit in steps
  max_episodes: 1_000
policy: random
run:
  episodes: 200
  seed: 0
output: runs/episodes
