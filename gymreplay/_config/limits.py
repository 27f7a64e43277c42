"""How large a config may be. Each limit is far above real use; docs/configuration.md has them."""

from collections.abc import Mapping

MAX_BYTES = 256 * 1024  # of a file, and of all overrides together
MAX_OVERRIDES = 1_000
MAX_DEPTH = 32
MAX_VALUES = 50_000  # this and the next are counted after aliases are expanded
MAX_CHARACTERS = 1_000_000
MAX_DIGITS = 64
MAX_CALLS = 100  # wrappers or transforms; each wrapper deepens Python's stack
MAX_ENVS = 65_536
MAX_WORKERS = 10_000
MAX_PROCESSES = 4_096  # on one machine

TOO_DEEP = f"the settings nest more than {MAX_DEPTH} deep, or an alias contains itself"
TOO_MANY = f"with aliases expanded there are over {MAX_VALUES:,} values"
TOO_LARGE = f"a number can have {MAX_DIGITS} digits and reach 1e308; if this is text, quote it"


class LimitPassed(Exception):
    """Whoever catches this knows where in the config it happened."""


class Allowance:
    """Counts the keys and values of one config, over its file or dict and its overrides."""

    def __init__(self) -> None:
        self._values = self._characters = 0

    def spend(self, value: object, depth: int) -> None:
        """Count one key or value, without what is in it."""
        self._values += 1
        self._characters += len(value) if isinstance(value, str | bytes) else 0
        if depth > MAX_DEPTH:
            raise LimitPassed(TOO_DEEP)
        if self._values > MAX_VALUES:
            raise LimitPassed(TOO_MANY)
        if self._characters > MAX_CHARACTERS:
            raise LimitPassed(f"with aliases expanded there are over {MAX_CHARACTERS:,} characters")
        if isinstance(value, int) and abs(value) >= 10**MAX_DIGITS:
            raise LimitPassed(TOO_LARGE)

    def spend_all(self, value: object, depth: int = 0) -> None:
        """Count Python data. A part that it holds twice counts twice, as an alias does."""
        self.spend(value, depth)
        if isinstance(value, Mapping):
            for key, inner in value.items():
                self.spend_all(key, depth + 1)
                self.spend_all(inner, depth + 1)
        elif isinstance(value, list | tuple):
            for inner in value:
                self.spend_all(inner, depth + 1)
