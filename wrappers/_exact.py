"""Constructor arguments as JSON from which the same values can be made again.

What JSON lacks is an object with one key that starts with `$`, such as `{"$tuple": [84, 84]}`.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

_NUMERIC = "biuf"


def to_exact(value: Any) -> Any:
    """A value that is not plain data, such as a function, becomes `{"$lost": its type}`."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in _NUMERIC:
        if value.dtype.itemsize > 8:
            return {"$lost": value.dtype.name}
        tag = "$array" if isinstance(value, np.ndarray) else "$scalar"
        return {tag: [value.dtype.name, list(value.shape), to_exact(value.ravel().tolist())]}
    if isinstance(value, np.dtype) and value.kind in _NUMERIC:
        return {"$dtype": value.name}
    if isinstance(value, type) and value in np.sctypeDict.values():
        return {"$type": np.dtype(value).name}
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) is float:
        return value if math.isfinite(value) else {"$float": repr(value)}
    if type(value) is list:
        return [to_exact(part) for part in value]
    if type(value) is tuple:
        return {"$tuple": [to_exact(part) for part in value]}
    if isinstance(value, dict):
        if all(type(key) is str and not key.startswith("$") for key in value):
            return {key: to_exact(part) for key, part in value.items()}
        return {"$dict": [[to_exact(key), to_exact(part)] for key, part in value.items()]}
    return {"$lost": type(value).__name__}


def from_exact(data: Any) -> Any:
    """The inverse of `to_exact`. Raises ValueError for a value that was lost."""
    if isinstance(data, list):
        return [from_exact(part) for part in data]
    if not isinstance(data, dict):
        return data
    if not any(key.startswith("$") for key in data):
        return {key: from_exact(part) for key, part in data.items()}
    [(tag, body)] = data.items()
    match tag:
        case "$array" | "$scalar":
            dtype, shape, values = body
            array = np.array(from_exact(values), dtype).reshape(shape)
            return array if tag == "$array" else array[()]
        case "$dtype":
            return np.dtype(body)
        case "$type":
            return np.dtype(body).type
        case "$float":
            return float(body)
        case "$tuple":
            return tuple(from_exact(body))
        case "$dict":
            return dict(from_exact(body))
    raise ValueError(f"an argument is a {body}, which a dataset cannot hold")
