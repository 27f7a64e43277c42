"""Plain Python and NumPy data as strict JSON, exactly and without pickle.

A value that JSON lacks becomes an object with one key that starts with `$`, such as
`{"$tuple": [1, 2]}`. Recorders use this module, so it must not import pyarrow.
"""

import base64
import math
import re
from collections.abc import Mapping, Sequence
from types import NoneType
from typing import Any, TypeAlias

import numpy as np

from gymreplay._datasets.limits import DEPTH, PastLimit
from gymreplay._store.values import NUMERIC_KINDS

JSON: TypeAlias = "bool | int | float | str | Sequence[JSON] | Mapping[str, JSON] | None"
# An object from a file. Its values are unchecked: `reading` reports a wrong type as damage.
JSONObject: TypeAlias = dict[str, Any]

_TOO_DEEP = f"values that nest more than {DEPTH} deep"
_DTYPE_NAME = re.compile(r"[<>|=]?[a-z]+[0-9]*")


def encode(value: object, depth: int = 0, is_argument: bool = False) -> JSON:
    """The JSON form of `value`. Raises TypeError if it is not plain data."""
    if depth > DEPTH:
        raise PastLimit(_TOO_DEEP)
    if is_argument and (tagged := _tag_argument(value)):
        return tagged
    if isinstance(value, str):
        if is_argument or is_utf8(value):
            return str(value)
        return {"$text": _base64(value.encode("utf-8", "surrogatepass"))}
    # NumPy comes before float, of which np.float64 is a subclass.
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in NUMERIC_KINDS:
        array, tag = np.asarray(value), "$array" if isinstance(value, np.ndarray) else "$scalar"
        if is_argument:
            return {tag: [array.dtype.name, list(array.shape), encode(value.ravel().tolist())]}
        return {tag: [array.dtype.str, list(array.shape), _base64(array.tobytes())]}
    if value is None or isinstance(value, bool | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else {"$float": repr(value)}
    if isinstance(value, bytes):
        return {"$bytes": _base64(value)}
    if isinstance(value, list | tuple):
        items = [encode(item, depth + 1, is_argument) for item in value]
        return items if isinstance(value, list) else {"$tuple": items}
    if isinstance(value, dict):
        are_text = (type(key) is str for key in value) if is_argument else map(is_utf8, value)
        if all(are_text) and not any(key.startswith("$") for key in value):
            return {key: encode(item, depth + 1, is_argument) for key, item in value.items()}
        return {"$dict": [encode(list(pair), depth, is_argument) for pair in value.items()]}
    raise TypeError(f"a {type(value).__name__} is not plain data")


def decode(data: JSON, depth: int = 0, is_argument: bool = False) -> Any:
    """The inverse of `encode`."""
    if depth > DEPTH:
        raise PastLimit(_TOO_DEEP)
    if isinstance(data, list):
        return [decode(item, depth + 1, is_argument) for item in data]
    if not isinstance(data, dict):
        return data
    if not any(key.startswith("$") for key in data):
        return {key: decode(item, depth + 1, is_argument) for key, item in data.items()}
    [(tag, body)] = data.items()
    match tag:
        case "$array" | "$scalar":
            name, shape, values = body
            if isinstance(values, list):
                flat = np.array(decode(values, depth + 1), numeric_dtype(name))
            else:
                flat = np.frombuffer(base64.b64decode(values, validate=True), numeric_dtype(name))
            array = flat.reshape([counted(length) for length in shape]).copy()
            return array if tag == "$array" else array.reshape(())[()]
        case "$float":
            return float(body)
        case "$bytes":
            return base64.b64decode(body, validate=True)
        case "$text":
            return base64.b64decode(body, validate=True).decode("utf-8", "surrogatepass")
        case "$tuple":
            return tuple(decode(item, depth + 1, is_argument) for item in body)
        case "$dict":
            return dict(decode([key, item], depth, is_argument) for key, item in body)
        case "$dtype" if is_argument:
            return np.dtype(body)
        case "$type" if is_argument:
            return np.dtype(body).type
        case _ if is_argument:
            raise ValueError(f"an argument is a {body}, which a dataset cannot hold")
    raise ValueError(f"{tag!r} is not a kind of value")


def encode_argument(value: object) -> JSON:
    """Encode an env's or wrapper's constructor argument. Arrays are written as lists of numbers.

    A value that cannot be rebuilt with its exact type, such as a function, becomes
    `{"$lost": its type}`. The output must never change: a source's id is a hash of it, and the
    seeded resets in existing datasets refer to those ids.
    """
    return encode(value, is_argument=True)


def decode_argument(data: JSON) -> Any:
    """The inverse of `encode_argument`. Raises ValueError for a value that was lost."""
    return decode(data, is_argument=True)


def _tag_argument(value: object) -> JSON:
    """The tags that only arguments have, or None if `value` is plain data."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in NUMERIC_KINDS:
        return {"$lost": value.dtype.name} if value.dtype.itemsize > 8 else None
    if isinstance(value, np.dtype) and value.kind in NUMERIC_KINDS:
        return {"$dtype": value.name}
    if isinstance(value, type) and value in np.sctypeDict.values():
        return {"$type": np.dtype(value).name}
    if isinstance(value, dict) or type(value) in (NoneType, bool, int, float, str, list, tuple):
        return None
    return {"$lost": type(value).__name__}


def is_utf8(value: object) -> bool:
    """Whether `value` is a string that UTF-8 can hold: Python's may have lone surrogates."""
    if not isinstance(value, str):
        return False
    try:
        value.encode()
    except UnicodeEncodeError:
        return False
    return True


def numeric_dtype(name: object) -> np.dtype[Any]:
    """Parse a dtype from a file. An object dtype is refused: it would read bytes as pointers."""
    dtype = np.dtype(name if isinstance(name, str) and _DTYPE_NAME.fullmatch(name) else object)
    if dtype.kind not in NUMERIC_KINDS or dtype.itemsize > 8:
        raise ValueError(f"{name!r} is not a numeric dtype")
    return dtype


def counted(value: object) -> int:
    """Validate a count that was read from a file."""
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError(f"{value!r} is not a count")
    return value


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode("ascii")
