"""Builds the project and installs its wheel outside the checkout, with no network."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]


def run(*command, cwd=None, status=0):
    done = subprocess.run(command, cwd=cwd, env=environment(), capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def environment():
    """Ours, less what could lead back to the checkout."""
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def copy_project(target):
    """A build writes beside its source, and would trust the file list that an earlier one left."""

    def left_out(folder, names):
        if Path(folder) != ROOT:
            return ["__pycache__"]
        made = ("build", "dist", "runs", "gymreplay.egg-info")
        return [name for name in names if name.startswith(".") or name in made]

    shutil.copytree(ROOT, target, symlinks=True, ignore=left_out)


class Install:
    """A new venv with the wheel, pytest and what those two require, but none of the extras."""

    def __init__(self, folder, wheel):
        venv.create(folder, symlinks=os.name != "nt")
        paths = sysconfig.get_paths(vars={"base": folder})
        self.python = Path(paths["scripts"], "python")
        self.command = Path(paths["scripts"], "gymreplay")
        self._site = Path(paths["purelib"])
        options = ["--no-deps", "--no-index", "--no-compile"]
        run(sys.executable, "-m", "pip", "--python", self.python, "install", *options, wheel)
        (installed,) = metadata.distributions(path=[str(self._site)])
        self._linked = set()
        self._link([*installed.requires, "pytest"])
        self._copy_kernels()

    def _link(self, requirements, extras=()):
        """Links to the running environment's packages. Putting all of it on the path would hide
        a dependency that is not declared."""
        for requirement in map(Requirement, requirements):
            marker = requirement.marker
            is_needed = not marker or any(marker.evaluate({"extra": e}) for e in ("", *extras))
            key = (requirement.name, *sorted(requirement.extras))
            if not is_needed or key in self._linked:
                continue
            self._linked.add(key)
            package = _distribution(requirement.name)
            for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
                if not (self._site / name).exists():
                    (self._site / name).symlink_to(package.locate_file(name))
            self._link(package.requires or [], requirement.extras)

    def _copy_kernels(self):
        """Saves compiling again. numba uses a cached kernel only if its source is the same."""
        for cache in (ROOT / "gymreplay").glob("_*/**/__pycache__"):
            target = self._site / cache.relative_to(ROOT)
            # Indexes first: another test may be adding a kernel, and numba skips a missing one.
            for file in [*cache.glob("*.nbi"), *cache.glob("*.nbc")]:
                target.mkdir(parents=True, exist_ok=True)
                shutil.copy(file, target)


def _distribution(name):
    try:
        return metadata.distribution(name)
    except metadata.PackageNotFoundError:
        if name != "opencv-python":
            raise
        return metadata.distribution("opencv-python-headless")  # as `make opencv` leaves it
