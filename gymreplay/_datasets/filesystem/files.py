"""A dataset's files. The format needs only what an object store has too: put a whole file, get
it, list and delete."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import json
import os
import re
import textwrap
import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from gymreplay._datasets.filesystem.locations import Location
from gymreplay._datasets.filesystem.remote import RemotePath, Unreachable
from gymreplay._datasets.filesystem.retry import retried
from gymreplay._datasets.limits import DOCUMENT_BYTES, FILE_BYTES, PastLimit, at_most
from gymreplay._errors import DatasetError

UNFINISHED = ".unfinished"

_LONGEST_CAUSE = 400  # It may quote the file.
_SEAL = re.compile(rb'(.*\n) "sha256": "([0-9a-f]{64})"\n}\n', re.DOTALL)

# What parsing raises when a file holds something other than the format says.
_MALFORMED = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    EOFError,
    LookupError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
    pa.ArrowException,
    zipfile.BadZipFile,
)
# The system's errors that a bad file can cause. Any other is about the process or the machine.
_DAMAGE_ERRNOS = (None, errno.EINVAL, errno.EIO, errno.EISDIR, errno.ELOOP, errno.EOVERFLOW)
_FIXES: dict[int | None, str] = {
    errno.EMFILE: "close some files, or raise `ulimit -n`",
    errno.ENFILE: "close some files",
    errno.EACCES: "check its permissions, and that no other program has its files open",
    errno.ENOENT: "check that its folder has not been deleted",
}


class Damaged(DatasetError):
    """A file of a dataset is not as it was written."""


class Missing(Damaged):
    """A file that the dataset lists is not there."""


class WriteFailed(DatasetError, OSError):
    """A dataset could not be written."""


def put(file: Location, data: bytes | memoryview) -> None:
    """Writes `file` whole or not at all, and durably, before it returns."""
    at_most(len(data), FILE_BYTES, "bytes in a file")
    if isinstance(file, RemotePath) and file.is_in_object_store:
        file.upload(data)
        return
    draft = file.parent / f".{file.name}{UNFINISHED}"
    try:
        _write_draft(draft, data)
        _move(draft, file, data)
    except BaseException:
        remove(draft)
        raise
    if isinstance(file, Path):
        _sync_names(file.parent)


def _write_draft(draft: Location, data: bytes | memoryview) -> None:
    if isinstance(draft, RemotePath):
        draft.upload(data)
        return
    # Exclusive creation never writes through a link that a foreign dataset left here.
    retried(draft.unlink, missing_ok=True)
    with retried(lambda: draft.open("xb")) as opened:
        opened.write(data)
        opened.flush()
        os.fsync(opened.fileno())


def _move(draft: Location, file: Location, data: bytes | memoryview) -> None:
    """Some file systems keep an existing target, and not all of them report it."""
    had_target = retried(file.exists)
    with contextlib.suppress(FileExistsError):
        retried(
            draft.replace if isinstance(draft, RemotePath) else partial(os.replace, draft), file
        )
        if not had_target or get(file) == bytes(data):
            return
    raise WriteFailed(
        f"could not write {file}: renaming does not replace a file on this file system, and a "
        "dataset needs that to survive a crash; write it to a local folder or an object store, "
        "and copy it here afterwards"
    )


def remove(file: Location) -> None:
    """Deletes what nothing lists any more. What stays behind is harmless, and is retried later."""
    with contextlib.suppress(OSError):
        retried(file.unlink)


def put_document(file: Location, document: dict[str, Any], *, indent: int | None = None) -> bytes:
    """Writes and returns a JSON object whose last member is the checksum of the lines above it."""
    text = json.dumps(document, indent=indent, allow_nan=False)
    body = (text.removesuffix("}").rstrip() + ",\n").encode("ascii")
    data = body + f' "sha256": "{checksum(body)}"\n}}\n'.encode("ascii")
    at_most(len(data), DOCUMENT_BYTES, "bytes in a file")
    put(file, data)
    return data


def get(file: Location, most: int = FILE_BYTES) -> bytes:
    """A whole file, unless it has more than `most` bytes."""
    if isinstance(file, RemotePath):
        return file.read_bytes(most)
    at_most(retried(file.stat).st_size, most, "bytes in a file")
    return retried(file.read_bytes)


def get_document(file: Location) -> bytes:
    """The bytes of a file that a writer may replace at any moment.

    At a URI, its length and its bytes are two requests, which may get two versions. So a broken
    seal counts as damage only when the next read gives the same bytes.
    """
    data, earlier = get(file, DOCUMENT_BYTES), None
    while isinstance(file, RemotePath) and data != earlier and not _is_sealed(data):
        data, earlier = get(file, DOCUMENT_BYTES), data
    return data


def check_document(data: bytes) -> None:
    """Raises ValueError unless `data` is what `put_document` wrote."""
    if not _is_sealed(data):
        raise ValueError("its checksum does not match")


def _is_sealed(data: bytes) -> bool:
    sealed = _SEAL.fullmatch(data)
    return sealed is not None and checksum(sealed[1]) == sealed[2].decode()


def checksum(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()


@contextlib.contextmanager
def reaching(file: Location) -> Iterator[None]:
    """Names the cause if the system refuses to read `file` for a reason that is not damage."""
    try:
        yield
    except (DatasetError, FileNotFoundError, NotADirectoryError):
        raise
    except PermissionError as error:
        raise DatasetError(f"{file} cannot be read: permission denied") from error
    except OSError as error:
        if error.errno in _DAMAGE_ERRNOS:
            raise
        fix = _FIXES.get(error.errno, "check the path and its file system")
        raise Unreachable(f"{file} cannot be read ({error.strerror}); {fix}") from error


@contextlib.contextmanager
def reading(file: Location) -> Iterator[None]:
    """Turns whatever goes wrong while `file` is read and parsed into an error that names it."""
    try:
        with reaching(file):
            if isinstance(file, Path) and not retried(file.is_file) and retried(file.exists):
                raise ValueError("it is not a regular file")
            yield
    except DatasetError:
        raise
    except (FileNotFoundError, NotADirectoryError) as error:
        raise _absence(file) from error
    except MemoryError as error:
        raise DatasetError(
            f"{file} needs more memory than this process can have; read it where there is more"
        ) from error
    except _MALFORMED as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        cause = textwrap.shorten(cause[: 2 * _LONGEST_CAUSE], _LONGEST_CAUSE, placeholder="...")
        raise Damaged(
            f"{file} is damaged ({cause}); restore it from a copy of the dataset"
        ) from error


def _absence(file: Location) -> DatasetError:
    folder = file.parent if file.name == "dataset.json" else file.parent.parent
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), reaching(folder):
        if any(not each.name.startswith(".") for each in folder.iterdir()):
            return Missing(f"{file} is missing; restore it from a copy of the dataset")
    return DatasetError(f"{folder} was deleted or moved while it was being read")


@contextlib.contextmanager
def writing(folder: Location) -> Iterator[None]:
    """Turns the system's refusal to write into an error that names the dataset."""
    try:
        yield
    except WriteFailed:
        raise
    except PastLimit as error:
        raise WriteFailed(
            f"could not write the dataset {folder}: it would have {error}; record less at once"
        ) from error
    except Unreachable as error:
        raise WriteFailed(f"could not write the dataset {folder}: {error}") from error
    except OSError as error:
        fix = _FIXES.get(error.errno, "free some space or give another path")
        raise WriteFailed(f"could not write the dataset {folder} ({error}); {fix}") from error


@contextlib.contextmanager
def readable(folder: Location) -> Iterator[None]:
    """Around a trial reading of what is about to be written, which no one could open otherwise."""
    try:
        yield
    except PastLimit:
        raise
    except _MALFORMED as error:
        raise WriteFailed(
            f"could not write the dataset {folder}: it would not open again ({error!s:.400}); "
            "change the space or setting that has this value"
        ) from error


def _sync_names(folder: Path) -> None:
    # Windows and some network file systems cannot sync a folder.
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
