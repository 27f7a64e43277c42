"""Commands that a test cannot run, checked as far as they can be. Paths are those of a clone."""

import importlib.metadata
import re

import gymreplay as gr
from support.doc_pages import ROOT

_PIP_FLAGS = r"-[ceUy]|--(constraint|editable|upgrade|yes|force-reinstall|no-deps)"
_WHEEL = rf"dist/gymreplay-{re.escape(gr.__version__)}-py3-none-any\.whl"
_THIS_PROJECT = rf"(?:\.|gymreplay|{_WHEEL})(?:\[(.*)\])?(?: @ git\+\S+)?"


def _make(arguments):
    """Its targets and variables are in the Makefile."""
    makefile = (ROOT / "Makefile").read_text()
    for word in arguments:
        name, is_variable, _ = word.partition("=")
        pattern = rf"\$\({name}\)" if is_variable else rf"^{re.escape(name)}:"
        assert re.search(pattern, makefile, re.MULTILINE), f"the Makefile has no {name}"


def _pip(arguments):
    """The extras and files exist, and any other package is one that the project names."""
    project = (ROOT / "pyproject.toml").read_text()
    extras = project.partition("[project.optional-dependencies]")[2].partition("\n[")[0]
    verb, *words = arguments
    assert verb in ("install", "uninstall"), f"the runner does not know pip {verb}"
    for word in words:
        if word.startswith("-"):
            assert re.fullmatch(_PIP_FLAGS, word), f"the runner does not know pip's {word}"
        elif ours := re.fullmatch(_THIS_PROJECT, word):
            for extra in ours[1].split(",") if ours[1] else ():
                assert f"\n{extra} = [" in extras, f"there is no extra {extra}"
        elif not (ROOT / word).is_file():
            name = re.escape(re.split(r"[\[<=>]", word)[0])
            known = project + (ROOT / "Makefile").read_text()
            assert re.search(rf'[" ]{name}[^\w-]', known), f"the project does not use {word}"


def _ray(arguments):
    """Ray has the subcommand and its flags."""
    [script] = importlib.metadata.entry_points(group="console_scripts", name="ray")
    command = importlib.import_module(script.module).cli
    words = arguments[: arguments.index("--")] if "--" in arguments else list(arguments)
    while hasattr(command, "commands"):
        assert words[0] in command.commands, f"ray has no command {words[0]}"
        command = command.commands[words.pop(0)]
    flags = {flag for parameter in command.params for flag in parameter.opts}
    for word in words:
        assert word[0] != "-" or word.partition("=")[0] in flags, f"ray has no flag {word}"


def _ssh(arguments):
    """It forwards the port on which the viewer listens."""
    from gymreplay._viewer.server import _PORTS

    assert arguments[:2] == ["-L", f"{_PORTS[0]}:localhost:{_PORTS[0]}"]


def check_python(arguments):
    """An example's file and config keys exist; so do a benchmark's module, flags and choices."""
    if arguments[0] == "-m":
        check_module(*arguments[1:])
    else:
        _check_example(*arguments)


def check_module(module, *words):
    is_ours = module.split(".")[0] in ("benchmarks", "tests")
    assert is_ours, f"the runner does not know python -m {module}"
    path = ROOT.joinpath(*module.split("."))
    file = path / "__main__.py" if path.is_dir() else path.with_suffix(".py")
    assert file.is_file(), f"there is no {module}"
    for word in words:
        if re.fullmatch(r"-*[a-z_-]+", word):
            is_named = re.search(rf"(?<![\w-]){word}\b", file.read_text())
            assert is_named, f"{module} does not take {word}"


def _check_example(script, *words):
    assert script.startswith("examples/"), f"no earlier block wrote {script}"
    assert (ROOT / script).is_file(), f"there is no {script}"
    if not words:
        return
    overrides = [word for word in words if "=" in word]
    files = [word for word in words if "=" not in word]
    config = ROOT / (files or re.findall(r'"(configs/\S+)"', (ROOT / script).read_text()))[0]
    # A config takes any key under `agent`, but the example reads only those that its file has.
    added = set(gr.read_config(config, *overrides)["agent"]) - set(gr.read_config(config)["agent"])
    assert not added, f"{config.name} has no agent.{added.pop()}"


CHECKS = {"make": _make, "pip": _pip, "ray": _ray, "ssh": _ssh}
