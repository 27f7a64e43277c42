"""Reads YAML into plain data, and records the line of every key. It never runs code."""

import json
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path

import yaml

from gymreplay._config.scalars import MAX_DIGITS, NUMBER, TOO_LARGE, LimitExceeded, read_scalar
from gymreplay._config.source_locations import KeyPath, Place, Places, dotted
from gymreplay._errors import ConfigError

# Each limit is far above real use. docs/configuration.md lists them.
MAX_BYTES = 256 * 1024  # Of a file, and of all overrides together.
MAX_DEPTH = 32
MAX_VALUES = 50_000  # This and the next are counted after aliases are expanded.
MAX_CHARACTERS = 1_000_000
TOO_DEEP = f"the settings nest more than {MAX_DEPTH} deep, or an alias contains itself"

_TAG = "tag:yaml.org,2002:"
_UNQUOTED = "!unquoted"
_SCALAR_TAGS = {_UNQUOTED, _TAG + "int", _TAG + "float", _TAG + "bool", _TAG + "null"}
_LIST_TAGS = {_TAG + "seq", _TAG + "python/tuple"}  # yaml.dump writes tuples with the second.
_BACKSLASHES = "put text that has backslashes, such as a Windows path, in single quotes"
_BAD_ESCAPE = f"this is no Unicode character; {_BACKSLASHES}"
_NEWLINE = re.compile(r"\r\n?|\n")

# Text pasted from a web page has characters that YAML would silently take for letters.
_BLANK = "[\u00a0\u2000-\u200b\u200e\u200f\u202a-\u202f\u2060\u3000\ufeff]"
_BLANK_BEFORE_VALUE = re.compile(rf"^[ -]*(?:[\w.]+: *)?({_BLANK})", re.MULTILINE)
_BLANK_AROUND_VALUE = re.compile(rf"^{_BLANK}|{_BLANK}(?=#|\Z)")
_CURLY_QUOTES = re.compile("[\u2018\u201c\u201e].*[\u2019\u201c\u201d]")
_DASHED_NUMBER = re.compile(rf"[\u2013\u2212]{NUMBER.pattern}")

_Pairs = dict[str | int, tuple[yaml.Node, yaml.Node]]


class SizeCounter:
    """Enforces the limits on one config: its file or dict, together with its overrides."""

    def __init__(self) -> None:
        self._values = self._characters = 0

    def add(self, value: object, depth: int) -> None:
        """Count one key or value, without its contents."""
        self._values += 1
        self._characters += len(value) if isinstance(value, str | bytes) else 0
        if depth > MAX_DEPTH:
            raise LimitExceeded(TOO_DEEP)
        if self._values > MAX_VALUES:
            raise LimitExceeded(f"with aliases expanded there are over {MAX_VALUES:,} values")
        if self._characters > MAX_CHARACTERS:
            limit = f"{MAX_CHARACTERS:,} characters"
            raise LimitExceeded(f"with aliases expanded there are over {limit}")
        if isinstance(value, int) and abs(value) >= 10**MAX_DIGITS:
            raise LimitExceeded(TOO_LARGE)

    def add_all(self, value: object, depth: int = 0) -> None:
        """Count nested Python data. An object that occurs twice counts twice, like an alias."""
        self.add(value, depth)
        if isinstance(value, Mapping):
            for key, inner in value.items():
                self.add_all(key, depth + 1)
                self.add_all(inner, depth + 1)
        elif isinstance(value, list | tuple):
            for inner in value:
                self.add_all(inner, depth + 1)


def read_file(path: Path, name: str, size: SizeCounter) -> tuple[object, Places]:
    """The data in a YAML file. Error messages call the file `name`."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise ConfigError(f"{name}: a config can be at most {MAX_BYTES // 1024} KiB")
        text = content.decode(json.detect_encoding(content))  # YAML 1.2 has JSON's encodings.
    except OSError as error:
        raise ConfigError(f"{name}: cannot be read: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = len(_NEWLINE.split(error.object[: error.start].decode(error.encoding, "replace")))
        problem = f"this is not {error.encoding.upper()} text; save it as UTF-8"
        raise ConfigError(f"{name}:{line}: {problem}") from error
    places = Places(name, path.absolute().parent)
    return _Reader(places, size).read(_NEWLINE.sub("\n", text.lstrip("\ufeff")), ()), places


def read_value(text: str, path: KeyPath, places: Places, origin: str, size: SizeCounter) -> object:
    """The value of an override. Its keys are added to `places`."""
    places.by_path[path] = Place(origin, text)
    reader = _Reader(places, size, origin)
    if text.startswith(("[", "{", '"', "'")):
        return reader.read(text, path)
    # The shell has already removed its quotes, so "runs/a #1" and "a: b" are just text.
    start = yaml.Mark(origin, 0, 0, 0, None, 0)
    return reader.value(yaml.ScalarNode(_UNQUOTED, text, start), path, len(path))


class _Loader(yaml.BaseLoader):
    """Parses text into nodes. Every unquoted scalar gets one tag, and is left to `read_scalar`."""

    yaml_implicit_resolvers = {None: [(_UNQUOTED, re.compile(""))]}  # noqa: RUF012

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._size, self._depth = SizeCounter(), 0

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        """Stop at a limit, without parsing the rest."""
        self._depth += 1
        self.peek_event()  # type: ignore[no-untyped-call]
        self._size.add(None, self._depth)
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def scan_to_next_token(self) -> None:
        """Skip tabs between tokens, which YAML allows and PyYAML does not."""
        super().scan_to_next_token()
        while self.buffer[self.pointer] == "\t":
            start = self.pointer - self.column
            is_indent = not self.flow_level and not self.buffer[start : self.pointer].strip(" ")
            while self.buffer[self.pointer] in " \t":
                self.forward()
            if is_indent and self.buffer[self.pointer] not in "#\r\n\0":
                problem = "this line is indented with a tab; YAML needs spaces"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=self.get_mark())
            super().scan_to_next_token()


class _Reader:
    """Turns the nodes of one text into data, and records where each key is."""

    def __init__(self, places: Places, size: SizeCounter, origin: str | None = None) -> None:
        self._places = places
        self._size = size
        self._fixed_origin = origin

    def read(self, text: str, path: KeyPath) -> object:
        if found := _BLANK_BEFORE_VALUE.search(text):
            raise self._error(text.count("\n", 0, found.end()), _blank_problem(found[1]))
        try:
            loader = _Loader(text)
            node = loader.get_single_node()
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line if error.problem_mark else 0
            raise self._error(line, _syntax_problem(error)) from error
        except yaml.reader.ReaderError as error:
            line = text.count("\n", 0, error.position)
            raise self._error(line, f"remove the character U+{error.character:04X}") from error
        except LimitExceeded as error:
            raise self._error(loader.current_event.start_mark.line, str(error)) from None
        except (ValueError, OverflowError):  # PyYAML's own int() or chr() met a huge number.
            is_version = text.startswith("%", loader.index - loader.column)
            problem = "this is no version of YAML; remove the line" if is_version else _BAD_ESCAPE
            raise self._error(loader.line, problem) from None
        return None if node is None else self.value(node, path, len(path))

    def value(self, node: yaml.Node, path: KeyPath, depth: int) -> object:
        self._count(node, depth)
        if node.tag in _SCALAR_TAGS and isinstance(node, yaml.ScalarNode):
            return self._scalar(node)
        if node.tag == _TAG + "str" and isinstance(node, yaml.ScalarNode):
            return self._text(node)
        if node.tag in _LIST_TAGS and isinstance(node, yaml.SequenceNode):
            items = enumerate(node.value)
            return [self._entry(item, item, (*path, index), depth) for index, item in items]
        if node.tag == _TAG + "map" and isinstance(node, yaml.MappingNode):
            pairs = self._pairs(node, path, depth)
            return {key: self._entry(*pair, (*path, key), depth) for key, pair in pairs.items()}
        tag = node.tag.replace(_TAG, "!!")
        raise self._error(node, f"the tag {tag} is not allowed here; write a plain value")

    def _entry(self, start: yaml.Node, node: yaml.Node, path: KeyPath, depth: int) -> object:
        text = node.value if isinstance(node, yaml.ScalarNode) else None
        self._places.by_path[path] = Place(self._origin(start.start_mark.line), text)
        return self.value(node, path, depth + 1)

    def _text(self, node: yaml.ScalarNode) -> str:
        """JSON escapes an emoji as two surrogates, which PyYAML does not join."""
        text: str = node.value
        try:
            return text.encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeError:
            raise self._error(node, _BAD_ESCAPE) from None

    def _scalar(self, node: yaml.ScalarNode) -> object:
        if found := _BLANK_AROUND_VALUE.search(node.value):
            raise self._error(node, _blank_problem(found[0]))
        if _CURLY_QUOTES.fullmatch(node.value):
            raise self._error(node, "curly quotes would be part of the text; type straight ones")
        if _DASHED_NUMBER.fullmatch(node.value):
            raise self._error(node, "this number starts with a typeset dash; type a plain -")
        try:
            return read_scalar(node.value if node.style is None else self._text(node))
        except LimitExceeded as error:
            raise self._error(node, str(error)) from None

    def _pairs(self, node: yaml.MappingNode, path: KeyPath, depth: int) -> _Pairs:
        """A mapping's key and value nodes. Its own keys win, then those of its earliest merge."""
        own: _Pairs = {}
        for key_node, value_node in node.value:
            self._count(key_node, depth)
            key = self._key(key_node)
            if key in own:
                first = own[key][0].start_mark.line + 1
                fix = "merge several as in <<: [*a, *b]" if key == "<<" else "keep one"
                problem = f"{dotted((*path, key))} is set twice (first on line {first}); {fix}"
                raise self._error(key_node, problem)
            own[key] = (key_node, value_node)
        if "<<" not in own:
            return own
        _, merged = own.pop("<<")
        pairs: _Pairs = {}
        for source in reversed(merged.value) if isinstance(merged, yaml.SequenceNode) else [merged]:
            self._count(source, depth)
            if not isinstance(source, yaml.MappingNode):
                raise self._error(source, "<< takes a mapping or a list of them, as in <<: *name")
            pairs |= self._pairs(source, path, depth + 1)
        return pairs | own

    def _key(self, node: yaml.Node) -> str | int:
        if not isinstance(node, yaml.ScalarNode):
            raise self._error(node, "a key must be a single word, not a list or a mapping")
        value = self._scalar(node) if node.tag == _UNQUOTED else None
        return value if type(value) is int else self._text(node)

    def _count(self, node: yaml.Node, depth: int) -> None:
        try:
            self._size.add(node.value, depth)
        except LimitExceeded as error:
            raise self._error(node, str(error)) from None

    def _error(self, where: yaml.Node | int, problem: str) -> ConfigError:
        line = where if isinstance(where, int) else where.start_mark.line
        return ConfigError(f"{self._origin(line)}: {problem}")

    def _origin(self, line: int) -> str:
        return self._fixed_origin or f"{self._places.name}:{line + 1}"


def _blank_problem(character: str) -> str:
    name = unicodedata.name(character).lower()
    return f"this line has U+{ord(character):04X} ({name}); remove it, or type an ordinary space"


def _syntax_problem(error: yaml.MarkedYAMLError) -> str:
    """PyYAML's message, with the usual fix."""
    problem = str(error.problem)
    if "escape" in problem and "double-quoted" in str(error.context):
        return f"{problem}; {_BACKSLASHES}"
    if problem.startswith("found character"):
        return f"{problem}; remove it, or put the text in quotes"
    if error.context and error.context_mark:
        return f"{error.context} (line {error.context_mark.line + 1}), {problem}"
    if problem.startswith("mapping values"):
        return f"{problem}; check the indentation, and put text that holds ': ' in quotes"
    return problem
