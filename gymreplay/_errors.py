"""The public exceptions. Each message names the cause and the fix."""


class GymReplayError(Exception):
    """The base class of every error that gymreplay raises on purpose."""


class InvalidInput(GymReplayError, ValueError):
    """An argument or a recorded value was refused. The buffer is as it was before the call."""


class NotEnoughData(GymReplayError, ValueError):
    """The view has too few items to draw from so far."""


class NotEnoughMemory(GymReplayError, MemoryError):
    """The buffer has outgrown the memory that this process may use."""


class MissingExtra(GymReplayError, ImportError):
    """An optional package is not installed."""


class DatasetError(GymReplayError, ValueError):
    """A dataset cannot be read or written."""


class ConfigError(GymReplayError, ValueError):
    """A run's configuration was refused."""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def one_line(value: object) -> str:
    return " ".join(repr(value).split())
