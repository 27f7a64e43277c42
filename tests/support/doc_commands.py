"""Runs a page's command lines, `gymreplay` in this process. Each must exit with 0.

There are three exceptions, and a program that is not named here fails.

1. What installs, trains, benchmarks or needs another machine is only checked: see `doc_checks`.
2. So is a `gymreplay` command with a remote URI or a Ray engine: its flags and config are read.
3. A long recording is run for fewer steps: see `_is_long`.
"""

import _thread
import contextlib
import glob
import io
import json
import re
import shlex
import subprocess
import sys
import threading
import urllib.request
from pathlib import Path

import pytest
import typer

import gymreplay as gr
from gymreplay._cli import app, main
from support.doc_checks import CHECKS, check_module, check_python

REMOTE_URI = r"\b(?!(?:memory|file)://)[a-z][a-z0-9]*://"
_TOOLS = ("cat", "cp", "echo", "head", "ls", "mkdir", "mv")
PROGRAMS = ("gymreplay", "python", "python3", *CHECKS, *_TOOLS)
_FEWER_STEPS = 20


def run_line(line):
    """What a terminal would show, or None if the line was only checked, or was shortened."""
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    words = list(lexer)
    if not words:
        return ""
    target = None
    if words[-2:-1] == [">"]:
        *words, _, target = words
    operators = [word for word in words if set(word) <= set(lexer.punctuation_chars)]
    assert not operators, f"the runner does not know the shell's {operators[0]}"
    result = _run([match for word in words for match in _expand(word, line)])
    if result is None:
        return None
    output, shown = result
    if target is None:
        return shown
    Path(target).write_text(output)
    return ""


def _expand(word, line):
    is_pattern = "*" in word and word in line.split()  # Quotes would stand in the line.
    return (is_pattern and sorted(glob.glob(word))) or [word]


def _run(words):
    program, *arguments = words
    if words[:3] == ["PYTHONPATH=tests", "python", "-m"]:  # A sweep, too long for the suite.
        return check_module(f"tests.{words[3]}", *words[4:])
    assert program in PROGRAMS, f"the runner does not know the program {program}"
    if program == "gymreplay":
        return _run_gymreplay(arguments)
    if program.startswith("python"):
        if arguments[:2] == ["-m", "gymreplay"]:
            return _run_gymreplay(arguments[2:])
        if arguments[0] != "-c" and not Path(arguments[0]).is_file():
            return check_python(arguments)
        words = [sys.executable, *arguments]
    elif program in CHECKS:
        CHECKS[program](arguments)
        if program == "ray" and "--" in arguments:  # The command of a job.
            _run(arguments[arguments.index("--") + 1 :])
        return None
    done = subprocess.run(words, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout, done.stdout + done.stderr


def _run_gymreplay(arguments):
    is_remote = re.search(REMOTE_URI, " ".join(arguments))
    config = None
    if is_remote or (arguments[0] == "record" and "--help" not in arguments):
        given = _parse(arguments)
        if arguments[0] == "record":
            config = gr.read_config(given["config"], *given["overrides"] or ())
            is_remote = re.match(REMOTE_URI, config["output"] or "")
    if is_remote or (config and config["run"]["engine"] == "ray"):
        return None
    if config and _is_long(config):
        kept = [word for word in arguments if not word.startswith("run.episodes=")]
        gymreplay([*kept, f"run.steps={_FEWER_STEPS}"])
        return None
    return _view(arguments) if arguments[0] == "view" else gymreplay(arguments)


def _is_long(config):
    """Over 20,000 steps or 100 episodes; with a preset's frames, over 400 steps or any episodes."""
    steps, episodes = (400, 0) if config["env"]["preset"] in ("atari", "dmc") else (20_000, 100)
    return (config["run"]["steps"] or 0) > steps or (config["run"]["episodes"] or 0) > episodes


def _parse(arguments):
    name, *rest = arguments
    return typer.main.get_command(app).commands[name].make_context(name, rest).params


class _Stream(io.StringIO):
    """Keeps what is written, and shows it on a terminal that it shares with another stream."""

    def __init__(self, terminal):
        super().__init__()
        self._terminal = terminal

    def write(self, text):
        self._terminal.write(text)
        return super().write(text)


def gymreplay(arguments, terminal=None):
    """Its standard output, and all that it printed."""
    terminal = terminal or io.StringIO()
    output, errors = _Stream(terminal), _Stream(terminal)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["gymreplay", *arguments])
        redirected = contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors)
        with redirected[0], redirected[1], pytest.raises(SystemExit) as stop:
            main()
    status = stop.value.code
    assert not status, f"`{shlex.join(arguments)}` exits with {status}: {terminal.getvalue()}"
    return output.getvalue(), terminal.getvalue()


def _view(arguments):
    """Starts the viewer, fetches its page and its totals, and presses Ctrl-C."""
    terminal, has_ended, fetched = io.StringIO(), threading.Event(), []
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def visit():
        while not (url := re.search(r"http://\S+/", terminal.getvalue())):
            if has_ended.wait(0.02):
                return
        try:
            for route in ("", "api/overview"):
                with opener.open(url[0] + route, timeout=120) as response:
                    fetched.append(response.read())
        finally:
            if not has_ended.is_set():
                _thread.interrupt_main()

    visitor = threading.Thread(target=visit)
    visitor.start()
    try:
        local = ["--host", "127.0.0.1", "--port", "0", "--no-browser"]
        printed = gymreplay([*arguments, *local], terminal)
    finally:
        has_ended.set()
        visitor.join()
    assert len(fetched) == 2, "the viewer did not answer"
    assert b"<title>" in fetched[0]
    assert json.loads(fetched[1])
    return printed
