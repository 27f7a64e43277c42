"""Retrying file operations that Windows refuses while another process has the file open."""

import contextlib
import time
from collections.abc import Callable
from typing import Any, TypeVar

_Result = TypeVar("_Result")

_PAUSES = (0.002, 0.01, 0.04, 0.15, 0.3, 0.5)  # seconds


def retried(operation: Callable[..., _Result], *arguments: Any, **keywords: Any) -> _Result:
    """Calls `operation`, and again for about a second if it raises `PermissionError`.

    This holds on every system, since a Windows share behaves alike wherever it is mounted.
    """
    for pause in _PAUSES:
        with contextlib.suppress(PermissionError):
            return operation(*arguments, **keywords)
        time.sleep(pause)
    return operation(*arguments, **keywords)
