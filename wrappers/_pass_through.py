"""Which wrappers are known to change no observation."""

from typing import Any

# Gymnasium's classes, single and vector, whose `step` and `reset` make one inner call each and
# hand its observation on. Autoreset is among them because Record knows when it resets.
_PASS_THROUGH = frozenset(
    {
        *("Wrapper", "ActionWrapper", "RewardWrapper"),
        *("VectorWrapper", "VectorActionWrapper", "VectorRewardWrapper"),
        *("Autoreset", "OrderEnforcing", "PassiveEnvChecker", "TimeLimit"),
        *("DictInfoToList", "NormalizeReward", "RecordEpisodeStatistics"),
        *("HumanRendering", "RecordVideo", "RenderCollection"),
        "StickyAction",
    }
)
_RECORDER_MODULES = ("gymreplay.wrappers._record", "gymreplay.wrappers._record_vector")


def passes_through(wrapper: Any) -> bool:
    """Whether a wrapper surely leaves observations, steps and resets as they are."""
    for method in ("step", "reset"):
        owner = next(kind for kind in type(wrapper).__mro__ if method in vars(kind))
        is_gymnasiums = owner.__module__.startswith("gymnasium.")
        known = is_gymnasiums and owner.__name__ in _PASS_THROUGH
        if not known and owner.__module__ not in _RECORDER_MODULES:
            return False
    return bool(wrapper.observation_space == wrapper.env.observation_space)
