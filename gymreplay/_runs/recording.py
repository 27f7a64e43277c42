"""One whole recording: a new dataset that is closed properly however the run ends."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from gymreplay import ReplayBuffer
from gymreplay._runs.build import attach_buffer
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

    with ExitStack() as stack:
        # Everything that can be wrong about the env or the policy shows before a file is made.
        env = make_env(config)
        stack.callback(env.close)
        policy = make_policy(config, env)
        if output is not None:
            _require_unused(output, config)
        recorder, buffer = attach_buffer(config, env)
        stack.pop_all()

        stack.callback(_discard_if_empty, buffer, output)
        stack.callback(buffer.close)
        stack.callback(recorder.close)
        yield Recording(buffer, play(recorder, policy, run))


def _require_unused(output: Path, config: Config) -> None:
    try:
        in_use = os.path.lexists(output) and (not output.is_dir() or any(output.iterdir()))
    except OSError as error:
        raise config.places.error(("output",), f"cannot be read: {error}") from error
    if in_use:
        fix = "choose another with output=PATH, or remove it"
        raise config.places.error(("output",), f"{output} already exists; {fix}")


def _discard_if_empty(buffer: ReplayBuffer, output: Path | None) -> None:
    """A run that failed before its first step must not stand in the way of the next try."""
    if output is not None and len(buffer) == 0:
        shutil.rmtree(output, ignore_errors=True)
