"""What an install contains, and the example that users run first."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_every_package_is_listed_for_the_wheel():
    listed = re.findall(r'^    "(gymreplay[\w.]*)",$', (ROOT / "pyproject.toml").read_text(), re.M)
    folders = {
        path.parent.relative_to(ROOT)
        for top in ("gymreplay", "wrappers", "configs")
        for path in (ROOT / top).rglob("*.py")
    }
    names = {".".join(folder.parts).removeprefix("gymreplay").lstrip(".") for folder in folders}
    assert set(listed) == {f"gymreplay.{name}".rstrip(".") for name in names}


def test_the_quickstart_runs(tmp_path):
    script = ROOT / "examples" / "quickstart.py"
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Transitions: (32, 4, 84, 84) torch.uint8" in done.stdout
    assert "The loaded frames are the same: True" in done.stdout
