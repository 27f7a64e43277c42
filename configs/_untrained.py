"""The policy of unrolls.yaml, and a pattern for one of your own that returns extras."""

from typing import Any

import numpy as np
from gymnasium import Env, spaces
from gymnasium.vector import VectorEnv
from numpy.typing import NDArray


class UntrainedAgent:
    """A linear policy head and value head with random weights, as at the start of training.

    It supports vector observations and discrete actions, for one env or a batch of them.
    """

    def __init__(self, env: Env[Any, Any] | VectorEnv, seed: int) -> None:
        observations = getattr(env, "single_observation_space", env.observation_space)
        actions = getattr(env, "single_action_space", env.action_space)
        shape = observations.shape if isinstance(observations, spaces.Box) else ()
        if len(shape) != 1 or not isinstance(actions, spaces.Discrete):
            raise ValueError("this agent needs vector observations and Discrete actions")
        self._first_action = int(actions.start)
        self._random = np.random.default_rng(seed)
        self._policy_weights = self._random.normal(size=(*shape, int(actions.n)))
        self._value_weights = self._random.normal(size=shape)

    def __call__(self, obs: NDArray[np.floating]) -> tuple[object, dict[str, object]]:
        logits = obs @ self._policy_weights
        odds = np.exp(logits - logits.max(axis=-1, keepdims=True))
        policy = odds / odds.sum(axis=-1, keepdims=True)
        # The largest logit after Gumbel noise is a draw from the softmax.
        choice = np.argmax(logits + self._random.gumbel(size=logits.shape), axis=-1)
        return self._first_action + choice, {"policy": policy, "value": obs @ self._value_weights}
