"""The part of `pathlib.Path` that datasets use, for a file or a folder at a URI."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import io
import itertools
from collections.abc import Callable, Iterator
from operator import methodcaller
from typing import Any, Literal, NamedTuple

from pyarrow import fs

from gymreplay._datasets.filesystem.drivers import Driver, driver_for
from gymreplay._datasets.filesystem.retry import retried
from gymreplay._datasets.filesystem.uris import Uri
from gymreplay._datasets.limits import FILE_BYTES, at_most
from gymreplay._errors import DatasetError

_BLOCK_BYTES = 1 << 20
_READ_TRIES = 3


class Unreachable(DatasetError, OSError):
    """A store refused a request or did not answer. That says nothing about the files in it."""


class Stat(NamedTuple):
    st_size: int


class RemotePath:
    """It holds its URI's keys, and so does its pickle; its str, repr and errors do not."""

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
        """Nothing if the folder is not there, since an object store has no empty folders."""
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
        # Keys for one prefix may not be allowed to ask about its bucket.
        with contextlib.suppress(Unreachable):
            if self.is_in_object_store and not self._at("").exists():
                raise DatasetError(
                    f"{self} is in a bucket that does not exist; create {self._uri.host}, "
                    "or check its spelling"
                )

    def rmdir(self) -> None:
        # The driver's own call deletes all that is inside, and even a bucket.
        if any(self.iterdir()):
            raise OSError(errno.ENOTEMPTY, "the folder is not empty", str(self))
        if self._uri.path and self.exists():
            with self._request() as (files, name):
                files.delete_dir(name)

    def unlink(self) -> None:
        with self._request() as (files, name):
            files.delete_file(name)

    def read_bytes(self, most: int = FILE_BYTES) -> bytes:
        """A file that is replaced meanwhile may come back cut to its earlier length."""
        size, data = self._read_up_to(most)
        at_most(size, most, "bytes in a file")
        return data

    def _read_up_to(self, most: int) -> tuple[int, bytes]:
        """The file's size and, unless that is over `most`, its bytes."""

        def read(opened: Any) -> tuple[int, bytes]:
            size = opened.size()
            return size, self._read(opened, 0, size) if size <= most else b""

        for _ in range(_READ_TRIES - 1):
            with self._opened() as opened, contextlib.suppress(Unreachable):
                return read(opened)
        with self._opened() as opened:
            return read(opened)

    @contextlib.contextmanager
    def open(self, mode: Literal["rb"]) -> Iterator[io.RawIOBase]:
        """For a file that never changes."""
        with self._opened() as opened:
            yield _Blocks(lambda start, count: self._read(opened, start, count), opened.size())

    def upload(self, data: bytes | memoryview) -> None:
        """In an object store, the file is whole or as it was, whatever interrupts this."""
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

    def _opened(self) -> Any:
        with self._request() as (files, name):
            return files.open_input_file(name)

    def _read(self, opened: Any, start: int, count: int) -> bytes:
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
        """A driver's errors may quote keys, so none is passed on, even as a cause."""
        driver = self._driver
        try:
            yield driver.files, driver.name_of(self._uri.path)
        except (FileNotFoundError, NotADirectoryError):
            raise self._not_found() from None
        except FileExistsError:
            raise FileExistsError(errno.EEXIST, "a file is in the way", str(self)) from None
        except Exception as error:  # Drivers share no class of errors.
            cause = self._uri.scrubbed(str(error)) or type(error).__name__
            raise Unreachable(
                f"{self} cannot be reached ({cause}); check the address, the keys and their rights"
            ) from None


class _Blocks(io.RawIOBase):
    """Fetches a file in large blocks, each once: Parquet asks for many small pieces of it."""

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self._fetch, self._size = fetch, size
        self._blocks: dict[int, bytes] = {}
        self._place = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._place = offset + (0, self._place, self._size)[whence]
        return self._place

    def read(self, size: int = -1) -> bytes:
        start = self._place
        self._place = stop = self._size if size < 0 else min(start + size, self._size)
        pieces = []
        for first in range(start - start % _BLOCK_BYTES, stop, _BLOCK_BYTES):
            if first not in self._blocks:
                self._blocks[first] = self._fetch(first, min(_BLOCK_BYTES, self._size - first))
            pieces.append(self._blocks[first][max(start - first, 0) : stop - first])
        return b"".join(pieces)
