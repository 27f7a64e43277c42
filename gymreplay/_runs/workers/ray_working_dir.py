"""Uploads the user's code, as Ray's working_dir, to nodes that share no disk with this one."""

import dataclasses
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from gymreplay._config.config import Config


@dataclass(frozen=True)
class Folders:
    """Where a task finds the working folder and the config's, from the folder that it starts in."""

    working: Path
    config: Path | None

    def enter(self, config: Config) -> Config:
        """Change to the working folder, and return a config that looks for its files here."""
        places = dataclasses.replace(config.places, folder=self.config and self.config.resolve())
        os.chdir(self.working)
        return dataclasses.replace(config, places=places)


@contextmanager
def shipped(config: Config) -> Iterator[tuple[Folders, dict[str, str]]]:
    """The tasks' folders, and the runtime_env that puts the files there."""
    working, beside = Path.cwd(), config.places.folder and config.places.folder.resolve()
    if config.settings.run.address is None:
        yield Folders(working, beside), {}
        return
    if _job_has_working_dir():  # then that is our working folder, and the tasks' too
        if isinstance(config.output, Path) and config.output.resolve().is_relative_to(working):
            problem = (
                "is inside the job's working_dir, a temporary copy that each node has for itself; "
                "give a URI, or the absolute path of a folder that all nodes share"
            )
            raise config.places.error(("output",), problem)
        is_inside = beside is not None and beside.is_relative_to(working)
        yield Folders(Path(), beside.relative_to(working) if beside and is_inside else beside), {}
        return

    # In subfolders, since Ray puts the root first on sys.path, where a file could hide a module.
    targets = {working: Path("working")}
    if beside is not None:
        targets.setdefault(beside, Path("config"))
    settings = config.resolved()
    names = list(_texts([settings["env"], settings["wrappers"], settings["policy"]]))
    files = {
        subfolder / file.relative_to(folder): file
        for folder, subfolder in targets.items()
        for file in _needed_files(folder, names)
    }
    if not files:
        yield Folders(Path(), None), {}
        return
    with tempfile.TemporaryDirectory(prefix="gymreplay-") as staging:
        for target, file in files.items():
            (staging / target).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, staging / target)
        start = targets[working] if (staging / targets[working]).exists() else Path()
        yield Folders(start, beside and targets[beside]), {"working_dir": staging}


def _job_has_working_dir() -> bool:
    """Whether `ray job submit` brought one. Ray refuses a second."""
    job = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))
    return bool((job.get("runtime_env") or {}).get("working_dir"))


def _texts(data: object) -> Iterator[str]:
    if isinstance(data, str):
        yield data.strip()
    elif isinstance(data, Mapping):
        yield from _texts([*data, *data.values()])
    elif isinstance(data, list):
        for inner in data:
            yield from _texts(inner)


def _needed_files(folder: Path, names: list[str]) -> set[Path]:
    """The files below `folder` that the config names, and the modules beside its Python files."""
    files: set[Path] = set()
    for name in names:
        source = name.rpartition(":")[0]
        if _is_below(folder, name) and os.path.isfile(folder / name):
            files.add(folder / name)
        elif source.endswith(".py"):
            if _is_below(folder, source) and os.path.isfile(folder / source):
                files |= {*_code_in(folder), *_code_in((folder / source).parent)}
        elif all(word.isidentifier() for word in source.split(".")):
            module = folder.joinpath(*source.split("."))
            if os.path.isfile(f"{module}.py") or os.path.isfile(module / "__init__.py"):
                files |= {*_code_in(folder), *_code_in(module.parent)}
    return files


def _is_below(folder: Path, name: str) -> bool:
    return (folder / name).is_relative_to(folder) and ".." not in Path(name).parts


def _code_in(folder: Path) -> Iterator[Path]:
    """Its modules and packages. No other folder is entered, so no dataset and no venv."""
    for path in folder.iterdir():
        if path.suffix == ".py" and os.path.isfile(path):
            yield path
        elif path.name.isidentifier() and os.path.isfile(path / "__init__.py"):
            is_loop = folder.resolve().is_relative_to(path.resolve())
            yield from () if is_loop else _code_in(path)
