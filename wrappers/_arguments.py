"""Checks of the arguments that several wrappers share."""

from __future__ import annotations

from typing import Any

from gymnasium.vector import VectorEnv

from gymreplay._checks import check_int
from gymreplay._errors import InvalidInput

_LONGEST_SIDE = 16_384


def frame_size(size: Any) -> tuple[int, int]:
    """(height, width), from such a pair or from the side of a square."""
    sides = size if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2:
        raise InvalidInput(f"size must be (height, width) or one number, not {size!r}")
    return check_int("size", sides[0], most=_LONGEST_SIDE), check_int(
        "size", sides[1], most=_LONGEST_SIDE
    )


def one_env(wrapper: object, env: Any) -> Any:
    """`env`, unless it is a vector env, for which Gymnasium's own error names no fix."""
    if isinstance(env, VectorEnv):
        name = type(wrapper).__name__
        raise InvalidInput(
            f"{name} takes one env, not a vector env; wrap each sub-environment, as in "
            f'gymnasium.make_vec(id, n, vectorization_mode="sync", wrappers=[{name}])'
        )
    return env
