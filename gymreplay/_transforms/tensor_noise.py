"""The noise of `Dequantize` in torch: bit for bit that of the kernel in `bit_depth.py`.

It is a hash of the seed and a pixel's position, so it needs no generator, and compiles. torch has
no arithmetic on unsigned words, but its signed products wrap around to the same bits.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch
    from torch import Tensor

_GOLDEN = 0x9E3779B97F4A7C15


def pixel_noise(seed: int | Tensor, count: int, run: int, device: torch.device) -> Tensor:
    """`count` int32 values of 16 random bits. Each `run` of pixels shares a pair of hash keys."""
    import torch

    if isinstance(seed, int):
        seed = torch.full((), seed, dtype=torch.int64, device=device)
    runs = torch.arange(-(-count // run), device=device)[:, None]
    keys = _scrambled(_scrambled(seed) + runs * _signed(run * _GOLDEN, 64))
    pairs = torch.arange(run // 2, dtype=torch.int32, device=device)
    words = _folded(pairs * _signed(0x9E3779B9, 32) + keys.int(), 16)
    words = _folded(words * 0x7FEB352D + (keys >> 32).int(), 15)
    words = _folded(words * _signed(0x846CA68B, 32), 16)
    return torch.stack((words, words >> 16), -1).flatten()[:count] & 0xFFFF


def _scrambled(words: Tensor) -> Tensor:
    """SplitMix64's finaliser."""
    words = _folded(words, 30) * _signed(0xBF58476D1CE4E5B9, 64)
    words = _folded(words, 27) * _signed(0x94D049BB133111EB, 64)
    return _folded(words, 31)


def _folded(words: Tensor, shift: int) -> Tensor:
    """`words ^ words >> shift`, with zeros shifted in instead of the sign."""
    return words ^ (words >> shift) & ((1 << (8 * words.element_size() - shift)) - 1)


def _signed(number: int, bits: int) -> int:
    half = 1 << (bits - 1)
    return (number + half) % (2 * half) - half
