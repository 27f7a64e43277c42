"""Parses and converts values as people write them: 1e6, 1M, "0.99", Yes, Transitions.

YAML 1.1, which PyYAML follows, would read 1e6 as text, 010 as eight and 1:30 as ninety.
"""

import math
import re
import sys
import types
import typing
from collections.abc import Collection, Iterable, Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Literal, SupportsFloat

import numpy as np

MAX_DIGITS = 64
TOO_LARGE = f"a number can have {MAX_DIGITS} digits and reach 1e308; if this is text, quote it"

_NULLS = {"", "~", "null", "Null", "NULL", "None"}
FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_WORDS = FLAGS | {".inf": math.inf, "+.inf": math.inf, "-.inf": -math.inf, ".nan": math.nan}
SUFFIXES = {"k": 10**3, "K": 10**3, "M": 10**6, "B": 10**9, "G": 10**9}

_DIGITS = rf"[0-9](?:_?[0-9]){{0,{MAX_DIGITS - 1}}}"
NUMBER = re.compile(
    rf"[-+]?(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][-+]?[0-9]{{1,3}})?"
)
# At least two commas, since 1,000 could be a decimal number.
GROUPED = re.compile(r"[0-9]{1,3}(?:,[0-9]{3}){2,5}")
INFINITY = re.compile(r"[-+]?\.?[iI][nN][fF]")
_TOO_MANY_DIGITS = re.compile(
    rf"[-+]?(?:[0-9](?:_?[0-9]){{{MAX_DIGITS},}}(?:\.[0-9]*)?|[0-9]*\.[0-9]{{{MAX_DIGITS + 1},}})"
)

# How Gymnasium annotates numbers.
_PLAIN_TYPES: dict[object, type] = {np.floating: float, np.integer: int, SupportsFloat: float}


class LimitExceeded(Exception):
    """A config is too large in some way. The caller adds the file and line."""


def read_scalar(text: str) -> object:
    """The value of unquoted text, where nothing says which type is wanted."""
    if text in _NULLS:
        return None
    lowered = text.lower()
    if lowered in _WORDS:
        return _WORDS[lowered]
    if _TOO_MANY_DIGITS.fullmatch(text):
        raise LimitExceeded(TOO_LARGE)
    if not NUMBER.fullmatch(text):
        return text
    number = Decimal(text)
    if math.isinf(float(number)):
        raise LimitExceeded(TOO_LARGE)
    # 5e3 is a count, but 1e30 is a bound, and as an int NumPy would make an object of it.
    is_count = "e" not in lowered or abs(number) < 2**63
    if "." not in text and is_count and number == number.to_integral_value():
        return int(number)
    return float(number)


def convert(value: object, annotation: object) -> object:
    """Convert `value` to the annotated type if it spells one; otherwise return it unchanged."""
    options = _options(annotation)
    if isinstance(value, list | dict):
        return _convert_entries(value, options)
    if isinstance(value, str):
        for option in options:
            if isinstance(option, str) and option.lower() == value.strip().lower():
                return option
        if str in options:
            return value
        if bool in options and value.strip().lower() in FLAGS:
            return FLAGS[value.strip().lower()]
        if float in options and INFINITY.fullmatch(value):
            return float(value.replace(".", ""))
    if isinstance(value, bool) or not (int in options or float in options):
        return value
    number = _number(value)
    if number is None or abs(number) > sys.float_info.max:
        return value
    if int in options and number.denominator == 1 and abs(number) < 10**MAX_DIGITS:
        return int(number)
    return float(number) if float in options else value


def expected_non_text(annotation: object) -> str | None:
    """Describe the annotation for a message, if it allows only numbers and flags."""
    names: dict[object, str] = {int: "a whole number", float: "a number", bool: "true or false"}
    options = [option for option in _options(annotation) if option is not types.NoneType]
    if not all(isinstance(option, type) and option in names for option in options):
        return None
    return " or ".join(names[option] for option in options) or None


def _convert_entries(value: list[object] | dict[str, object], options: Sequence[object]) -> object:
    containers = {typing.get_origin(each): typing.get_args(each) for each in options}
    if isinstance(value, dict):
        inner = containers.get(dict) or containers.get(Mapping)
        return {key: convert(each, inner[-1]) for key, each in value.items()} if inner else value
    if tuple in containers:
        inner = containers[tuple]
        if inner[-1:] == (...,):
            inner = inner[:1] * len(value)
        return tuple(map(convert, value, inner) if len(inner) == len(value) else value)
    for origin in (list, Sequence, Collection, Iterable):
        if containers.get(origin):
            return [convert(each, containers[origin][0]) for each in value]
    return value


def _options(annotation: object) -> Sequence[object]:
    """The types and literal values that an annotation allows."""
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        return [option for each in typing.get_args(annotation) for option in _options(each)]
    if typing.get_origin(annotation) is Annotated:
        return _options(typing.get_args(annotation)[0])
    if typing.get_origin(annotation) is Literal:
        return typing.get_args(annotation)
    return [
        _PLAIN_TYPES.get(annotation, annotation) if isinstance(annotation, type) else annotation
    ]


def _number(value: object) -> Fraction | None:
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return Fraction(value)
    if not isinstance(value, str):
        return None
    text, factor = value.strip(), 1
    if text[-1:] in SUFFIXES:
        text, factor = text[:-1].rstrip(), SUFFIXES[text[-1]]
    if GROUPED.fullmatch(text):
        text = text.replace(",", "")
    return Fraction(Decimal(text)) * factor if NUMBER.fullmatch(text) else None
