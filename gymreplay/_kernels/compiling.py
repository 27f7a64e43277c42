"""Decorators that hand functions to numba at their first call.

Importing numba takes longer than importing Gymnasium, so nothing here does it before it must.
"""

import functools
import importlib
import threading
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

# No kernel allocates, so none needs reference counts, which cost more than the loops' own work.
_OPTIONS = {"_nrt": False, "error_model": "numpy"}
_PACKAGE = Path(__file__).parent.parent

_unregistered: list[Callable[..., Any]] = []
_lock = threading.Lock()


def inlined(function: Function) -> Function:
    """Mark a plain function that kernels call."""
    _unregistered.append(function)
    return function


def kernel(function: Function) -> Function:
    """Compile a function at its first call. It is cached on disk and runs without the GIL."""
    compiled = None

    @functools.wraps(function)
    def first_call(*arguments: Any) -> Any:
        nonlocal compiled
        with _lock:
            if compiled is None:
                compiled = _compile(function)
                # Callers in the same module skip this shim from now on.
                function.__globals__[function.__name__] = compiled
        return compiled(*arguments)

    return cast(Function, first_call)


def _compile(function: Callable[..., Any]) -> Any:
    import numba
    from numba.extending import register_jitable

    importlib.import_module("gymreplay._kernels.lowering")
    while _unregistered:
        register_jitable(forceinline=True, **_OPTIONS)(_unregistered.pop())
    # numba names a cache file after the function, and checks only that function's own source.
    function.__qualname__ += f"_{_shared_digest():08x}{'_checked' * bool(numba.config.BOUNDSCHECK)}"
    try:
        return numba.njit(function, cache=True, nogil=True, **_OPTIONS)
    except RuntimeError:  # No folder can be written: compile in each process instead.
        return numba.njit(function, nogil=True, **_OPTIONS)


@functools.cache
def _shared_digest() -> int:
    """A checksum of the files whose functions and constants other files' kernels inline."""
    shared = [*sorted(_PACKAGE.glob("_kernels/*.py")), _PACKAGE / "_store/grid.py"]
    shared += [_PACKAGE / "_store/rows.py", _PACKAGE / "_views/index.py"]
    return zlib.crc32(b"".join(path.read_bytes() for path in shared if path.exists()))
