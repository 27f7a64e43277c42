"""Where each setting was written, so that an error can point at it."""

import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path

from gymnasium.error import Error as GymnasiumError

from gymreplay._errors import ConfigError, GymReplayError

KeyPath = tuple[str | int, ...]

# What constructors raise for bad arguments.
_ARGUMENT_ERRORS = (GymReplayError, GymnasiumError, TypeError, ValueError, AssertionError)


@dataclass(frozen=True)
class Place:
    """`origin` is "pong.yaml:4" or "override"; `text` is a scalar as it was typed."""

    origin: str
    text: str | None = None


@dataclass(frozen=True)
class Places:
    """Where each key of one config was written. `folder` holds its file, if it has one."""

    name: str
    folder: Path | None = None
    by_path: dict[KeyPath, Place] = field(default_factory=dict)

    def origin(self, path: KeyPath) -> str:
        """The place of this key, or else of the nearest section around it."""
        for end in range(len(path), 0, -1):
            if path[:end] in self.by_path:
                return self.by_path[path[:end]].origin
        return self.name

    def error(self, path: KeyPath, problem: str) -> ConfigError:
        """`problem` completes a sentence that starts with the key: "is missing"."""
        return ConfigError(f"{self.origin(path)}: {dotted(path) or 'the config'} {problem}")

    @contextmanager
    def blame(self, *path: str | int) -> Iterator[None]:
        """Turn a constructor's error into a ConfigError that points at this key."""
        try:
            yield
        except ConfigError:
            raise
        except _ARGUMENT_ERRORS as error:
            reason = " ".join(str(error).split()) or _where_raised(error)
            # A reason that starts with an argument's name gets that argument's line.
            origin = self.origin((*path, reason.split()[0].rstrip(":")))
            raise ConfigError(f"{origin}: {dotted(path)}: {reason}") from error


def _where_raised(error: BaseException) -> str:
    """For an error without a message, such as a bare assert's."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} at {frame.filename}:{frame.lineno}, `{frame.line}`"


def dotted(path: KeyPath) -> str:
    return ".".join(str(key) for key in path)


def suggest(word: object, known: Iterable[str]) -> str:
    """A hint for an unknown name: the closest match, or else all known names."""
    names = list(known)
    nearest = get_close_matches(str(word).lower(), names, n=1, cutoff=0.7)
    if nearest:
        return f"did you mean {nearest[0]}?"
    return f"choose from {', '.join(names)}" if names else "there are none to set here"
