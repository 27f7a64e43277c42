"""Reward clipping, done when sampling so that true scores stay stored."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from gymreplay._checks import check_float, set_fields
from gymreplay._legacy import PublicClass


@dataclass(frozen=True)
class ClipReward(PublicClass):
    """Clips each step's reward to [low, high], before any n-step sum."""

    low: float = -1.0
    high: float = 1.0

    def __post_init__(self) -> None:
        low = check_float("ClipReward's low", self.low)
        set_fields(self, low=low, high=check_float("ClipReward's high", self.high, least=low))


def reward_bounds(transforms: Iterable[object]) -> tuple[float, float]:
    """The bounds of one clip that equals all these `ClipReward`s applied in order."""
    bounds = -math.inf, math.inf
    for clip in transforms:
        if isinstance(clip, ClipReward):
            low, high = (min(max(bound, clip.low), clip.high) for bound in bounds)
            bounds = low, high
    return bounds
