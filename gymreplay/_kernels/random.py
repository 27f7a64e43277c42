"""Random numbers from a counter, so that kernels share no state and a save holds two integers."""

import multiprocessing
import os
import secrets
import sys
import weakref
from typing import Any

import numpy as np

from gymreplay._kernels.jit import inlined

_GOLDEN = 0x9E3779B97F4A7C15
_SEED_MASK = 2**63 - 1


class Seeds:
    """An endless series of seeds, one for each kernel call that draws random numbers.

    A child process starts with a copy, and would repeat the draws of its parent and its siblings.
    So before its first draw, a copy mixes in its DataLoader worker's seed, or else its own number.
    """

    def __init__(self, seed: int | None) -> None:
        self.state = _hashed(secrets.randbits(128) if seed is None else seed)
        self._generator = np.random.Generator(np.random.Philox(0))
        self._start: Any = self._generator.bit_generator.state
        self._copies = 0
        self._lineage: tuple[int, ...] | None = ()  # The copies' numbers. None once mixed in.
        _all_seeds.add(self)

    def next(self) -> int:
        if self._lineage is not None:
            self._diverge(self._lineage)
        self.state = (self.state + _GOLDEN) & _SEED_MASK
        return self.state

    def _diverge(self, lineage: tuple[int, ...]) -> None:
        torch_data = sys.modules.get("torch.utils.data")
        worker = torch_data.get_worker_info() if hasattr(torch_data, "get_worker_info") else None  # type: ignore[union-attr]
        if salt := lineage if worker is None else (worker.seed,):
            self.state = _hashed((self.state, *salt))
        self._lineage = None

    def copy_number(self) -> tuple[int, int]:
        """For a pickle: this process, and a number that no other copy has."""
        self._copies += 1
        return os.getpid(), self._copies

    def take_copy_number(self, process: int, number: int) -> bool:
        """After unpickling. Returns whether the copy came from this process's parent."""
        parent = multiprocessing.parent_process()
        # A spawned child unpickles its arguments before it knows its parent.
        is_starting = getattr(multiprocessing.current_process(), "_inheriting", False)
        is_inherited = is_starting or (parent is not None and parent.pid == process)
        self._lineage = (number,) if is_inherited else ()
        return is_inherited

    def __getstate__(self) -> tuple[int, tuple[int, int]]:
        return self.state, self.copy_number()

    def __setstate__(self, pickled: tuple[int, tuple[int, int]]) -> None:
        Seeds.__init__(self, 0)
        self.state = pickled[0]
        self.take_copy_number(*pickled[1])

    def generator(self) -> np.random.Generator:
        """A NumPy generator, for draws that are not worth a kernel. Valid until the next call.

        Giving one generator a new key is ten times quicker than making another.
        """
        self._start["state"]["key"][0] = self.next()
        self._generator.bit_generator.state = self._start
        return self._generator


def _hashed(entropy: int | tuple[int, ...]) -> int:
    return int(np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0]) & _SEED_MASK


def _before_fork() -> None:
    for seeds in list(_all_seeds):
        seeds._copies += 1


def _after_fork_in_child() -> None:
    for seeds in _all_seeds:
        seeds._lineage, seeds._copies = (*(seeds._lineage or ()), seeds._copies), 0


_all_seeds: weakref.WeakSet[Seeds] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)


@inlined
def scramble(value: int | np.uint64) -> np.uint64:
    """SplitMix64's finaliser: a one-to-one map of uint64 whose outputs look independent."""
    word = np.uint64(value)
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> np.uint64(31))


@inlined
def random_word(seed: int, counter: int) -> np.uint64:
    """The `counter`-th uint64 of the stream that `seed` names."""
    return scramble(scramble(seed) + np.uint64(counter) * np.uint64(_GOLDEN))


@inlined
def random_fraction(seed: int, counter: int) -> float:
    """Uniform in [0, 1), with 53 bits."""
    return np.int64(random_word(seed, counter) >> np.uint64(11)) * 2.0**-53


@inlined
def random_below(seed: int, counter: int, bound: int) -> Any:
    """Exactly uniform in [0, bound), by Lemire's multiplication where the bound allows it."""
    word, limit = random_word(seed, counter), np.uint64(bound)
    half, low_half = np.uint64(32), np.uint64(0xFFFFFFFF)
    if limit > low_half:
        while word < (np.uint64(0) - limit) % limit:
            word = scramble(word + np.uint64(_GOLDEN))
        return np.int64(word % limit)
    product = (word >> half) * limit
    if product & low_half < limit:
        while product & low_half < (low_half + np.uint64(1)) % limit:
            word = scramble(word + np.uint64(_GOLDEN))
            product = (word >> half) * limit
    return np.int64(product >> half)
