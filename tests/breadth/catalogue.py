"""The envs of the sweep, and how to make each with short episodes."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass

import gymnasium as gym

from gymreplay.wrappers import make_atari, make_dmc

GROUPS = {
    "classic_control": "Classic control",
    "toy_text": "Toy text",
    "box2d": "Box2D",
    "mujoco": "MuJoCo",
    "phys2d": "JAX",
    "tabular": "JAX",
}
GAMES = (
    *("Asterix", "BeamRider", "Breakout", "Enduro", "Freeway"),
    *("MontezumaRevenge", "MsPacman", "Pong", "Qbert", "SpaceInvaders"),
)
TASKS = ("ball_in_cup-catch", "cartpole-swingup", "cheetah-run", "finger-spin", "walker-walk")
GRIDS = ("MiniGrid-DoorKey-5x5-v0", "MiniGrid-LavaGapS5-v0", "BabyAI-GoToLocal-v0")
ROBOTS = (
    *("PointMaze_UMaze-v3", "AntMaze_UMaze-v5", "AdroitHandDoor-v1", "HandReach-v3"),
    *("FrankaKitchen-v1", "FetchReach-v4"),
)


@dataclass(frozen=True)
class Case:
    """`make(id, limit)` gives one env, and `make_native(id, limit, mode)` a native vector env."""

    group: str
    id: str
    make: Callable
    limit: int
    make_native: Callable | None = None
    native_modes: tuple[str, ...] = ()


def cases():
    # Listed before any is made: other packages register ids of their own, and replace some.
    own = [_registered(spec) for spec in gym.registry.values() if _is_gymnasiums(spec)]
    modes = ("NextStep", "SameStep")
    return [
        *own,
        *(Case("Atari", f"ALE/{game}-v5", _game, 40, _native_game, modes) for game in GAMES),
        *(Case("DeepMind Control", task, _task, 4) for task in TASKS),
        *(Case("MiniGrid", id, _from_package("minigrid"), 40) for id in GRIDS),
        *(Case("Robotics", id, _from_package("gymnasium_robotics"), 10) for id in ROBOTS),
    ]


def _is_gymnasiums(spec):
    return _module(spec).startswith("gymnasium.")


def _module(spec):
    creator = spec.entry_point
    return creator if isinstance(creator, str) else getattr(creator, "__module__", "")


def _registered(spec):
    group = next((name for part, name in GROUPS.items() if f".{part}" in _module(spec)), "Other")
    native = (_native, ("NextStep",)) if spec.vector_entry_point else ()
    # A lander or a walker needs a while to fall, and a car's frames are slow.
    limit = 8 if "CarRacing" in spec.id else 100 if group == "Box2D" else 25
    return Case(group, spec.id, _plain, limit, *native)


def _plain(id, limit):
    return gym.make(id, max_episode_steps=limit)


def _native(id, limit, mode):
    return gym.make_vec(id, 3, "vector_entry_point", max_episode_steps=limit)


def _from_package(package):
    def make(id, limit):
        importlib.import_module(package)
        return _plain(id, limit)

    return make


def _game(id, limit):
    return make_atari(id, terminal_on_life_loss=True, max_episode_steps=limit)


def _native_game(id, limit, mode):
    importlib.import_module("ale_py")
    return gym.make_vec(id, 2, max_num_frames_per_episode=4 * limit, autoreset_mode=mode)


def _task(id, limit):
    return make_dmc(id, max_episode_steps=limit)
