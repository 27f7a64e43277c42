"""Docstrings: every public name has one, the reference page shows it, and its examples run."""

import doctest
import importlib

import pytest
from support.doc_pages import ROOT
from support.doc_runner import run_doctest
from write_reference import MODULES, PAGE, own_docstring, public_members, public_names, reference


def module_name(file):
    parts = file.relative_to(ROOT).with_suffix("").parts
    inside = parts[1:] if parts[0] == "gymreplay" else parts
    return ".".join(("gymreplay", *inside)).removesuffix(".__init__")


SOURCES = {
    module_name(file): file
    for top in ("gymreplay", "wrappers", "configs")
    for file in sorted((ROOT / top).rglob("*.py"))
}


def test_the_reference_is_current():
    assert PAGE.read_text(encoding="utf-8") == reference(), (
        "run: python tests/docs/write_reference.py"
    )


def test_the_reference_covers_every_public_module():
    public = {name for name in SOURCES if "._" not in name}
    assert public - {"gymreplay.configs"} == set(MODULES)  # That one only holds the YAML files.


@pytest.mark.parametrize("module", MODULES)
def test_every_public_name_has_a_docstring(module):
    named = {module: importlib.import_module(module)}
    for name, value in public_names(module).items():
        named[name] = value
        named |= {f"{name}.{part}": member for part, member in public_members(value).items()}
    assert [name for name, value in named.items() if not own_docstring(value)] == []


@pytest.mark.parametrize(
    "module", [name for name, file in SOURCES.items() if ">>> " in file.read_text("utf-8")]
)
def test_docstring_examples_run(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tests = doctest.DocTestFinder().find(importlib.import_module(module))
    assert sum(len(test.examples) for test in tests) == SOURCES[module].read_text().count(">>> ")
    for test in tests:
        run_doctest(test)
