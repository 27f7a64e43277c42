"""What datasets must have in common to become one that loads."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gymreplay._datasets.reader import Dataset
from gymreplay._errors import InvalidInput
from gymreplay._store.layout import Layout
from gymreplay._store.rows import EXTRAS, OBS_EXTRAS, Array, Rows

_FIX = "filter them into separate datasets"
_LARGEST_EXACT = 2**53  # Beyond this, float64 rounds integers.


def shared_layout(datasets: Sequence[Dataset]) -> Layout:
    """The spaces of all these datasets, which have rows. Declared ones win over guessed ones."""
    layouts = [(dataset, dataset.layout) for dataset in datasets if dataset.layout is not None]
    model, layout = max(layouts, key=lambda pair: pair[1].declared)
    for other, theirs in layouts:
        if layout.difference(theirs):
            raise InvalidInput(
                f"the spaces differ: {model.path} has {_spaces(layout)}, "
                f"but {other.path} has {_spaces(theirs)}; {_FIX}"
            )
        if other.found != model.found:
            raise InvalidInput(
                f"the wrappers differ: {model.path} replays {list(model.found) or 'none'}, "
                f"but {other.path} replays {list(other.found) or 'none'}; {_FIX}"
            )
    return layout


def _spaces(layout: Layout) -> str:
    return " ".join(f"observations {layout.obs.space} and actions {layout.action.space}".split())


class ExtrasCheck:
    """Sees rows go by, and refuses an extra whose values no one column could hold exactly."""

    def __init__(self) -> None:
        self._kinds: dict[str, tuple[str, Dataset]] = {}
        self._dtypes: dict[str, np.dtype[Any]] = {}
        self._huge: set[str] = set()

    def admit(self, rows: Rows, dataset: Dataset) -> None:
        for column, (_, values) in rows.sparse.items():
            if not column.startswith((EXTRAS, OBS_EXTRAS)):
                continue
            name = column.partition("/")[2]
            held = "objects" if values.dtype.hasobject else f"numbers of shape {values.shape[1:]}"
            kind = f"{held} for each {'step' if column.startswith(EXTRAS) else 'observation'}"
            known, origin = self._kinds.setdefault(name, (kind, dataset))
            if kind != known and origin is not dataset:
                raise InvalidInput(
                    f"the extra {name!r} has {known} in {origin.path}, "
                    f"but {kind} in {dataset.path}; {_FIX}"
                )
            dtype = np.promote_types(self._dtypes.get(name, values.dtype), values.dtype)
            self._dtypes[name] = dtype
            if _has_huge_integers(values):
                self._huge.add(name)
            if name in self._huge and dtype.kind in "fc" and origin is not dataset:
                raise InvalidInput(
                    f"no dtype holds the extra {name!r} of both {origin.path} and "
                    f"{dataset.path} exactly; {_FIX}"
                )


def _has_huge_integers(values: Array) -> bool:
    if values.dtype.kind not in "iu":
        return False
    return max(int(values.max(initial=0)), -int(values.min(initial=0))) > _LARGEST_EXACT
