"""The limit on samples per insert."""

from dataclasses import dataclass


@dataclass
class RateLimit:
    """Recorders may get `slack` steps ahead of the ratio, and learners as far.

    Each side is judged before its block or batch is counted. So one of them may always go on,
    however large those are.
    """

    samples_per_insert: float | None
    min_steps: int
    slack: int
    inserted: int = 0
    sampled: int = 0

    def may_insert(self) -> bool:
        return self._lead() <= self.slack

    def may_sample(self) -> bool:
        return self.inserted >= self.min_steps and self._lead() >= -self.slack

    def _lead(self) -> float:
        """By how many steps the recorders are ahead."""
        if self.samples_per_insert is None:
            return 0.0
        return self.inserted - self.min_steps - self.sampled / self.samples_per_insert
