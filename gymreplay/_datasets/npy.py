"""The header of an npy file, which says how large its array is."""

import io
import tokenize
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from gymreplay._limits import AXES, at_most

_LONGEST_HEADER = 10_000  # NumPy's own limit, which it applies only after reading the header.


def read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """The shape, whether the order is Fortran's, and the dtype. Leaves `file` at the data."""
    is_first_version = npy.read_magic(file) == (1, 0)
    prefix = file.read(2 if is_first_version else 4)
    length = int.from_bytes(prefix, "little")
    at_most(length, _LONGEST_HEADER, "bytes in an array's header")
    parse = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    try:
        shape, is_fortran, dtype = parse(io.BytesIO(prefix + file.read(length)))
    except (MemoryError, SyntaxError, tokenize.TokenError):  # Python's parser raises all three.
        raise ValueError("an array's header cannot be parsed") from None
    at_most(len(shape), AXES, "axes in an array")
    return shape, is_fortran, dtype
