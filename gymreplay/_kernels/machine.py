"""Machine instructions for kernels, which numba has no name for. `lowering` gives them code.

The Python bodies serve when compilation is switched off with NUMBA_DISABLE_JIT=1.
"""

import ctypes


def count_bits(word: int) -> int:
    """How many of an int64's bits are set."""
    return (int(word) % 2**64).bit_count()


def copy_bytes(target: int, source: int, size: int) -> None:
    """memcpy between two addresses."""
    ctypes.memmove(int(target), int(source), int(size))


def zero_bytes(target: int, size: int) -> None:
    """memset to zero at an address."""
    ctypes.memset(int(target), 0, int(size))


def prefetch(address: int) -> None:
    """Start loading a cache line, so that a batch's misses overlap. Any address is safe."""
