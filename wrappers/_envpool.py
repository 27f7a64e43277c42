"""EnvPool: its Atari frame stack, and a pool that `reset` can seed."""

from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from gymreplay._errors import InvalidInput
from gymreplay._optional import require
from gymreplay._transforms import Stack
from gymreplay._transforms.carried_stack import CarriedStack
from gymreplay.wrappers._detection import Layer, unstacked_space

ENTRY_POINT = "envpool:make_gymnasium"

_SEEDS = 2**31  # EnvPool's seeds are int32.


def require_one_player(pool: Any) -> None:
    if (players := pool.config.get("max_num_players", 1)) != 1:
        raise InvalidInput(
            f"EnvPool's max_num_players={players} gives a row for each player, not for each env; "
            "store each player's steps with buffer.add(..., lane=)"
        )


def is_atari(pool: Any) -> bool:
    return all(key in pool.config for key in ("stack_num", "gray_scale", "episodic_life"))


def envpool_layers(pool: Any) -> list[Layer]:
    """The frame stack of an Atari game. Other envs' observations are stored whole."""
    config = pool.config
    if not is_atari(pool) or config["stack_num"] == 1:
        return []
    # The autoreset after a lost life adds one frame to the stack, and clears nothing.
    kind = CarriedStack if config["episodic_life"] else Stack
    stack = kind(config["stack_num"], axis="first" if config["gray_scale"] else "channels")
    return [Layer(stack, unstacked_space(stack, pool.single_observation_space))]


class SeedablePool(VectorEnv):
    """An EnvPool with batched spaces, whose `reset(seed=s)` gives env i the seed s + i.

    EnvPool takes seeds only when it is made, so such a reset makes it again.
    """

    def __init__(self, env_id: str, num_envs: int, seed: int, kwargs: dict[str, Any]) -> None:
        self.spec = EnvSpec(env_id, ENTRY_POINT, kwargs=kwargs)
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.num_envs = num_envs
        self._pool = pool = self._make(seed)
        self._unused_seed: int | None = seed  # That of a pool which has not been reset yet.
        self.config, self.render_mode = pool.config, pool.render_mode
        self.single_observation_space = pool.single_observation_space
        self.single_action_space = pool.single_action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def _make(self, seed: int) -> Any:
        assert self.spec is not None
        seeds = [(seed + env) % _SEEDS for env in range(self.num_envs)]
        make = require("envpool", "envpool").make_gymnasium
        return make(self.spec.id, num_envs=self.num_envs, seed=seeds, **self.spec.kwargs)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        """As in EnvPool, a partial reset returns only the rows of the envs that it resets."""
        if seed is not None:
            if np.ndim(seed) or not np.all((options or {}).get("reset_mask", True)):
                raise InvalidInput(
                    "EnvPool seeds all its envs together; give reset one seed and no reset_mask, "
                    "or no seed"
                )
            if seed != self._unused_seed:
                self._pool.close()
                self._pool = self._make(int(seed))
        self._unused_seed = None
        return self._pool.reset(options=options)

    def step(self, actions: Any) -> Any:
        return self._pool.step(actions if isinstance(actions, dict) else np.asarray(actions))

    def render(self) -> Any:
        return self._pool.render()

    def close_extras(self, **kwargs: Any) -> None:
        self._pool.close()
