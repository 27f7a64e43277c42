"""The rules of docs/architecture.md: imports point one way, and private names stay private."""

import ast
import graphlib
import re
from collections import defaultdict
from pathlib import Path

import pytest

import gymreplay

ROOT = Path(__file__).parents[1]
TABLE = (
    (ROOT / "docs/architecture.md").read_text().partition("## Packages")[2].partition("\n## ")[0]
)
LAYERS = re.findall(r"^\| `(\w+)` \|", TABLE, re.MULTILINE)
NAMED_TUPLE_METHODS = {"_asdict", "_fields", "_make", "_replace"}


def read_modules():
    """The syntax tree of each module, by its name without the leading `gymreplay.`."""
    trees = {}
    for entry in (ROOT / "gymreplay").iterdir():
        for file in entry.rglob("*.py") if entry.is_dir() else entry.parent.glob(entry.name):
            parts = file.relative_to(entry.parent).with_suffix("").parts
            if file.suffix == ".py" and not parts[0].startswith("__"):
                trees[".".join(parts).removesuffix(".__init__")] = ast.parse(file.read_text())
    return trees


MODULES = read_modules()


def package_of(module):
    return module.partition(".")[0]


def imports_of(tree, modules):
    """Our modules that it imports anywhere: in functions and for type checkers too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        for name in names:
            package, _, name = name.partition(".")
            if package != "gymreplay":
                continue
            if not name:  # `import gymreplay as gr` stands for the buffer.
                name = "ReplayBuffer"
            if name in gymreplay.__all__ and name not in modules:
                name = getattr(gymreplay, name).__module__.removeprefix("gymreplay.")
            yield name if name in modules else name.rpartition(".")[0]


def upward_imports(modules, layers):
    return [
        f"{module} imports {other}"
        for module, tree in modules.items()
        for other in imports_of(tree, modules)
        if other and layers.index(package_of(other)) < layers.index(package_of(module))
    ]


def require_no_cycle(modules):
    graph = {module: set(imports_of(tree, modules)) for module, tree in modules.items()}
    graphlib.TopologicalSorter(graph).prepare()


def is_private(name):
    return name.startswith("_") and not name.startswith("__") and name not in NAMED_TUPLE_METHODS


def is_own(node):
    return ast.unparse(node.value) in ("self", "cls", "super()")


def private_names(tree):
    """Those that it gives its classes and objects."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_own(node):
            yield node.attr
        for member in node.body if isinstance(node, ast.ClassDef) else ():
            if isinstance(member, ast.FunctionDef | ast.AsyncFunctionDef):
                yield member.name
            targets = getattr(member, "targets", [getattr(member, "target", None)])
            yield from (target.id for target in targets if isinstance(target, ast.Name))


def private_accesses(modules):
    """Uses of another package's private attributes, and imports of another module's names.

    Types are not known here, so an attribute counts as a package's own if it defines that name.
    """
    homes = defaultdict(set)
    for module, tree in modules.items():
        for name in private_names(tree):
            homes[name].add(module)
    found = []
    for module, tree in modules.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("gymreplay."):
                names = [alias.name for alias in node.names if is_private(alias.name)]
                source = node.module.removeprefix("gymreplay.")
                found += [
                    f"{module}: {name}" for name in names if f"{source}.{name}" not in modules
                ]
            name = None
            if isinstance(node, ast.Attribute) and not is_own(node):
                name = node.attr
            elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
                name = getattr(node.args[1], "value", None)
            packages = {package_of(home) for home in homes[name]}
            if packages and is_private(name) and package_of(module) not in packages:
                found.append(f"{module}: {name}")
    return found


def test_the_table_has_every_package():
    assert {package_of(module) for module in MODULES} == set(LAYERS)


def test_imports_point_one_way():
    assert upward_imports(MODULES, LAYERS) == []


def test_no_files_import_each_other():
    require_no_cycle(MODULES)


def test_no_package_touches_anothers_private_attributes():
    assert private_accesses(MODULES) == []


def test_these_checks_find_what_they_look_for():
    sources = {
        "high.one": "from gymreplay.low.two import Two, _helper\nTwo()._secret\nx._replace()",
        "low.two": (
            "if TYPE_CHECKING:\n    from gymreplay.high.one import One\n"
            "class Two:\n    def __init__(self):\n        self._secret = 1"
        ),
    }
    modules = {name: ast.parse(source) for name, source in sources.items()}
    assert upward_imports(modules, ["high", "low"]) == ["low.two imports high.one"]
    assert private_accesses(modules) == ["high.one: _helper", "high.one: _secret"]
    with pytest.raises(graphlib.CycleError):
        require_no_cycle(modules)
