"""The JSON Schema of one value, with the spellings that `scalars` reads.

To an editor's YAML parser 20_000, 1M, Yes and None are text, so patterns have to let them through.
"""

from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter

from gymreplay._config.scalars import FLAGS, GROUPED, INFINITY, NUMBER, SUFFIXES

Schema = dict[str, Any]

NOTHING: Schema = {"type": ["null", "string"], "pattern": "^None$"}

_NUMBER_TEXT = rf"^\s*(?:{NUMBER.pattern}|{GROUPED.pattern})\s*[{''.join(SUFFIXES)}]?\s*$"
_FLOAT_TEXT = rf"{_NUMBER_TEXT}|^{INFINITY.pattern}$"


def value_schema(annotation: Any) -> Schema:
    return _as_written(TypeAdapter(annotation).json_schema())


def any_case(*words: str) -> str:
    """A pattern for these words. JSON Schema has no flag that ignores case."""
    spelled = (
        "".join(f"[{char}{char.upper()}]" if char.isalpha() else f"[{char}]" for char in word)
        for word in words
    )
    return rf"^\s*(?:{'|'.join(spelled)})\s*$"


def one_of_words(words: Mapping[str, str]) -> Schema:
    """A choice. The words are offered as they are, with their meanings, and taken in any case."""
    offered: Schema = {"enum": list(words)}
    if any(words.values()):
        offered["enumDescriptions"] = list(words.values())
    return {"anyOf": [offered, _or_text([], any_case(*words), f"one of {', '.join(words)}")]}


def _as_written(schema: Schema) -> Schema:
    """Pydantic's schema, widened."""
    kind = schema.get("type")
    if "anyOf" in schema:
        return {"anyOf": [_as_written(option) for option in schema["anyOf"]]}
    if kind == "string" and ("enum" in schema or "const" in schema):
        return one_of_words(dict.fromkeys(schema.get("enum") or [schema["const"]], ""))
    if kind in ("integer", "number"):
        pattern = _FLOAT_TEXT if kind == "number" else _NUMBER_TEXT
        return {**schema, **_or_text([kind], pattern, "a number, such as 20000, 2e4 or 20k")}
    if kind == "boolean":
        return _or_text([kind], any_case(*FLAGS), "true or false")
    if kind == "null":
        return NOTHING
    if kind == "array" and "prefixItems" in schema:  # draft 7 has a tuple's types under `items`
        rest = {key: value for key, value in schema.items() if key != "prefixItems"}
        return {**rest, "items": [_as_written(item) for item in schema["prefixItems"]]}
    return schema


def _or_text(types: list[str], pattern: str, wanted: str) -> Schema:
    return {
        "type": [*types, "string"],
        "pattern": pattern,
        "patternErrorMessage": f"Expected {wanted}.",
    }
