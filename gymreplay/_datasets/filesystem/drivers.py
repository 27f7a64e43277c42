"""Finding the driver for a URI: pyarrow's own if it has one, and otherwise fsspec's."""

import contextlib
import dataclasses
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import fs

from gymreplay._datasets.filesystem.uris import Uri
from gymreplay._errors import DatasetError

# Not Azure: pyarrow empties a blob there when it opens it for writing, so it needs a rename.
_OBJECT_STORES = ("s3", "gs", "gcs")
_NATIVE = (*_OBJECT_STORES, "abfs", "abfss", "hdfs", "viewfs")


@dataclass(frozen=True)
class Driver:
    files: fs.FileSystem
    name_of: Callable[[str], str]  # from a URI's path to the driver's
    is_object_store: bool  # no folders, and a file appears atomically when it is closed


def driver_for(uri: Uri) -> Driver:
    # A forked child must not share its parent's connections.
    return _connect(dataclasses.replace(uri, path=""), os.getpid())


@cache
def _connect(root: Uri, _process: int) -> Driver:
    try:
        if root.scheme in _NATIVE:
            with contextlib.suppress(pa.ArrowNotImplementedError):  # Not in this build of pyarrow.
                return _native(root)
        return _through_fsspec(root)
    except DatasetError:
        raise
    except Exception as error:  # Drivers have no common exception class.
        raise DatasetError(
            f"{root} cannot be opened ({root.redacted(str(error))}); check the URI and its options"
        ) from None


def _native(root: Uri) -> Driver:
    found = None
    if root.scheme == "s3" and "allow_delayed_open" not in root.options:
        # One request for a small file, not three. Older releases of pyarrow refuse the option.
        query = f"{root.query}&allow_delayed_open=true".removeprefix("&")
        with contextlib.suppress(pa.ArrowInvalid):
            found = fs.FileSystem.from_uri(dataclasses.replace(root, query=query).with_secrets())
    files, top = found or fs.FileSystem.from_uri(root.with_secrets())
    is_absolute = root.scheme in ("hdfs", "viewfs")

    def name_of(path: str) -> str:
        name: str = top.rstrip("/") + unquote(path)
        return name if is_absolute else name.lstrip("/")

    return Driver(files, name_of, root.scheme in _OBJECT_STORES)


def _through_fsspec(root: Uri) -> Driver:
    try:
        import fsspec  # type: ignore[import-untyped]
    except ImportError:
        raise DatasetError(f"{root.scheme}:// needs fsspec; run: pip install fsspec") from None
    try:
        kind = fsspec.get_filesystem_class(root.scheme)
    except ValueError:
        raise DatasetError(
            f"neither pyarrow nor fsspec knows {root.scheme}://; check the spelling, or install "
            "the package that adds it to fsspec"
        ) from None
    except ImportError as error:
        raise DatasetError(f"{root.scheme}:// needs a driver that is missing: {error}") from None
    # A cached listing would hide what other machines write.
    files, _ = fsspec.core.url_to_fs(root.with_secrets(), use_listings_cache=False)

    def name_of(path: str) -> str:
        return str(kind._strip_protocol(str(dataclasses.replace(root, path=path))))

    return Driver(fs.PyFileSystem(fs.FSSpecHandler(files)), name_of, is_object_store=False)
