"""Where kernels are kept when the install cannot be written to."""

import importlib.util
import sys

import numba
import pytest

MODULE = """
from gymreplay._kernels.compiling import kernel

@kernel
def double(number):
    return 2 * number
"""


@pytest.mark.skipif(sys.platform != "linux", reason="XDG_CACHE_HOME is Linux's")
@pytest.mark.parametrize("has_home", [True, False])
def test_a_read_only_install_uses_the_home_folder_or_no_cache(has_home, tmp_path, monkeypatch):
    # Root ignores modes, but nobody can make a folder where there is a file.
    (tmp_path / "__pycache__").touch()
    if not has_home:
        (tmp_path / "home").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    (tmp_path / "doubling.py").write_text(MODULE)
    spec = importlib.util.spec_from_file_location("doubling", tmp_path / "doubling.py")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "doubling", module)
    spec.loader.exec_module(module)

    assert module.double(21) == 42
    assert len(list(tmp_path.glob("home/numba/*/*.nbc"))) == has_home
