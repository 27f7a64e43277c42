"""The sdist, the wheel that is built from it, and the commands as its user runs them."""

import json
import re
import subprocess
import sys
import tarfile
import urllib.request
import zipfile

import pyarrow.parquet as pq
import pytest
from support.wheel_install import Install, copy_project, environment, run

OWN_WRAPPERS = """
import gymnasium as gym

class Seven(gym.RewardWrapper):
    def reward(self, reward):
        return 7.0
"""


def files_in(folder, *patterns):
    found = (path for pattern in patterns for path in folder.glob(pattern))
    return {path.relative_to(folder).as_posix() for path in found if path.is_file()}


def check_contents(source, sdist, wheel):
    with tarfile.open(sdist) as archive:
        in_sdist = {file.name.partition("/")[2] for file in archive if not file.isdir()}
    package = files_in(source, "gymreplay/**/*")
    package -= files_in(source, "gymreplay/wrappers/**/*", "gymreplay/configs/**/*")
    beside = ("benchmarks", "configs", "docs", "examples", "tests", "wrappers")
    needed = files_in(source, *(f"{folder}/**/*" for folder in beside))
    needed |= {"CONTRIBUTING.md", "LICENSE", "Makefile", "README.md"}
    needed |= {"constraints.txt", "pyproject.toml"}
    assert (package | needed) - in_sdist == set()
    assert {name for name in in_sdist if name.startswith("gymreplay/")} == package

    with zipfile.ZipFile(wheel) as archive:
        in_wheel = {name for name in archive.namelist() if ".dist-info/" not in name}
    moved = files_in(source, "wrappers/**/*.py", "configs/*.py", "configs/*.yaml")
    assert in_wheel == package | {f"gymreplay/{name}" for name in moved}
    for name in ("py.typed", "_viewer/static/index.html", "configs/pong.yaml"):
        assert f"gymreplay/{name}" in in_wheel


def check_recording(install, project):
    """A shipped config with the user's wrapper, which the workers must find too."""
    overrides = ['wrappers=["wrappers:Seven"]', "run.steps=200", "run.workers=2"]
    run(install.command, "record", "cartpole", *overrides, cwd=project)
    rows = pq.read_table(sorted(project.glob("runs/cartpole/part-*/*.parquet")))
    assert rows["reward"].to_pylist().count(7.0) == 200


def check_viewer(install, project):
    """With `-m`, the user's folder comes first on the path."""
    command = [install.python, "-m", "gymreplay", "view", "runs/cartpole", "--port=0"]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen(
        [*command, "--no-browser"], cwd=project, env=environment(), stdout=subprocess.PIPE
    ) as server:
        try:
            (url,) = re.findall(r"http://\S+", server.stdout.readline().decode())

            def fetch(route):
                with opener.open(url + route, timeout=60) as response:
                    return response.read().decode()

            linked = re.findall(r'(?:src|href)="/?([\w.]+)"', fetch(""))
            assert {"main.js", "style.css"} <= set(linked)
            assert all(map(fetch, {*linked, "plotly.js"}))
            assert json.loads(fetch("api/overview"))["steps"] == 200
        finally:
            server.terminate()


def check_missing_extra(install, project):
    (line,) = run(install.command, "record", "pong", cwd=project, status=2).stderr.splitlines()
    assert re.search(r'atari extra, run: pip install "ale-py>=[\d.]+"$', line)


def check_tests_of(sdist, install, folder):
    """One file stands for all, since check_contents has found the others."""
    with tarfile.open(sdist) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)
    (unpacked,) = folder.iterdir()
    run(install.python, "-I", "-m", "pytest", "tests/fixtures", cwd=unpacked)


# One test, because each process of pytest-xdist would build a fixture again.
@pytest.mark.slow
def test_the_wheel_works_in_a_project_with_its_own_wrappers_and_configs(tmp_path):
    source, dist, project = tmp_path / "source", tmp_path / "dist", tmp_path / "project"
    copy_project(source)
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", dist, source)
    (sdist,), (wheel,) = dist.glob("*.tar.gz"), dist.glob("*.whl")
    check_contents(source, sdist, wheel)

    (project / "configs").mkdir(parents=True)
    (project / "configs/__init__.py").write_text("raise AssertionError('the wrong configs')")
    (project / "configs/cartpole.yaml").write_text("not: gymreplay's")
    (project / "wrappers.py").write_text(OWN_WRAPPERS)
    install = Install(tmp_path / "venv", wheel)
    check_recording(install, project)
    check_viewer(install, project)
    check_missing_extra(install, project)
    check_tests_of(sdist, install, tmp_path / "unpacked")
