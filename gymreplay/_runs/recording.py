"""One whole recording: a new dataset that is closed properly however the run ends."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from gymreplay import ReplayBuffer
from gymreplay._runs.build import make_buffer, make_recorder
from gymreplay._runs.config import Config
from gymreplay._runs.envs import make_env
from gymreplay._runs.loop import Tally, play
from gymreplay._runs.policies import make_policy


@dataclass(frozen=True)
class Recording:
    """Iterate over `progress` to record; stop whenever you like."""

    buffer: ReplayBuffer
    progress: Iterator[Tally]


@contextmanager
def open_recording(config: Config) -> Iterator[Recording]:
    """Set a run up. On the way out, what was recorded is written and the env is closed."""
    run, output = config.settings.run, config.output
    if run.steps is None and run.episodes is None:
        raise config.places.error(("run",), "needs steps or episodes, as in run.steps=1000")

    with ExitStack() as outer, ExitStack() as inner:
        env = make_env(config)
        inner.callback(env.close)
        policy = make_policy(config, env)

        if output is not None:
            _require_unused(output, config)
        is_new = output is not None and not output.exists()
        buffer = make_buffer(config)
        if output is not None:
            outer.callback(_discard_if_empty, buffer, output, is_new)
        outer.callback(buffer.close)

        recorder = make_recorder(config, env, buffer)
        inner.pop_all()  # the recorder closes the env from here on
        inner.callback(recorder.close)
        yield Recording(buffer, play(recorder, policy, run))


def _require_unused(output: Path, config: Config) -> None:
    try:
        in_use = os.path.lexists(output) and (not output.is_dir() or any(output.iterdir()))
    except OSError as error:
        raise config.places.error(("output",), f"cannot be read: {error}") from error
    if in_use:
        fix = "choose another with output=PATH, or remove it"
        raise config.places.error(("output",), f"{output} already exists; {fix}")


def _discard_if_empty(buffer: ReplayBuffer, output: Path, is_new: bool) -> None:
    """A run that failed before its first step must not stand in the way of the next try."""
    if len(buffer) > 0:
        return
    with suppress(OSError):  # the run's own error is the one to report
        for entry in list(output.iterdir()):
            if entry.is_dir():
                shutil.rmtree(entry)
            else:
                entry.unlink()
        if is_new:
            output.rmdir()
