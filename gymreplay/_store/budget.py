"""Stops a store that outgrows the memory with an error, before the system ends the process."""

import contextlib
import math
import os
import re
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

from gymreplay._errors import NotEnoughMemory

_SHARE = 0.9  # The rest is for batches, and for whatever else the program does.
NEVER_FILLS = "the buffer can never fill"
FIXES = "give a lower capacity, or use storage='disk'"


class Budget:
    """`least` and `most` are a row's bytes if it compresses as well as it can, and not at all."""

    def __init__(self, least: int, most: int) -> None:
        self.nbytes = _SHARE * memory_left()
        self._least, self._most = least, most
        self._rows_allowed = 0.0

    def shortfall(self, steps: int | None) -> str | None:
        """If so many steps cannot fit, however well they compress: that, in words."""
        if steps is None or steps * self._least <= self.nbytes:
            return None
        return (
            f"{steps:,} steps need at least {steps * self._least / 1e9:,.1f} GB, and this process "
            f"has room for {self.nbytes / 1e9:,.1f} GB"
        )

    def warn_of(self, capacity: int | None) -> None:
        """Only a warning: memory is taken as it fills, and the capacity may never be reached."""
        if shortfall := self.shortfall(capacity):
            warnings.warn(f"{NEVER_FILLS}: {shortfall}; {FIXES}", stacklevel=1)

    def check(self, rows: int, measure: Callable[[], int]) -> None:
        """Measuring takes long, so it waits until new rows could have used half of the room."""
        if rows <= self._rows_allowed:
            return
        held = measure()
        self._rows_allowed = rows + max(self.nbytes - held, 0) / 2 / self._most
        if held > self.nbytes:
            raise NotEnoughMemory(
                f"the buffer has grown to {held / 1e9:,.1f} GB, nearly all that this process may "
                f"use. It still holds its steps, and can be sampled and saved; {FIXES}"
            )


def memory_left() -> float:
    """The most bytes that this process could still take, were it alone. Infinite if unknown."""
    if sys.platform != "linux":  # macOS and Windows swap for as long as there is disk.
        return math.inf
    import resource

    own, machine = _kilobytes("/proc/self/status"), _kilobytes("/proc/meminfo")
    limits = [machine.get("MemTotal", math.inf), *_group_limits()]
    rooms = [min(limits) + machine.get("SwapTotal", 0) - own.get("RssAnon", 0)]
    for limit, used in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        if (cap := resource.getrlimit(limit)[0]) != resource.RLIM_INFINITY:
            rooms.append(cap - own.get(used, 0))
    return max(min(rooms), 0)


def _kilobytes(file: str) -> dict[str, int]:
    """In bytes."""
    sizes = re.findall(r"^(\w+):\s+(\d+) kB$", _text(Path(file)), re.MULTILINE)
    return {name: 1024 * int(size) for name, size in sizes}


def _group_limits() -> list[int]:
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
