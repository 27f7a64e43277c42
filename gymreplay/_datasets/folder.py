"""A dataset's files. The format needs only what an object store has too: put a whole file, get
it, list and delete."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gymreplay._errors import DatasetError, InvalidInput

UNFINISHED = ".unfinished"

_SEAL = re.compile(rb'(.*\n) "sha256": "([0-9a-f]{64})"\n}\n', re.DOTALL)

# What parsing raises when a file holds something other than the format says.
_MALFORMED = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    EOFError,
    LookupError,
    NotImplementedError,
    OSError,
    RecursionError,
    TypeError,
    ValueError,
    zipfile.BadZipFile,
)


class Damaged(DatasetError):
    """A file of a dataset is not as it was written."""


class Missing(Damaged):
    """A file that the dataset lists is not there."""


class WriteFailed(DatasetError, OSError):
    """A dataset could not be written."""


def as_folder(path: Any) -> Path:
    """The absolute path, so that a later change of directory does not move the dataset."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise InvalidInput(f"a dataset's path must name a folder, not {path!r}")
    if re.match(r"\w\w+://", os.fspath(path)):
        raise InvalidInput(f"{path} is a URI; give the path of a local folder")
    return Path(path).expanduser().resolve()


def put(file: Path, data: bytes | memoryview) -> None:
    """Writes `file` whole or not at all, and durably, before it returns."""
    draft = file.with_name(f".{file.name}{UNFINISHED}")
    try:
        # Exclusive creation never writes through a link that a foreign dataset left here.
        draft.unlink(missing_ok=True)
        with draft.open("xb") as opened:
            opened.write(data)
            opened.flush()
            os.fsync(opened.fileno())
        os.replace(draft, file)
    except BaseException:
        remove(draft)
        raise
    _sync_names(file.parent)


def remove(file: Path) -> None:
    """Deletes what nothing lists any more. What stays behind is harmless, and is retried later."""
    with contextlib.suppress(OSError):
        file.unlink()


def put_document(file: Path, document: dict[str, Any], *, indent: int | None = None) -> None:
    """Writes a JSON object whose last member is the checksum of the lines above it."""
    text = json.dumps(document, indent=indent, allow_nan=False)
    body = (text.removesuffix("}").rstrip() + ",\n").encode("ascii")
    put(file, body + f' "sha256": "{checksum(body)}"\n}}\n'.encode("ascii"))


def check_document(data: bytes) -> None:
    """Raises ValueError unless `data` is what `put_document` wrote."""
    sealed = _SEAL.fullmatch(data)
    if sealed is None or checksum(sealed[1]) != sealed[2].decode():
        raise ValueError("its checksum does not match")


def checksum(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()


@contextlib.contextmanager
def reading(file: Path) -> Iterator[None]:
    """Turns whatever goes wrong while `file` is read and parsed into an error that names it."""
    try:
        if file.exists() and not file.is_file():
            raise ValueError("it is not a regular file")
        yield
    except DatasetError:
        raise
    except (FileNotFoundError, NotADirectoryError) as error:
        raise Missing(f"{file} is missing; restore it from a copy of the dataset") from error
    except PermissionError as error:
        raise DatasetError(f"{file} cannot be read: permission denied") from error
    except _MALFORMED as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        cause = " ".join(cause.split())
        raise Damaged(
            f"{file} is damaged ({cause}); restore it from a copy of the dataset"
        ) from error


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Turns the system's refusal to write into an error that names the dataset."""
    try:
        yield
    except WriteFailed:
        raise
    except OSError as error:
        raise WriteFailed(
            f"could not write the dataset {folder} ({error}); free some space or give another path"
        ) from error


def _sync_names(folder: Path) -> None:
    # Windows and some network file systems cannot sync a folder.
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
