"""Raises an error when a store outgrows the memory, before the system kills the process."""

import contextlib
import math
import mmap
import os
import re
import sys
import warnings
import weakref
from collections.abc import Callable
from pathlib import Path

from gymreplay._errors import NotEnoughMemory

_SHARE = 0.9  # The rest is for batches, and for whatever else the program does.
# `save` holds a few groups of rows, and must first load pyarrow and compile its own kernels. Limits
# on addresses also count libraries, threads' stacks and what allocators reserve.
_MEMORY_TO_SAVE = 160e6
_ADDRESSES_TO_SAVE = {"VmData": 256e6, "VmSize": 448e6}
# Caps those reserves at a multiple of the buffers' size, so that a tight limit allows a small one.
_MAX_RESERVE_RATIO = {"VmData": 3, "VmSize": 7}
NEVER_FILLS = "the buffer can never fill"
FIXES = "give a lower capacity, or use storage='disk'"

_STILL_USABLE = "It still holds its steps, and can be sampled and saved"

_mapped: list[weakref.ref[mmap.mmap]] = []  # Tracked only under an address limit.


class Budget:
    """The bytes that a store may use. `min_row_bytes` is a row's size at the best compression."""

    def __init__(self, min_row_bytes: int) -> None:
        left = memory_left()
        self.nbytes = min(_SHARE * left, max(left - _MEMORY_TO_SAVE, 0.75 * left))
        for used in address_limits():
            least_share = left / (1 + _MAX_RESERVE_RATIO[used])
            self.nbytes = min(self.nbytes, max(left - _ADDRESSES_TO_SAVE[used], least_share))
        self._row_bytes = min_row_bytes
        self._allowed = 0.0  # Bytes that are known to fit, without measuring again.

    def shortfall(self, steps: int | None) -> str | None:
        """A message if this many steps cannot fit at any compression; otherwise None."""
        if steps is None or steps * self._row_bytes <= self.nbytes:
            return None
        return (
            f"{steps:,} steps need at least {steps * self._row_bytes / 1e9:,.1f} GB, and this "
            f"process has room for {self.nbytes / 1e9:,.1f} GB"
        )

    def warn_of(self, capacity: int | None) -> None:
        """Only a warning: memory is taken as it fills, and the capacity may never be reached."""
        if shortfall := self.shortfall(capacity):
            warnings.warn(f"{NEVER_FILLS}: {shortfall}; {FIXES}", stacklevel=1)

    def check(self, wanted: int, measure: Callable[[], tuple[int, int]]) -> None:
        """Raise unless `wanted` more bytes fit. `measure` returns the bytes held and to save.

        Measuring is slow, so it waits until new rows could have used half of what was left.
        """
        if wanted > self._allowed:
            held, to_save = measure()
            if (left := self.nbytes - held - to_save - wanted) < 0:
                raise NotEnoughMemory(
                    f"the buffer has grown to {_size_text(held)}, and {_size_text(wanted)} more "
                    f"would pass what this process may use. {_STILL_USABLE}; {FIXES}"
                )
            self._allowed = wanted + left / 2
        self._allowed -= wanted

    def allows(self, wanted: int) -> bool:
        """Count `wanted` more bytes, if they are known to fit."""
        fits = wanted <= self._allowed
        self._allowed -= wanted * fits
        return fits


def memory_left() -> float:
    """The most bytes that this process could still use, ignoring others. Infinite if unknown."""
    if sys.platform != "linux":  # macOS and Windows swap for as long as there is disk.
        return math.inf
    own, machine = _proc_sizes("/proc/self/status"), _proc_sizes("/proc/meminfo")
    limits = [machine.get("MemTotal", math.inf), *_cgroup_limits()]
    left_in_ram = min(limits) + machine.get("SwapTotal", 0) - own.get("RssAnon", 0)
    left_in_limits = [cap - own.get(used, 0) for used, cap in address_limits().items()]
    return max(min([left_in_ram, *left_in_limits]), 0)


def address_limits() -> dict[str, int]:
    """What `ulimit -v` and `-d` allow, by the name of what each counts. Unwritten pages count."""
    if sys.platform != "linux":
        return {}
    import resource

    kinds = {"VmSize": resource.RLIMIT_AS, "VmData": resource.RLIMIT_DATA}
    caps = {used: resource.getrlimit(kind)[0] for used, kind in kinds.items()}
    return {used: cap for used, cap in caps.items() if cap != resource.RLIM_INFINITY}


def map_within_limits(make: Callable[[], mmap.mmap], more: int, is_file: bool = False) -> mmap.mmap:
    """Call `make`, which maps `more` bytes, unless that would leave too few addresses to save."""
    limits = address_limits()
    if is_file:
        limits.pop("VmData", None)
    own = _proc_sizes("/proc/self/status") if limits else {}
    for used, cap in limits.items():
        left = cap - own.get(used, 0) - more
        is_tight = left < _ADDRESSES_TO_SAVE[used]
        if is_tight and left < _MAX_RESERVE_RATIO[used] * (_bytes_mapped() + more):
            raise _allocation_error(more)
    try:
        pages = make()
    except (OSError, OverflowError) as error:
        raise _allocation_error(more) from error
    if limits:
        if len(_mapped) % 1024 == 0:
            _bytes_mapped()  # Drops dead references.
        _mapped.append(weakref.ref(pages))
    return pages


def _bytes_mapped() -> int:
    alive = {pages for reference in _mapped if (pages := reference()) is not None}
    _mapped[:] = map(weakref.ref, alive)
    return sum(map(len, alive))


def _allocation_error(size: int) -> NotEnoughMemory:
    return NotEnoughMemory(
        f"the buffer cannot take {_size_text(size)} more of this process's memory. "
        f"{_STILL_USABLE}; {FIXES}"
    )


def _size_text(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{math.ceil(size / 1e6)} MB"


def _proc_sizes(file: str) -> dict[str, int]:
    """The sizes that a file in /proc lists, in bytes."""
    sizes = re.findall(r"^(\w+):\s+(\d+) kB$", _text(Path(file)), re.MULTILINE)
    return {name: 1024 * int(size) for name, size in sizes}


def _cgroup_limits() -> list[int]:
    """Containers and Slurm limit memory through this process's control group, or one above it."""
    files = []
    for line in _text(Path("/proc/self/cgroup")).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers in ("", "memory"):
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            folders = (Path(group.lstrip(os.sep)), *Path(group.lstrip(os.sep)).parents)
            files += [Path("/sys/fs/cgroup", controllers, folder, name) for folder in folders]
    return [int(text) for text in map(_text, files) if text.strip().isdigit()]


def _text(file: Path) -> str:
    with contextlib.suppress(OSError, ValueError):
        return file.read_text()
    return ""
