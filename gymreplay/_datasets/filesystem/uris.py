"""Parsing URIs, so that credentials stay out of messages and files."""

from __future__ import annotations

import re
from dataclasses import dataclass
from urllib.parse import parse_qsl, quote, unquote

# Not urlsplit: it mistakes an unescaped slash in a secret key for the start of the path.
_URI = re.compile(
    r"""
    (?P<scheme>[a-z][\w+.-]+)://
    (?:(?P<user>[^/?]* | (?:(?<=s3://)[^/?:]*:|[^/?:\[]*:(?![0-9]+(?:[/?]|$))).*?)@(?![^/?]*@))?
    (?P<host>[^/?]*) (?P<path>[^?]*) (?:\?(?P<query>.*))?
    """,
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)
_PUBLIC_OPTIONS = ("endpoint_override", "region", "scheme")


@dataclass(frozen=True, repr=False)
class Uri:
    """`host` is an object store's bucket. `path` is empty, or has a slash before each name."""

    scheme: str
    user: str
    host: str
    path: str
    query: str

    @classmethod
    def parse(cls, text: str) -> Uri | None:
        match = _URI.fullmatch(text)
        if match is None:
            return None
        path = "".join(f"/{name}" for name in match["path"].split("/") if name not in ("", "."))
        user, query = match["user"] or "", match["query"] or ""
        return cls(match["scheme"].lower(), user, match["host"], path, query)

    def __str__(self) -> str:
        # Azure's Data Lake has the container where the others have credentials.
        has_container = self.scheme in ("abfs", "abfss") and self.user and ".dfs." in self.host
        container = f"{self.user.partition(':')[0]}@" if has_container else ""
        return f"{self.scheme}://{container}{self.host}{self.path}"

    @property
    def options(self) -> dict[str, str]:
        return dict(parse_qsl(self.query))

    def with_secrets(self) -> str:
        """The whole URI, for a driver."""
        user = ":".join(quote(unquote(each), safe="") for each in self.user.split(":", 1))
        query = self.query and f"?{self.query}"
        return f"{self.scheme}://{user and f'{user}@'}{self.host}{self.path}{query}"

    def redacted(self, message: str) -> str:
        """A driver's message on one line, with this URI's credentials removed."""
        message = message.replace(self.with_secrets(), str(self))
        values = [value for name, value in self.options.items() if name not in _PUBLIC_OPTIONS]
        # A short value is a setting, and would match parts of words.
        secrets = [each for each in (*self.user.split(":", 1), *values) if len(each) > 5]
        for secret in sorted([self.user, self.query, *secrets], key=len, reverse=True):
            for spelling in (secret, unquote(secret), quote(unquote(secret), safe="")):
                if len(spelling) > 2:
                    message = message.replace(spelling, "...")
        return " ".join(message.split())
