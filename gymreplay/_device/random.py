"""Random numbers whose state is a tensor, so that they compile and replay in a CUDA graph."""

import torch
from torch import Tensor

# SplitMix64's constants, as signed integers. torch's int64 products wrap around.
_GOLDEN, _FIRST, _SECOND = (
    number - 2**64 for number in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)
_POSITIVE = 2**63 - 1


class DeviceRandom:
    def __init__(self, seed: int, device: torch.device) -> None:
        self._counter = torch.full((), seed >> 1, dtype=torch.int64, device=device)

    def words(self, count: int) -> Tensor:
        """`count` uniform integers from 0 to 2^63 - 1."""
        words = (torch.arange(count, device=self._counter.device) + self._counter) * _GOLDEN
        self._counter += count
        words = (words ^ _shifted(words, 30)) * _FIRST
        words = (words ^ _shifted(words, 27)) * _SECOND
        return (words ^ _shifted(words, 31)) & _POSITIVE

    def below(self, bound: Tensor | int, count: int) -> Tensor:
        """Uniform in [0, bound). The bias is below bound / 2^63."""
        return self.words(count) % bound

    def fractions(self, count: int, dtype: torch.dtype) -> Tensor:
        """Uniform in [0, 1), with every bit of the dtype's mantissa."""
        bits = 53 if dtype == torch.float64 else 24
        return (self.words(count) >> (63 - bits)).to(dtype) * 2.0**-bits


def _shifted(words: Tensor, bits: int) -> Tensor:
    """A logical shift. torch's own copies the sign bit."""
    return (words >> bits) & ((1 << (64 - bits)) - 1)
