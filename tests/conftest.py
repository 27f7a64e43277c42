"""Settings and fixtures for all tests."""

import gc
import importlib.util
import os
import sys

import pytest

# Parallel test processes already fill the cores, and OpenMP's idle threads would spin on them.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_finish():
    """Keeps torch and the other imported packages out of later garbage collections."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _no_waiting_for_the_disk():
    """Only a power cut could tell the difference. Tests of failed syncs patch `fsync` again."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", os.fstat)  # Still refuses a closed descriptor.
        yield


def pytest_runtest_setup(item):
    """Tests marked `gl` skip where nothing can render, unless GYMREPLAY_REQUIRE_GL is set."""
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


def pytest_generate_tests(metafunc):
    """Runs a test on every device, unless it lists its own. Only such tests import torch here."""
    marks = metafunc.definition.iter_markers("parametrize")
    if "device" in metafunc.fixturenames and not any("device" in mark.args[0] for mark in marks):
        from support.pretend_device import DEVICES

        metafunc.parametrize("device", DEVICES, indirect=True)


@pytest.fixture
def device(request):
    """A `torch.device`: pretend CUDA, pretend MPS, and each real one that this machine has."""
    from support.pretend_device import using

    with using(request.param) as device:
        yield device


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
