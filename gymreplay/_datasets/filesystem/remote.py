"""The subset of `pathlib.Path` that datasets use, for a file or a folder at a URI."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import io
import itertools
from collections.abc import Callable, Iterator
from operator import methodcaller
from typing import Literal, NamedTuple

import pyarrow as pa
from pyarrow import fs

from gymreplay._datasets.filesystem.drivers import Driver, driver_for
from gymreplay._datasets.filesystem.retry import retried
from gymreplay._datasets.filesystem.uris import Uri
from gymreplay._datasets.limits import FILE_BYTES, at_most
from gymreplay._errors import DatasetError

_BLOCK_BYTES = 1 << 20
_READ_TRIES = 3


class Unreachable(DatasetError, OSError):
    """A store refused a request or did not answer. Its files may still be intact."""


class Stat(NamedTuple):
    st_size: int


class RemotePath:
    """It and its pickle hold the URI's credentials. Its str, repr and errors omit them."""

    def __init__(self, uri: Uri) -> None:
        self._uri = uri

    def __str__(self) -> str:
        return str(self._uri)

    def __repr__(self) -> str:
        return f"RemotePath({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemotePath) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __truediv__(self, name: str) -> RemotePath:
        return self._at(f"{self._uri.path}/{name}")

    @property
    def parent(self) -> RemotePath:
        return self._at(self._uri.path.rpartition("/")[0])

    @property
    def name(self) -> str:
        return self._uri.path.rpartition("/")[2] or self._uri.host

    @property
    def is_in_object_store(self) -> bool:
        return self._driver.is_object_store

    def exists(self) -> bool:
        return bool(self._info().type != fs.FileType.NotFound)

    def is_file(self) -> bool:
        return bool(self._info().is_file)

    def is_dir(self) -> bool:
        return bool(self._info().type == fs.FileType.Directory)

    def is_symlink(self) -> bool:
        return False

    def stat(self) -> Stat:
        info = self._info()
        if not info.is_file:
            raise self._not_found()
        return Stat(info.size)

    def iterdir(self) -> Iterator[RemotePath]:
        """Empty if the folder is missing, since an object store has no empty folders."""
        with self._request() as (files, name):
            found = files.get_file_info(fs.FileSelector(name, allow_not_found=True))
        return iter([self / info.path.rstrip("/").rpartition("/")[2] for info in found])

    def mkdir(self, *, parents: bool = False, exist_ok: bool = False) -> None:
        if not exist_ok and self.exists():
            raise FileExistsError(f"{self} is there already")
        if not self.is_in_object_store:
            with self._request() as (files, name):
                files.create_dir(name, recursive=parents)
        elif parents:
            self.require_bucket()

    def require_bucket(self) -> None:
        # Credentials for one prefix may lack permission to query its bucket.
        with contextlib.suppress(Unreachable):
            if self.is_in_object_store and not self._at("").exists():
                raise DatasetError(
                    f"{self} is in a bucket that does not exist; create {self._uri.host}, "
                    "or check its spelling"
                )

    def rmdir(self) -> None:
        # The driver's own call is recursive, and can even delete a bucket.
        if any(self.iterdir()):
            raise OSError(errno.ENOTEMPTY, "the folder is not empty", str(self))
        if self._uri.path and self.exists():
            with self._request() as (files, name):
                files.delete_dir(name)

    def unlink(self) -> None:
        with self._request() as (files, name):
            files.delete_file(name)

    def read_bytes(self, most: int = FILE_BYTES) -> bytes:
        """If the file is replaced meanwhile, the result may be truncated to its old length."""

        def read(opened: pa.NativeFile) -> bytes:
            at_most(size := opened.size(), most, "bytes in a file")
            return self._read(opened, 0, size)

        for _ in range(_READ_TRIES - 1):
            with self._opened() as opened, contextlib.suppress(Unreachable):
                return read(opened)
        with self._opened() as opened:
            return read(opened)

    @contextlib.contextmanager
    def open(self, mode: Literal["rb"]) -> Iterator[io.RawIOBase]:
        """Only for immutable files, since blocks are cached."""
        with self._opened() as opened:
            yield _BlockCache(lambda start, count: self._read(opened, start, count), opened.size())

    def upload(self, data: bytes | memoryview) -> None:
        """In an object store this is atomic, whatever interrupts it."""
        with self._request() as (files, name):
            # pyarrow has no way to abandon an upload: a stream that is dropped is committed. So
            # open, write and close run within one call of `list`, with no bytecode between them,
            # which is the only place where Python raises KeyboardInterrupt.
            streams = map(methodcaller("open_output_stream", name, compression=None), [files])
            to_write, to_close = itertools.tee(streams)
            writes = map(methodcaller("write", data), to_write)
            list(itertools.chain(writes, map(methodcaller("close"), to_close)))

    def replace(self, target: RemotePath) -> None:
        with self._request() as (files, name):
            retried(files.move, name, self._driver.name_of(target._uri.path))

    @property
    def _identity(self) -> tuple[str, str | None]:
        return str(self), self._uri.options.get("endpoint_override")

    @property
    def _driver(self) -> Driver:
        return driver_for(self._uri)

    def _at(self, path: str) -> RemotePath:
        return RemotePath(dataclasses.replace(self._uri, path=path))

    def _info(self) -> fs.FileInfo:
        with self._request() as (files, name):
            return files.get_file_info(name)

    def _opened(self) -> pa.NativeFile:
        with self._request() as (files, name):
            return files.open_input_file(name)

    def _read(self, opened: pa.NativeFile, start: int, count: int) -> bytes:
        try:
            with self._request():
                opened.seek(start)
                data: bytes = opened.read(count)
                return data
        except Unreachable:
            if not self.exists():  # Deleted since it was opened.
                raise self._not_found() from None
            raise

    def _not_found(self) -> FileNotFoundError:
        return FileNotFoundError(errno.ENOENT, "there is no such file", str(self))

    @contextlib.contextmanager
    def _request(self) -> Iterator[tuple[fs.FileSystem, str]]:
        """A driver's errors may quote credentials, so they are never re-raised or chained."""
        driver = self._driver
        try:
            yield driver.files, driver.name_of(self._uri.path)
        except (FileNotFoundError, NotADirectoryError):
            raise self._not_found() from None
        except FileExistsError:
            raise FileExistsError(errno.EEXIST, "a file is in the way", str(self)) from None
        except Exception as error:  # Drivers have no common exception class.
            cause = self._uri.redacted(str(error)) or type(error).__name__
            raise Unreachable(
                f"{self} cannot be reached ({cause}); "
                "check the endpoint, credentials and permissions"
            ) from None


class _BlockCache(io.RawIOBase):
    """Fetches and caches a file in large blocks, since Parquet makes many small reads."""

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self._fetch, self._size = fetch, size
        self._blocks: dict[int, bytes] = {}
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        start = self._position
        self._position = stop = self._size if size < 0 else min(start + size, self._size)
        pieces = []
        for first in range(start - start % _BLOCK_BYTES, stop, _BLOCK_BYTES):
            if first not in self._blocks:
                self._blocks[first] = self._fetch(first, min(_BLOCK_BYTES, self._size - first))
            pieces.append(self._blocks[first][max(start - first, 0) : stop - first])
        return b"".join(pieces)
