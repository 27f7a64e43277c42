"""Decorators that compile functions with numba at their first call.

Importing numba takes longer than importing Gymnasium, so it is imported as late as possible.
"""

import contextlib
import functools
import importlib
import numbers
import threading
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, TypeVar, cast

from gymreplay._errors import InvalidInput
from gymreplay._threads import uninterrupted

Function = TypeVar("Function", bound=Callable[..., object])

# No kernel allocates, so none needs reference counts, which cost more than the loops' own work.
_OPTIONS: dict[str, object] = {"_nrt": False, "error_model": "numpy"}

_unregistered: list[Callable[..., object]] = []
_bound: list[object] = []  # Keeps the code of hot kernels alive.
compile_lock = threading.RLock()


def inlined(function: Function) -> Function:
    """Mark a plain function that kernels call."""
    _unregistered.append(function)
    return function


def kernel(function: Function) -> Function:
    """Compile a function at its first call. It is cached on disk and runs without the GIL."""
    return _lazy(function, is_hot=False)


def hot_kernel(function: Function) -> Function:
    """A kernel whose arguments have the same types in every call, so it skips numba's dispatch.

    Dispatch takes several microseconds for a tuple of arrays. NUMBA_BOUNDSCHECK=1 checks the types.
    """
    return _lazy(function, is_hot=True)


def _lazy(function: Function, is_hot: bool) -> Function:
    compiled = None

    def load(arguments: tuple[object, ...]) -> Any:
        nonlocal compiled
        with compile_lock:
            if compiled is None:
                compiled = _compile(function, arguments, is_hot)
                # Callers in the same module skip `first_call` from now on.
                function.__globals__[function.__name__] = compiled
        return compiled

    @functools.wraps(function)
    def first_call(*arguments: object) -> object:
        # numba does not survive Ctrl-C, nor a signal handler that calls another kernel.
        return (compiled or uninterrupted(lambda: load(arguments)))(*arguments)

    return cast(Function, first_call)


def _compile(function: Callable[..., object], arguments: tuple[object, ...], is_hot: bool) -> Any:
    numba = _prepared_numba()
    checks_bounds = numba.config.BOUNDSCHECK
    # numba names a cache file after the function, and checks only that function's own source.
    suffix = "_checked" if checks_bounds else ""
    function.__qualname__ = f"{function.__name__}_{_checksum(function):08x}{suffix}"
    signature = tuple(map(numba.typeof, arguments))
    dispatcher = numba.njit(function, nogil=True, **_OPTIONS)
    with contextlib.suppress(RuntimeError):  # No folder can be written: compile in each process.
        dispatcher._cache = _optional_cache(function)
    entry = dispatcher.compile(signature)
    _bound.append(dispatcher)

    def checked(*later: object) -> object:
        given = tuple(map(numba.typeof, later))
        assert given == signature, f"{dispatcher} was bound to {signature}, but got {given}"
        return entry(*later)

    return dispatcher if not is_hot else checked if checks_bounds else entry


def _optional_cache(function: Callable[..., object]) -> object:
    """Like `cache=True`, except that a full disk is no error: the next process compiles again."""
    parent: Any = importlib.import_module("numba.core.caching").FunctionCache

    class OptionalCache(parent):  # type: ignore[misc]
        def save_overload(self, *arguments: object) -> None:
            try:
                super().save_overload(*arguments)
            except OSError:
                with contextlib.suppress(OSError):
                    self.flush()  # The index is written first, and could name an older file.

    return OptionalCache(function)


def _prepared_numba() -> Any:
    import numba
    from numba.extending import register_jitable

    if vars(numba.config)["DISABLE_JIT"]:
        raise InvalidInput("gymreplay's kernels only run compiled; unset NUMBA_DISABLE_JIT")
    importlib.import_module("gymreplay._kernels.llvm")
    while _unregistered:
        register_jitable(forceinline=True, **_OPTIONS)(_unregistered.pop())
    return numba


def _checksum(function: Callable[..., object]) -> int:
    """A checksum of a kernel, the functions that it inlines, and their constants."""
    parts, pending, seen = [_own_source()], [function], {function}
    for each in pending:
        code = each.__code__
        parts += [code.co_code, repr((code.co_consts, code.co_names)).encode()]
        for value in _globals_used(each):
            if isinstance(value, FunctionType) and value not in seen:
                seen.add(value)
                pending.append(value)
            elif isinstance(value, numbers.Number | tuple):
                parts.append(repr(value).encode())
    return zlib.crc32(b"".join(parts))


def _globals_used(function: Callable[..., object]) -> Iterator[object]:
    """Includes attributes of our own modules, such as `keyframe_codec.apply`."""
    names = function.__code__.co_names
    for value in map(function.__globals__.get, names):
        if isinstance(value, ModuleType) and value.__name__.startswith("gymreplay."):
            yield from map(vars(value).get, names)
        else:
            yield value


@functools.cache
def _own_source() -> bytes:
    """This package's files, which give the intrinsics their machine code."""
    return b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
