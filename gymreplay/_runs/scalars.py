"""Single values as people write them: 1e6, 1M, "0.99", Yes, Transitions.

YAML 1.1, which PyYAML follows, reads 1e6 as text, 010 as eight and 1:30 as ninety. We do not.
"""

import math
import re
import types
import typing
from collections.abc import Sequence
from decimal import Decimal
from typing import Annotated, Any, Literal

_NULLS = {"", "~", "null", "Null", "NULL", "None"}
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_SPECIAL_FLOATS = {".inf": math.inf, "+.inf": math.inf, "-.inf": -math.inf, ".nan": math.nan}
_SUFFIXES = {"k": 10**3, "K": 10**3, "M": 10**6, "B": 10**9, "G": 10**9}

_DIGITS = r"[0-9](?:_?[0-9]){0,63}"
_NUMBER = re.compile(
    rf"[-+]?(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][-+]?[0-9]{{1,3}})?"
)
# With one comma only, 1,000 could as well be a decimal number.
_GROUPED = re.compile(r"[0-9]{1,3}(?:,[0-9]{3}){2,5}")


def read_scalar(text: str) -> object:
    """The value of unquoted text, where nothing says which type is wanted."""
    if text in _NULLS:
        return None
    lowered = text.lower()
    if lowered in _FLAGS:
        return _FLAGS[lowered]
    if lowered in _SPECIAL_FLOATS:
        return _SPECIAL_FLOATS[lowered]
    if not _NUMBER.fullmatch(text):
        return text
    number = Decimal(text)
    if "." not in text and number == number.to_integral_value():
        return int(number)
    return float(number)


def convert(value: Any, annotation: Any) -> Any:
    """`value` as the annotated type if it is a way to write one, else unchanged."""
    options = _options(annotation)
    if isinstance(value, str):
        for option in options:
            if isinstance(option, str) and option.lower() == value.strip().lower():
                return option
        if str in options:
            return value
        if bool in options:
            value = _FLAGS.get(value.strip().lower(), value)
    if isinstance(value, list) and any(typing.get_origin(each) is tuple for each in options):
        return tuple(value)
    if isinstance(value, bool) or not (int in options or float in options):
        return value
    number = _number(value)
    if number is None:
        return value
    if int in options and number == number.to_integral_value():
        return int(number)
    return float(number) if float in options else value


def _options(annotation: Any) -> Sequence[Any]:
    """The types and literal values that an annotation admits."""
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        return [option for each in typing.get_args(annotation) for option in _options(each)]
    if typing.get_origin(annotation) is Annotated:
        return _options(typing.get_args(annotation)[0])
    if typing.get_origin(annotation) is Literal:
        return typing.get_args(annotation)
    return [annotation]


def _number(value: object) -> Decimal | None:
    if isinstance(value, int | float):
        number = Decimal(value)
        return number if number.is_finite() else None
    if not isinstance(value, str):
        return None
    text, factor = value.strip(), 1
    if text[-1:] in _SUFFIXES:
        text, factor = text[:-1].rstrip(), _SUFFIXES[text[-1]]
    if _GROUPED.fullmatch(text):
        text = text.replace(",", "")
    return Decimal(text) * factor if _NUMBER.fullmatch(text) else None
