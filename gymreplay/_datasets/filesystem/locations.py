"""Where a dataset is: a local folder, or a URI."""

import os
import re
from pathlib import Path
from typing import TypeAlias
from urllib.parse import unquote

from gymreplay._datasets.filesystem.remote import RemotePath
from gymreplay._datasets.filesystem.uris import Uri
from gymreplay._errors import InvalidInput

Location: TypeAlias = Path | RemotePath
LocationLike: TypeAlias = str | os.PathLike[str] | RemotePath

# What pathlib makes of a URI. A Windows drive has only one letter.
_LOST_SLASH = re.compile(r"([a-z][a-z0-9+.-]+:)[/\\](?![/\\])")
_CHAINED = re.compile(r"\w+::.*://")


def as_location(path: object) -> Location:
    """Parse a path or URI. A local path is made absolute, so that `chdir` does not affect it."""
    if isinstance(path, RemotePath):
        return path
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not text or not isinstance(text, str):
        raise InvalidInput(f"a dataset's path must name a folder, not {path!r}")
    if _CHAINED.match(text):
        raise InvalidInput(
            f"{without_secrets(text)} chains file systems, whose caches would hide updates to "
            "a dataset; give the last URI alone"
        )
    if lost := _lost_slash(text):
        raise InvalidInput(
            f"{without_secrets(text)} looks like a URI that lost a slash, as happens in "
            f"pathlib.Path; give it as a string that starts with {lost[1]}//"
        )
    uri = Uri.parse(text)
    if uri is None:
        return Path(text).expanduser().resolve()
    return _file_path(uri) if uri.scheme == "file" else RemotePath(uri)


def is_uri(path: str | os.PathLike[str]) -> bool:
    """Also true for the malformed URIs that `as_location` refuses."""
    text = os.fspath(path)
    return bool(Uri.parse(text) or _CHAINED.match(text) or _lost_slash(text))


def as_local(path: object, what: str) -> Path:
    """Like `as_location`, for something that cannot be at a URI; `what` names it."""
    location = as_location(path)
    if isinstance(location, RemotePath):
        raise InvalidInput(f"{location} is a URI, and {what} must be local; give a local path")
    return location


def as_typed(path: str) -> str:
    """The path as the user typed it, without credentials, for messages."""
    text = without_secrets(path)
    return text if Uri.parse(text) else str(Path(text).expanduser())


def without_secrets(text: LocationLike) -> str:
    """Remove a URI's user info and query, which may hold credentials. A path is unchanged."""
    if isinstance(text, RemotePath):
        return str(text)
    text = os.fspath(text)
    if _CHAINED.match(text):
        return "::".join(without_secrets(each) for each in text.split("::"))
    if lost := _lost_slash(text):
        return str(Uri.parse(f"{lost[1]}//{text[lost.end() :]}")).replace("://", ":/", 1)
    return str(Uri.parse(text) or text)


def _lost_slash(text: str) -> re.Match[str] | None:
    lost = _LOST_SLASH.match(text)
    return None if lost is None or Path(lost[1]).is_dir() else lost


def _file_path(uri: Uri) -> Path:
    if uri.host not in ("", "localhost") or not uri.path:
        raise InvalidInput(f"{uri} names no local folder; write file:///, then its absolute path")
    path = unquote(uri.path)
    return Path(path.removeprefix("/") if os.name == "nt" else path).resolve()
