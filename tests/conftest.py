"""Tests marked `gl` skip where nothing can render, unless GYMREPLAY_REQUIRE_GL is set."""

import os

import pytest


def pytest_runtest_setup(item):
    if item.get_closest_marker("gl") is None or os.environ.get("GYMREPLAY_REQUIRE_GL"):
        return
    from gymreplay import MissingExtra
    from gymreplay.wrappers._gl import choose_backend

    try:
        choose_backend(needed=True)
    except MissingExtra as error:
        pytest.skip(str(error))
