"""Each room imports only those below it in the table of docs/architecture.md."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
TABLE = (ROOT / "docs/architecture.md").read_text().partition("## Rooms")[2].partition("\n## ")[0]
ROOMS = re.findall(r"^\| `(\w+)` \|", TABLE, re.MULTILINE)


def imported(node):
    """Modules of ours, also those imported inside functions; not those for type checkers."""
    if isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test):
        return
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    if isinstance(node, ast.ImportFrom):
        assert node.level == 0
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    for child in ast.iter_child_nodes(node):
        yield from imported(child)


def rank(name):
    """Single files beside the rooms are below them all. A public name stands for the buffer."""
    if name in ROOMS:
        return ROOMS.index(name)
    return len(ROOMS) if name.startswith("_") else ROOMS.index("_buffer")


def test_the_table_has_every_room():
    folders = {each.parent.name for each in (ROOT / "gymreplay").glob("*/__init__.py")}
    assert folders == set(ROOMS)


def test_imports_point_one_way():
    package = ROOT / "gymreplay"
    files = [(room, file) for room in ROOMS for file in (package / room).rglob("*.py")]
    files += [(file.stem, file) for file in package.glob("_[a-z]*.py")]
    upward = [
        f"{room}/{file.name} imports {name}"
        for room, file in files
        for name in imported(ast.parse(file.read_text()))
        if name.split(".")[0] == "gymreplay" and rank(f"{name}.".split(".")[1]) < rank(room)
    ]
    assert upward == []
