"""Plain-text output. Names from configs and datasets are never read as markup or escape codes."""

import sys
from collections.abc import Sequence
from typing import TextIO


def say(line: str = "") -> None:
    _write(line, sys.stdout)


def complain(message: str) -> None:
    """One line on standard error."""
    _write(" ".join(message.splitlines()), sys.stderr)


def table(rows: Sequence[Sequence[str]], indent: str = "") -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        say(indent + "  ".join(cells).rstrip())


def _write(line: str, stream: TextIO) -> None:
    visible = "".join(char if char.isprintable() else repr(char)[1:-1] for char in line)
    encoding = stream.encoding or "utf-8"
    print(visible.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
