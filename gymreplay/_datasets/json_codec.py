"""Plain Python and NumPy data as strict JSON, exactly and without pickle.

Whatever JSON lacks is an object with one key that starts with `$`, such as `{"$tuple": [1, 2]}`.
"""

from __future__ import annotations

import base64
import math
import re
from typing import Any

import numpy as np

from gymreplay._datasets.limits import DEPTH, PastLimit
from gymreplay._store.values import NUMERIC_KINDS

_TOO_DEEP = f"values that nest more than {DEPTH} deep"
_DTYPE_NAME = re.compile(r"[<>|=]?[a-z]+[0-9]*")


def encode(value: Any, depth: int = 0) -> Any:
    """The JSON-able form of `value`. Raises TypeError for what is not plain data."""
    if depth > DEPTH:
        raise PastLimit(_TOO_DEEP)
    if isinstance(value, str):
        return _encode_text(str(value))
    # NumPy comes before float, of which np.float64 is a subclass.
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in NUMERIC_KINDS:
        array = np.asarray(value)
        tag = "$array" if isinstance(value, np.ndarray) else "$scalar"
        return {tag: [array.dtype.str, list(array.shape), _base64(array.tobytes())]}
    if value is None or isinstance(value, bool | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else {"$float": repr(value)}
    if isinstance(value, bytes):
        return {"$bytes": _base64(value)}
    if isinstance(value, list):
        return [encode(item, depth + 1) for item in value]
    if isinstance(value, tuple):
        return {"$tuple": [encode(item, depth + 1) for item in value]}
    if isinstance(value, dict):
        if all(is_utf8(key) and not key.startswith("$") for key in value):
            return {key: encode(item, depth + 1) for key, item in value.items()}
        return {
            "$dict": [
                [encode(key, depth + 1), encode(item, depth + 1)] for key, item in value.items()
            ]
        }
    raise TypeError(f"a {type(value).__name__} is not plain data")


def decode(data: Any, depth: int = 0) -> Any:
    """The inverse of `encode`."""
    if depth > DEPTH:
        raise PastLimit(_TOO_DEEP)
    if isinstance(data, list):
        return [decode(item, depth + 1) for item in data]
    if not isinstance(data, dict):
        return data
    if not any(key.startswith("$") for key in data):
        return {key: decode(item, depth + 1) for key, item in data.items()}
    [(tag, body)] = data.items()
    match tag:
        case "$array":
            return _decode_array(*body)
        case "$scalar":
            return _decode_array(*body).reshape(())[()]
        case "$float":
            return float(body)
        case "$bytes":
            return base64.b64decode(body, validate=True)
        case "$text":
            return base64.b64decode(body, validate=True).decode("utf-8", "surrogatepass")
        case "$tuple":
            return tuple(decode(item, depth + 1) for item in body)
        case "$dict":
            return {decode(key, depth + 1): decode(item, depth + 1) for key, item in body}
    raise ValueError(f"{tag!r} is not a kind of value")


def is_utf8(value: Any) -> bool:
    """Whether `value` is a string that UTF-8 can hold: Python's may have lone surrogates."""
    if not isinstance(value, str):
        return False
    try:
        value.encode()
    except UnicodeEncodeError:
        return False
    return True


def numeric_dtype(name: Any) -> np.dtype[Any]:
    """The dtype that a file names. Only numbers: an object dtype would make pointers of bytes."""
    dtype = np.dtype(name if isinstance(name, str) and _DTYPE_NAME.fullmatch(name) else object)
    if dtype.kind not in NUMERIC_KINDS or dtype.itemsize > 8:
        raise ValueError(f"{name!r} is not a numeric dtype")
    return dtype


def counted(value: Any) -> int:
    """A count that a file gives."""
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError(f"{value!r} is not a count")
    return value


def _encode_text(text: str) -> Any:
    if is_utf8(text):
        return text
    return {"$text": _base64(text.encode("utf-8", "surrogatepass"))}


def _decode_array(dtype: Any, shape: Any, data: Any) -> np.ndarray[Any, Any]:
    flat = np.frombuffer(base64.b64decode(data, validate=True), numeric_dtype(dtype))
    return flat.reshape([counted(length) for length in shape]).copy()


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode("ascii")
