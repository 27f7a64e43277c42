"""Tests marked `gl` skip where nothing can render, unless GYMREPLAY_REQUIRE_GL is set."""

import importlib.util
import os
import sys

import pytest


def pytest_runtest_setup(item):
    if item.get_closest_marker("gl") is None or os.environ.get("GYMREPLAY_REQUIRE_GL"):
        return
    if importlib.util.find_spec("dm_control") is None:
        pytest.skip("the dmc extra is not installed")
    from gymreplay import MissingExtra
    from gymreplay.wrappers._gl import choose_backend

    try:
        choose_backend(needed=True)
    except MissingExtra as error:
        pytest.skip(str(error))


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `gymreplay ARGUMENTS` in this process, and returns its exit status and output."""
    from gymreplay._cli import main

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["gymreplay", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, "".join(capsys.readouterr())

    return run
