"""Keeps stored pickles, datasets and env specs loading when private modules move."""

import functools
import importlib
import sys
from types import ModuleType
from typing import Any, SupportsIndex

# For each old module: the module that now has its classes, and their names.
_MOVED: dict[str, tuple[str, tuple[str, ...]]] = {
    "_buffer.items": ("._buffer.torch_dataset", ("Items",)),
    "_transforms.levels": ("._transforms", ("Dequantize", "Levels", "Scale")),
    "_transforms.shift": ("", ("RandomShift",)),
    "_views": ("", ()),
    "_views.batch": ("", ("Batch",)),
    "_views.episodes": ("", ("Episodes",)),
    "_views.hindsight": ("", ("Hindsight",)),
    "_views.priorities": ("", ("Prioritized",)),
    "_views.sequences": ("", ("Sequences",)),
    "_views.transitions": ("", ("Transitions",)),
    "_views.unrolls": ("", ("Unrolls",)),
    "wrappers._frame_stack": (".wrappers", ("FrameStack",)),
    "wrappers._pointwise": (".wrappers", ("AbsorbingState", "BitDepth", "Quantize")),
    "wrappers._sub_envs": (".wrappers._gymnasium_compat", ("_TappedStep",)),
}


class PublicClass:
    """Pickles a class by its name in `gymreplay`, not by the private module that defines it."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        reduced, name = super().__reduce_ex__(protocol), type(self).__name__
        if getattr(sys.modules["gymreplay"], name, None) is not type(self):  # A subclass.
            return reduced
        return new_object, (name,), *reduced[2:]


def new_object(name: str) -> object:
    """Pickles name this function, so it must never move."""
    return object.__new__(getattr(sys.modules["gymreplay"], name))


def install_old_modules() -> None:
    """Each stand-in imports nothing until one of its names is asked for."""
    for old, (new, names) in _MOVED.items():
        module = sys.modules[f"gymreplay.{old}"] = ModuleType(f"gymreplay.{old}")
        vars(module)["__getattr__"] = functools.partial(_moved, f"gymreplay{new}", names)


def _moved(module: str, names: tuple[str, ...], name: str) -> object:
    if name not in names:
        raise AttributeError(name)
    return getattr(importlib.import_module(module), name)
