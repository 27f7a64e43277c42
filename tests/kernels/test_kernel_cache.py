"""Where kernels are kept when the install cannot be written to."""

import errno
import importlib.util
import sys

import numba
import pytest

MODULE = """
from gymreplay._kernels.jit import kernel

@kernel
def double(number):
    return 2 * number
"""


def imported(folder, monkeypatch):
    (folder / "doubling.py").write_text(MODULE)
    spec = importlib.util.spec_from_file_location("doubling", folder / "doubling.py")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "doubling", module)
    spec.loader.exec_module(module)
    return module


def test_a_kernel_runs_when_its_cache_is_on_a_full_disk(tmp_path, monkeypatch):
    refused = []

    def refuse(_, file):
        refused.append(file)
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("numba.core.caching.IndexDataCacheFile._open_for_write", refuse)
    assert imported(tmp_path, monkeypatch).double(21) == 42
    assert refused


@pytest.mark.skipif(sys.platform != "linux", reason="XDG_CACHE_HOME is Linux's")
@pytest.mark.parametrize("has_home", [True, False])
def test_a_read_only_install_uses_the_home_folder_or_no_cache(has_home, tmp_path, monkeypatch):
    # Root ignores modes, but nobody can make a folder where there is a file.
    (tmp_path / "__pycache__").touch()
    if not has_home:
        (tmp_path / "home").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    assert imported(tmp_path, monkeypatch).double(21) == 42
    assert len(list(tmp_path.glob("home/numba/*/*.nbc"))) == has_home


INLINED = """
from gymreplay._kernels.jit import inlined

FACTOR = {factor}

@inlined
def scaled(number):
    return FACTOR * number {operator} 1
"""
CALLER = """
from gymreplay._kernels.jit import kernel
from scaling import scaled

@kernel
def run(number):
    return scaled(number)
"""


def test_a_kernel_is_compiled_again_when_another_file_that_it_inlines_changes(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "caller.py").write_text(CALLER)
    results = []
    for factor, operator in [(2, "+"), (3, "+"), (3, "-"), (2, "+")]:
        (tmp_path / "scaling.py").write_text(INLINED.format(factor=factor, operator=operator))
        importlib.invalidate_caches()
        results.append(importlib.import_module("caller").run(10))
        del sys.modules["caller"], sys.modules["scaling"]
    assert results == [21, 31, 29, 21]
    assert len(list(tmp_path.glob("__pycache__/*.nbc"))) == 3  # The last run used the cache.
