"""Retrying file operations that Windows refuses while another process has the file open."""

import contextlib
import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_PAUSES = (0.002, 0.01, 0.04, 0.15, 0.3, 0.5)  # seconds


def retried(
    operation: Callable[_Arguments, _Result], *args: _Arguments.args, **kwargs: _Arguments.kwargs
) -> _Result:
    """Call `operation`, and retry for about a second if it raises `PermissionError`.

    This applies on every OS, since a Windows share behaves the same wherever it is mounted.
    """
    for pause in _PAUSES:
        with contextlib.suppress(PermissionError):
            return operation(*args, **kwargs)
        time.sleep(pause)
    return operation(*args, **kwargs)
