"""Values and their components, as people read them."""

import itertools
from typing import Any
from urllib.parse import unquote

import numpy as np

from gymreplay._store.rows import Array

_MOST_NUMBERS = 128
_MOST_CHARACTERS = 4000


def title(column: str) -> str:
    """A column's name with its keys as the env spelled them."""
    return column if column.startswith(("extras/", "obs_extras/")) else unquote(column)


def components(column: str, values: Array, most: int) -> list[tuple[str, Array]]:
    """A name and a line of numbers for each of the first elements of a batch of arrays."""
    places = itertools.islice(np.ndindex(values.shape[1:]), most)
    return [
        (title(column) + (str(list(place)) if place else ""), values[(slice(None), *place)])
        for place in places
    ]


def spelled(value: Any) -> str:
    """With every digit that it takes to tell the value from its neighbours."""
    if isinstance(value, np.ndarray) and value.ndim > 0:
        return np.array2string(
            value,
            max_line_width=10**6,
            separator=", ",
            threshold=_MOST_NUMBERS,
            formatter={"all": str},
        )
    text = str(value)
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}…"


def plottable(values: Array) -> list[float | None]:
    """For JSON, which has no NaN or infinity. A plot leaves a hole at None."""
    numbers = values.astype(np.float64)
    listed: list[float | None] = np.where(np.isfinite(numbers), numbers, None).tolist()  # type: ignore[call-overload]
    return listed
