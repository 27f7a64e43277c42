"""Random numbers from a counter, so that kernels share no state and a save holds two integers."""

import secrets
from typing import Any

import numpy as np

from gymreplay._kernels.compiling import inlined

_GOLDEN = 0x9E3779B97F4A7C15
_SEED_MASK = 2**63 - 1


class Seeds:
    """An endless series of seeds, one for each kernel call that needs chance."""

    def __init__(self, seed: int | None) -> None:
        words = np.random.SeedSequence(secrets.randbits(128) if seed is None else seed)
        self.state = int(words.generate_state(1, np.uint64)[0]) & _SEED_MASK
        self._generator = np.random.Generator(np.random.Philox(0))
        self._start: Any = self._generator.bit_generator.state

    def next(self) -> int:
        self.state = (self.state + _GOLDEN) & _SEED_MASK
        return self.state

    def generator(self) -> np.random.Generator:
        """A NumPy generator, for the draws that are not worth a kernel. Good until the next call.

        Giving one generator a new key is ten times quicker than making another.
        """
        self._start["state"]["key"][0] = self.next()
        self._generator.bit_generator.state = self._start
        return self._generator


@inlined
def scramble(value: Any) -> Any:
    """SplitMix64's finaliser: a one-to-one map of uint64 whose outputs look independent."""
    word = np.uint64(value)
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> np.uint64(31))


@inlined
def random_word(seed: int, counter: int) -> Any:
    """The `counter`-th uint64 of the stream that `seed` names."""
    return scramble(scramble(seed) + np.uint64(counter) * np.uint64(_GOLDEN))


@inlined
def random_fraction(seed: int, counter: int) -> Any:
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
