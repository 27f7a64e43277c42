"""YAML text to plain data, with the line of every key. Nothing in a document is ever run."""

import codecs
import re
from pathlib import Path
from typing import Any

import yaml

from gymreplay._errors import ConfigError
from gymreplay._runs.places import KeyPath, Place, Places, dotted
from gymreplay._runs.scalars import read_scalar

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 50_000  # counted after aliases are expanded

_TAG = "tag:yaml.org,2002:"
_UNQUOTED = "!unquoted"
_SCALAR_TAGS = {_UNQUOTED, _TAG + "int", _TAG + "float", _TAG + "bool", _TAG + "null"}
_LIST_TAGS = {_TAG + "seq", _TAG + "python/tuple"}  # yaml.dump writes tuples with the second
_TOO_DEEP = f"the settings nest more than {MAX_DEPTH} deep, or an alias contains itself"

# Text pasted from a web page has these in place of spaces; YAML takes them for letters.
_NO_BREAK_SPACE = re.compile(r"^[ -]*(?:[\w.]+:? *)?\u00a0", re.MULTILINE)

# UTF-32 comes first: its little-endian mark begins with that of UTF-16.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_file(path: Path, name: str) -> tuple[Any, Places]:
    """The data in a YAML file. Errors call the file `name`."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{name}: cannot be read: {error.strerror}") from error
    if len(content) > MAX_BYTES:
        raise ConfigError(f"{name}: a config can be at most {MAX_BYTES // 1024} KiB; is this one?")
    places = Places(name, path.absolute().parent)
    return _Reader(places).read(_decode(content, name), ()), places


def read_value(text: str, path: KeyPath, places: Places, origin: str) -> Any:
    """The data in a value that was typed outside the file; its keys are added to `places`."""
    places.by_path[path] = Place(origin, text)
    # A shell has already taken its quotes off, so "runs/a #1" and "a: b" are just text.
    if not text.startswith(("[", "{", '"', "'")):
        return read_scalar(text)
    return _Reader(places, origin).read(text, path)


def _decode(content: bytes, name: str) -> str:
    marked = (name for mark, name in _BYTE_ORDER_MARKS.items() if content.startswith(mark))
    unmarked = "utf-8-sig"
    if b"\0" in content[:2]:
        unmarked = "utf-16-be" if content[0] == 0 else "utf-16-le"
    try:
        return content.decode(next(marked, unmarked))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{name}:{line}: this is not UTF-8 text; save it as UTF-8") from error


class _Composer(yaml.SafeLoader):
    """PyYAML's parser, with bounded nesting and with unquoted scalars left for us to read."""

    depth = 0

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is yaml.ScalarNode and implicit[0]:
            return _UNQUOTED
        return super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise self._refusal(_TOO_DEEP)
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def scan_to_next_token(self) -> None:
        """Skip tabs wherever YAML allows them: PyYAML allows none."""
        super().scan_to_next_token()
        while self.buffer[self.pointer] == "\t":
            indents = not self.buffer[self.pointer - self.column : self.pointer].strip()
            while self.buffer[self.pointer] in " \t":
                self.forward()
            if indents and not self.flow_level and self.buffer[self.pointer] not in "#\r\n\0":
                raise self._refusal("this line is indented with a tab; YAML needs spaces")
            super().scan_to_next_token()

    def _refusal(self, problem: str) -> yaml.MarkedYAMLError:
        mark = self.get_mark()
        return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


class _Reader:
    """Turns one text's nodes into data, and notes each key's place."""

    def __init__(self, places: Places, origin: str | None = None) -> None:
        self._places = places
        self._fixed_origin = origin
        self._values = 0

    def read(self, text: str, path: KeyPath) -> Any:
        if found := _NO_BREAK_SPACE.search(text):
            origin = self._origin(text.count("\n", 0, found.end()))
            raise ConfigError(f"{origin}: this line has a no-break space; type an ordinary one")
        try:
            node = yaml.compose(text, Loader=_Composer)
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error) from error
        except yaml.reader.ReaderError as error:
            origin = self._origin(text.count("\n", 0, error.position))
            raise ConfigError(f"{origin}: remove the character U+{error.character:04X}") from error
        return None if node is None else self._value(node, path, depth=0)

    def _value(self, node: yaml.Node, path: KeyPath, depth: int) -> Any:
        self._count(node, depth)
        if node.tag in _SCALAR_TAGS and isinstance(node, yaml.ScalarNode):
            return read_scalar(node.value)
        if node.tag == _TAG + "str" and isinstance(node, yaml.ScalarNode):
            return node.value
        if node.tag in _LIST_TAGS and isinstance(node, yaml.SequenceNode):
            return [
                self._entry(item, item, (*path, index), depth)
                for index, item in enumerate(node.value)
            ]
        if node.tag == _TAG + "map" and isinstance(node, yaml.MappingNode):
            return {
                key: self._entry(key_node, value_node, (*path, key), depth)
                for key, (key_node, value_node) in self._pairs(node, path, depth).items()
            }
        tag = node.tag.replace(_TAG, "!!")
        raise self._error(node, f"the tag {tag} is not allowed here; write a plain value")

    def _entry(self, start: yaml.Node, node: yaml.Node, path: KeyPath, depth: int) -> Any:
        text = node.value if isinstance(node, yaml.ScalarNode) else None
        self._places.by_path[path] = Place(self._origin(start.start_mark.line), text)
        return self._value(node, path, depth + 1)

    def _pairs(
        self, node: yaml.MappingNode, path: KeyPath, depth: int
    ) -> dict[str | int, tuple[yaml.Node, yaml.Node]]:
        """A mapping's key and value nodes: its own win, then those of its earliest merge."""
        own: dict[str | int, tuple[yaml.Node, yaml.Node]] = {}
        for key_node, value_node in node.value:
            self._count(key_node, depth)
            key = self._key(key_node)
            if key in own:
                first = own[key][0].start_mark.line + 1
                problem = f"{dotted((*path, key))} is set twice (first on line {first}); keep one"
                raise self._error(key_node, problem)
            own[key] = (key_node, value_node)
        if "<<" not in own:
            return own
        _, merged = own.pop("<<")
        for source in merged.value if isinstance(merged, yaml.SequenceNode) else [merged]:
            self._count(source, depth)
            if not isinstance(source, yaml.MappingNode):
                raise self._error(source, "<< takes a mapping or a list of them, as in <<: *name")
            own = {**self._pairs(source, path, depth + 1), **own}
        return own

    def _key(self, node: yaml.Node) -> str | int:
        if not isinstance(node, yaml.ScalarNode):
            raise self._error(node, "a key must be a single word, not a list or a mapping")
        text: str = node.value
        value = read_scalar(text) if node.tag == _UNQUOTED else text
        return value if type(value) is int else text

    def _count(self, node: yaml.Node, depth: int) -> None:
        self._values += 1
        if depth > MAX_DEPTH:
            raise self._error(node, _TOO_DEEP)
        if self._values > MAX_VALUES:
            raise self._error(node, f"with aliases expanded there are over {MAX_VALUES:,} values")

    def _syntax_error(self, error: yaml.MarkedYAMLError) -> ConfigError:
        problem = str(error.problem)
        if error.context and error.context_mark:
            problem = f"{error.context} (line {error.context_mark.line + 1}), {problem}"
        elif problem.startswith("mapping values"):
            problem += "; check the indentation, and put text that holds ': ' in quotes"
        line = error.problem_mark.line if error.problem_mark else 0
        return ConfigError(f"{self._origin(line)}: {problem}")

    def _error(self, node: yaml.Node, problem: str) -> ConfigError:
        return ConfigError(f"{self._origin(node.start_mark.line)}: {problem}")

    def _origin(self, line: int) -> str:
        return self._fixed_origin or f"{self._places.name}:{line + 1}"
