"""The policy of a run: random, or the user's own."""

import copy
import inspect
import random
import sys
from collections.abc import Callable, Mapping

import numpy as np
from gymnasium import spaces

from gymreplay._config.config import Config
from gymreplay._runs.callables import fit_arguments, import_callable, parameter_names
from gymreplay._runs.envs import AnyEnv
from gymreplay._store.layout import Space

# From an observation (a batch of them, on a vector env) to the action and its extras.
Decision = tuple[object, Mapping[str, object]]
Policy = Callable[[object], Decision]


def make_policy(config: Config, env: AnyEnv) -> Policy:
    """The configured policy for this env, with every random source it may use seeded."""
    settings, places = config.settings.policy, config.places
    seed = config.action_seed
    env.action_space.seed(seed)

    if settings.factory:
        factory = import_callable(settings.factory, ("policy", "factory"), places)
        offered = {
            "env": env,
            "observation_space": env.observation_space,
            "action_space": env.action_space,
            "seed": seed,
        }
        wanted = {name: offered[name] for name in parameter_names(factory) if name in offered}
        kwargs = fit_arguments(factory, settings.kwargs, ("policy", "kwargs"), places)
        _seed_global_generators(seed)
        with places.blame("policy", "factory"):
            act = factory(**{**wanted, **kwargs})
        if not callable(act):
            raise places.error(("policy", "factory"), "must return a function of the observation")
    elif settings.function is None or settings.function.strip().lower() == "random":
        space = _sampleable(env.action_space)
        space.seed(seed)
        return lambda obs: (space.sample(), {})
    else:
        act = import_callable(settings.function, ("policy",), places)
        if inspect.isclass(act):
            fix = f"write policy: {{factory: '{settings.function}'}} to have it made once"
            raise places.error(("policy",), f"names a class; {fix}")
    if not _takes_one_argument(act):
        fix = "a policy is called with the observation alone, and a factory can give it the rest"
        raise places.error(("policy",), f"takes {inspect.signature(act)}; {fix}")
    _seed_global_generators(seed)  # the factory may only now have imported torch
    takes_tensors = config.settings.record.is_batched

    def policy(obs: object) -> Decision:
        action, extras = _split(act(obs), env.action_space)
        return action if takes_tensors else _without_tensors(action), extras

    return policy


def _takes_one_argument(act: Callable[..., object]) -> bool:
    try:
        # Do not look through decorators, which may supply arguments.
        signature = inspect.signature(act, follow_wrapped=False)
    except (TypeError, ValueError):  # Compiled code may have no signature.
        return True
    try:
        signature.bind(None)
    except TypeError:
        return False
    return True


def _sampleable(space: Space) -> Space:
    """A copy that can be sampled: Box.sample overflows on bounds at the limits of 64 bits."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _sampleable(inner)) for key, inner in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([_sampleable(inner) for inner in space])
    if not isinstance(space, spaces.Box) or space.low.itemsize < 8:
        return copy.deepcopy(space)
    low, high = space.low.copy(), space.high.copy()
    if low.dtype.kind == "f":
        low[low < -1e300], high[high > 1e300] = -np.inf, np.inf
    else:
        high = np.maximum(low, np.minimum(high, 2**62))
    return spaces.Box(low, high, dtype=low.dtype.type)


def _seed_global_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002 (the user's policy may draw from it)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(seed)


def _split(result: object, space: Space) -> Decision:
    """Split `(action, extras)`, unless it is an action of a Tuple space that ends in a Dict."""
    if isinstance(result, tuple) and len(result) == 2:
        action, extras = result
        if extras is None:  # As from Stable-Baselines3's predict.
            return action, {}
        if isinstance(extras, Mapping) and not _is_nested_like(result, space):
            return action, extras
    return result, {}


def _is_nested_like(value: object, space: Space) -> bool:
    """Whether the value is nested as the space is."""
    if isinstance(space, spaces.Dict):
        if not isinstance(value, Mapping) or value.keys() != space.keys():
            return False
        return all(_is_nested_like(value[key], inner) for key, inner in space.items())
    if isinstance(space, spaces.Tuple):
        if not isinstance(value, tuple | list) or len(value) != len(space):
            return False
        return all(map(_is_nested_like, value, space))
    if isinstance(value, tuple | list):
        return all(_is_nested_like(part, space) for part in value)
    return not isinstance(value, Mapping)


def _without_tensors(action: object) -> object:
    if isinstance(action, Mapping):
        return {key: _without_tensors(part) for key, part in action.items()}
    if type(action) is tuple or type(action) is list:
        return type(action)(_without_tensors(part) for part in action)
    if hasattr(action, "detach"):
        return action.detach().cpu().numpy()[()]
    return action
