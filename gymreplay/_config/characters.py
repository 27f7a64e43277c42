"""A config's bytes as text, and the characters that web pages and word processors slip into it."""

import codecs
import re
import unicodedata

from gymreplay._config.scalars import NUMBER
from gymreplay._errors import ConfigError

# UTF-32 comes first: its little-endian mark begins with that of UTF-16.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}

# These look like a space or like nothing, and YAML takes them for letters.
_BLANK = "[\u00a0\u2000-\u200b\u200e\u200f\u202a-\u202f\u2060\u3000\ufeff]"
BLANK_BEFORE_VALUE = re.compile(rf"^[ -]*(?:[\w.]+: *)?({_BLANK})", re.MULTILINE)
_BLANK_AROUND_VALUE = re.compile(rf"^{_BLANK}|{_BLANK}(?=#|\Z)")
_CURLY_QUOTES = re.compile("[\u2018\u201c\u201e].*[\u2019\u201c\u201d]")
_DASHED_NUMBER = re.compile(rf"[\u2013\u2212]{NUMBER.pattern}")


def decode(content: bytes, name: str) -> str:
    """The text of the file `name`, with "\\n" at the end of each line."""
    marked = (codec for mark, codec in _BYTE_ORDER_MARKS.items() if content.startswith(mark))
    unmarked = "utf-8"
    if b"\0" in content[:2]:
        unmarked = "utf-16-be" if content[0] == 0 else "utf-16-le"
    codec = next(marked, unmarked)
    try:
        return _with_newlines(content.decode(codec).lstrip("\ufeff"))
    except UnicodeDecodeError as error:
        line = _with_newlines(content[: error.start].decode(codec, "replace")).count("\n") + 1
        problem = f"this is not {codec.upper()} text; save it as UTF-8"
        raise ConfigError(f"{name}:{line}: {problem}") from error


def blank_problem(character: str) -> str:
    name = unicodedata.name(character).lower()
    return f"this line has U+{ord(character):04X} ({name}); remove it, or type an ordinary space"


def pasting_problem(unquoted: str) -> str | None:
    """Why this key or value is not what it looks like, if it is not."""
    if unquoted.isascii():
        return None
    if found := _BLANK_AROUND_VALUE.search(unquoted):
        return blank_problem(found[0])
    if _CURLY_QUOTES.fullmatch(unquoted):
        return "curly quotes would be part of the text; type straight ones"
    if _DASHED_NUMBER.fullmatch(unquoted):
        return "this number starts with a typeset dash; type a plain -"
    return None


def _with_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
