"""YAML text to plain data, with the line of every key. Nothing in a document is ever run."""

from pathlib import Path
from typing import Any

import yaml

from gymreplay._config.characters import BLANK_BEFORE_VALUE, blank_problem, decode, pasting_problem
from gymreplay._config.limits import (
    MAX_BYTES,
    MAX_DEPTH,
    MAX_VALUES,
    TOO_DEEP,
    TOO_MANY,
    Allowance,
    LimitPassed,
)
from gymreplay._config.scalars import read_scalar
from gymreplay._config.source_locations import KeyPath, Place, Places, dotted
from gymreplay._errors import ConfigError

_TAG = "tag:yaml.org,2002:"
_UNQUOTED = "!unquoted"
_SCALAR_TAGS = {_UNQUOTED, _TAG + "int", _TAG + "float", _TAG + "bool", _TAG + "null"}
_LIST_TAGS = {_TAG + "seq", _TAG + "python/tuple"}  # yaml.dump writes tuples with the second
_BACKSLASHES = "put text that has backslashes, such as a Windows path, in single quotes"

_Pairs = dict[str | int, tuple[yaml.Node, yaml.Node]]


def read_file(path: Path, name: str, allowance: Allowance) -> tuple[Any, Places]:
    """The data in a YAML file. Errors call the file `name`."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{name}: cannot be read: {error.strerror}") from error
    if len(content) > MAX_BYTES:
        raise ConfigError(f"{name}: a config can be at most {MAX_BYTES // 1024} KiB; is this one?")
    places = Places(name, path.absolute().parent)
    return _Reader(places, allowance).read(decode(content, name), ()), places


def read_value(text: str, path: KeyPath, places: Places, origin: str, allowance: Allowance) -> Any:
    """The data in a value that was typed outside the file; its keys are added to `places`."""
    places.by_path[path] = Place(origin, text)
    reader = _Reader(places, allowance, origin)
    # A shell has already taken its quotes off, so "runs/a #1" and "a: b" are just text.
    if not text.startswith(("[", "{", '"', "'")):
        start = yaml.Mark(origin, 0, 0, 0, None, 0)
        return reader.value(yaml.ScalarNode(_UNQUOTED, text, start), path, len(path))
    return reader.read(text, path)


class _Composer(yaml.SafeLoader):
    """PyYAML's parser, with bounded work and with unquoted scalars left for us to read."""

    depth = nodes = 0

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is yaml.ScalarNode and implicit[0]:
            return _UNQUOTED
        return super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth, self.nodes = self.depth + 1, self.nodes + 1
        if self.depth > MAX_DEPTH or self.nodes > MAX_VALUES:
            problem = TOO_DEEP if self.depth > MAX_DEPTH else TOO_MANY
            start = self.peek_event().start_mark  # type: ignore[no-untyped-call]
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=start)
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def fetch_flow_collection_start(self, TokenClass: Any) -> None:  # noqa: N803
        """The scanner runs ahead of `compose_node`, and slows down with each open bracket."""
        if self.flow_level >= MAX_DEPTH:
            raise self._refusal(TOO_DEEP)
        super().fetch_flow_collection_start(TokenClass)

    def scan_flow_scalar(self, style: Any) -> Any:
        """JSON writes a rare character as two escapes, which PyYAML leaves apart."""
        try:
            token = super().scan_flow_scalar(style)
            token.value = token.value.encode("utf-16", "surrogatepass").decode("utf-16")
        except (ValueError, OverflowError):
            raise self._refusal(f"this is no Unicode character; {_BACKSLASHES}") from None
        return token

    def scan_yaml_directive_number(self, start_mark: Any) -> Any:
        try:
            return super().scan_yaml_directive_number(start_mark)
        except ValueError:  # too many digits for int()
            raise self._refusal("this is no version of YAML; remove the line") from None

    def scan_to_next_token(self) -> None:
        """Skip tabs wherever YAML allows them: PyYAML allows none."""
        super().scan_to_next_token()
        while self.buffer[self.pointer] == "\t":
            start = self.pointer
            while start and self.buffer[start - 1] == " ":
                start -= 1
            indents = self.pointer - start == self.column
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

    def __init__(self, places: Places, allowance: Allowance, origin: str | None = None) -> None:
        self._places = places
        self._allowance = allowance
        self._fixed_origin = origin

    def read(self, text: str, path: KeyPath) -> Any:
        if found := BLANK_BEFORE_VALUE.search(text):
            origin = self._origin(text.count("\n", 0, found.end()))
            raise ConfigError(f"{origin}: {blank_problem(found[1])}")
        try:
            node = yaml.compose(text, Loader=_Composer)
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error) from error
        except yaml.reader.ReaderError as error:
            origin = self._origin(text.count("\n", 0, error.position))
            raise ConfigError(f"{origin}: remove the character U+{error.character:04X}") from error
        return None if node is None else self.value(node, path, len(path))

    def value(self, node: yaml.Node, path: KeyPath, depth: int) -> Any:
        self._count(node, depth)
        if node.tag in _SCALAR_TAGS and isinstance(node, yaml.ScalarNode):
            return self._scalar(node)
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
        return self.value(node, path, depth + 1)

    def _scalar(self, node: yaml.ScalarNode) -> object:
        if problem := pasting_problem(node.value):
            raise self._error(node, problem)
        try:
            return read_scalar(node.value)
        except LimitPassed as error:
            raise self._error(node, str(error)) from None

    def _pairs(self, node: yaml.MappingNode, path: KeyPath, depth: int) -> _Pairs:
        """A mapping's key and value nodes: its own win, then those of its earliest merge."""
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
        text: str = node.value
        value = self._scalar(node) if node.tag == _UNQUOTED else text
        return value if type(value) is int else text

    def _count(self, node: yaml.Node, depth: int) -> None:
        try:
            self._allowance.spend(node.value, depth)
        except LimitPassed as error:
            raise self._error(node, str(error)) from None

    def _syntax_error(self, error: yaml.MarkedYAMLError) -> ConfigError:
        problem = str(error.problem)
        if "escape" in problem and "double-quoted" in str(error.context):
            problem += f"; {_BACKSLASHES}"
        elif problem.startswith("found character"):
            problem += "; remove it, or put the text in quotes"
        elif error.context and error.context_mark:
            problem = f"{error.context} (line {error.context_mark.line + 1}), {problem}"
        elif problem.startswith("mapping values"):
            problem += "; check the indentation, and put text that holds ': ' in quotes"
        line = error.problem_mark.line if error.problem_mark else 0
        return ConfigError(f"{self._origin(line)}: {problem}")

    def _error(self, node: yaml.Node, problem: str) -> ConfigError:
        return ConfigError(f"{self._origin(node.start_mark.line)}: {problem}")

    def _origin(self, line: int) -> str:
        return self._fixed_origin or f"{self._places.name}:{line + 1}"
