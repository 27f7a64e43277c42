"""Provenance: the description of an env and its resets that a dataset keeps."""

import hashlib
import json
import math
import re
import sys
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

import gymnasium as gym
import numpy as np

from gymreplay._datasets.json_codec import encode_argument
from gymreplay._schema import Provenance
from gymreplay._store.rows import RESETS
from gymreplay._store.values import storable_copy
from gymreplay.wrappers._wrapper_chain import EnvOrVector, unwrap

# A call of `reset`: its "seed" and "options", and the "source" env if it was seeded.
ResetCall = dict[str, Any]
Description = dict[str, Any]  # JSON data. docs/format.md lists the keys.

_PUBLIC_MODULE = "gymreplay.wrappers"
_ATARI_FPS = 60
# The attribute that holds each wrapper's action repeat.
_REPEATS = {
    "AtariPreprocessing": "frame_skip",
    "MaxAndSkipObservation": "_skip",
    "RepeatAction": "num_repeats",
}


def describe(env: EnvOrVector) -> Description:
    """The id, arguments, wrappers (innermost first) and step rate; None where unknown."""
    wrappers, core = unwrap(env)
    spec = _registration(core)
    return {
        "env_id": None if spec is None else spec.id,
        "env_class": _import_name(type(core)),
        "entry_point": None if spec is None else _entry_point(spec.entry_point),
        **_arguments({} if spec is None else spec.kwargs),
        "wrappers": describe_wrappers(wrappers),
        "fps": _steps_per_second(wrappers, core),
    }


def _registration(core: object) -> Any:
    """The env's `spec` if that is Gymnasium's. EnvPool's is a class of its own."""
    spec = getattr(core, "spec", None)
    return spec if all(hasattr(spec, name) for name in ("id", "entry_point", "kwargs")) else None


def describe_wrappers(wrappers: Sequence[object]) -> list[Description]:
    return [
        {
            "name": type(wrapper).__name__,
            "entry_point": vars(wrapper).get("_saved_entry_point") or _import_name(type(wrapper)),
            **_arguments(vars(wrapper).get("_saved_kwargs")),
        }
        for wrapper in reversed(wrappers)
    ]


def with_id(source: Provenance) -> Description:
    """`source` with an `id`. It is a hash, so it stays valid when steps are copied elsewhere."""
    text = json.dumps(source, sort_keys=True)
    return {"id": hashlib.sha256(text.encode()).hexdigest()[:12], **source}


def env_names(source: Provenance) -> list[str]:
    """The name by which seeded resets refer to each env; a single name if all are alike."""
    if "sub_envs" in source:
        return [f"{source['id']}/{place}" for place in range(len(source["sub_envs"]))]
    return [source["id"]]


def as_json(value: object) -> object:
    """`value` as strict JSON. Other objects become their name, since a repr can hold an address."""
    if isinstance(value, Enum):
        return as_json(value.value)
    if isinstance(value, np.ndarray | np.generic):
        return as_json(value.tolist())
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, gym.Space):
        return str(value)
    if isinstance(value, Mapping):
        return {str(key): as_json(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(part) for part in value]
    return f"<{_import_name(value if hasattr(value, '__qualname__') else type(value))}>"


def as_plain(value: object) -> object:
    """A copy of reset options as data that a dataset can hold; other objects become their name."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return value.copy()
    if isinstance(value, Mapping):
        return {str(key): as_plain(part) for key, part in value.items()}
    if isinstance(value, list):
        return [as_plain(part) for part in value]
    if isinstance(value, tuple):
        return tuple(as_plain(part) for part in value)
    return value if isinstance(value, float | bytes) else as_json(value)


def names_an_object(value: object) -> bool:
    """Whether `as_plain` had to put a name in place of some object."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return any(names_an_object(part) for part in value)
    return isinstance(value, str) and re.fullmatch(r"<[\w.]*:[\w.<>]+>", value) is not None


def reset_call(
    seed: object, options: Mapping[str, object] | None, source: str | None = None
) -> ResetCall:
    """A replay can start at a seeded reset, so such a call also names its env."""
    call = {
        "seed": as_json(seed),
        "options": storable_copy(RESETS, as_plain(options), depth=2) if options else None,
    }
    return call if seed is None or source is None else {**call, "source": source}


UNSEEDED = reset_call(None, None)


def unrecorded_steps() -> list[ResetCall]:
    """A new reset history, with a marker for steps that moved the env but were not recorded."""
    return [{**UNSEEDED, "unrecorded": True}]


def log_reset(history: list[ResetCall], call: ResetCall) -> list[ResetCall] | None:
    """Append `call`, and return what to store with the episode: None for one unseeded reset.

    Resets that led to no step still advanced the env's random state, so a replay needs them all.
    """
    history.append(call)
    return None if history == [UNSEEDED] else history


def _arguments(kwargs: object) -> Description:
    """`kwargs` is for people to read. `exact_kwargs` is added if that form loses something."""
    readable, exact = as_json(kwargs), encode_argument(kwargs)
    return {"kwargs": readable} | ({} if exact == readable else {"exact_kwargs": exact})


def _entry_point(creator: object) -> str | None:
    if creator is None or isinstance(creator, str):
        return creator
    name = _import_name(creator) if hasattr(creator, "__qualname__") else None
    return None if name is None or "<" in name else name


def _import_name(thing: Any) -> str:
    """Our wrappers are named by their public module, so that datasets survive a file's move."""
    module, name = getattr(thing, "__module__", ""), thing.__qualname__
    is_ours = str(module).startswith(f"{_PUBLIC_MODULE}.")
    if is_ours and getattr(sys.modules[_PUBLIC_MODULE], name, None) is thing:
        module = _PUBLIC_MODULE
    return f"{module}:{name}"


def _steps_per_second(wrappers: Sequence[object], core: Any) -> float | None:
    """From the simulator's clock: `metadata["render_fps"]` is often only a display speed."""
    rate = _core_rate(core)
    if rate is None:
        return None
    for wrapper in wrappers:
        for kind in type(wrapper).__mro__:
            if kind.__module__.startswith("gymnasium.") and kind.__name__ in _REPEATS:
                rate /= getattr(wrapper, _REPEATS[kind.__name__], 1)
    return round(rate, 6)


def _core_rate(core: Any) -> float | None:
    if hasattr(core, "ale"):
        arguments = getattr(_registration(core), "kwargs", {})
        skip = getattr(core, "_frameskip", arguments.get("frameskip"))
        return _ATARI_FPS / skip if isinstance(skip, int) else None
    is_cartpole = type(core).__module__ == "gymnasium.envs.classic_control.cartpole"
    seconds = getattr(core, "tau" if is_cartpole else "dt", None)
    return 1 / float(seconds) if isinstance(seconds, float) and seconds > 0 else None
