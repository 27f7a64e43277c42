"""One whole recording: a dataset, new or resumed, that is closed properly however the run ends."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gymreplay import ReplayBuffer
from gymreplay._datasets.claims import discard_if_empty
from gymreplay._datasets.description import holds_dataset, read_description
from gymreplay._errors import ConfigError
from gymreplay._runs.build import make_buffer, make_recorder
from gymreplay._runs.config import Config
from gymreplay._runs.envs import AnyEnv, make_env
from gymreplay._runs.loop import Tally, play
from gymreplay._runs.policies import make_policy
from gymreplay._runs.resuming import (
    recorded_in,
    require_same_settings,
    require_same_source,
    rest_of,
)


@dataclass(frozen=True)
class Recording:
    """Iterate over `progress` to record; stop whenever you like. Its tallies include `earlier`."""

    buffer: ReplayBuffer
    earlier: Tally
    progress: Iterator[Tally]


@contextmanager
def open_recording(config: Config, *, resume: bool = False) -> Iterator[Recording]:
    """Set a run up. On the way out, what was recorded is written and the env is closed."""
    run, output = config.settings.run, config.output
    if run.steps is None and run.episodes is None:
        raise config.places.error(("run",), "needs steps or episodes, as in run.steps=1000")
    if resume and output is None:
        raise config.places.error(("output",), "is needed for --resume; add output=PATH")

    with ExitStack() as outer, ExitStack() as inner:
        env = make_env(config)
        inner.callback(env.close)

        is_unused = output is not None and _check_output(output, config, resume)
        is_new = output is not None and not output.exists()
        buffer = make_buffer(config)
        if output is not None and is_unused:
            outer.callback(_discard_if_empty, output, is_new)
        outer.callback(buffer.close)

        # Counted only now that the buffer has the folder's lock.
        earlier = Tally() if output is None else recorded_in(output)
        if earlier.steps and not resume:
            raise _in_use(config)
        rest = rest_of(config, earlier)
        policy = make_policy(rest, env)
        if earlier.steps:
            recorder = _resumed_recorder(config, env, buffer, earlier, rest.settings.run.seed)
        else:
            recorder = make_recorder(config, env, buffer)
        inner.pop_all()  # the recorder closes the env from here on
        inner.callback(recorder.close)
        # A cut that follows a flush is implied, not written, so a resume can tell it from an end.
        inner.callback(buffer.flush)
        progress = (earlier + tally for tally in play(recorder, policy, rest.settings.run))
        yield Recording(buffer, earlier, progress)


def _resumed_recorder(
    config: Config, env: AnyEnv, buffer: ReplayBuffer, earlier: Tally, seed: int
) -> Any:
    """The dataset learns nothing of this recorder until its first step, so a refusal is free."""
    earlier_config = buffer._provenance.get("config")
    recorder = make_recorder(config, env, buffer)
    if earlier_config is None:
        require_same_source(config, buffer._provenance["sources"])
    entry = {"after_steps": earlier.steps, "seed": seed, "earlier_config": earlier_config}
    buffer._note("resumes", [*buffer._provenance.get("resumes", []), entry])
    return recorder


def _check_output(output: Path, config: Config, resume: bool) -> bool:
    """Whether the output is unused. Raises unless it is that, or can be resumed."""
    try:
        in_use = os.path.lexists(output) and (not output.is_dir() or any(output.iterdir()))
    except OSError as error:
        raise config.places.error(("output",), f"cannot be read: {error}") from error
    if in_use and not resume:
        raise _in_use(config)
    if holds_dataset(output):
        earlier_config = read_description(output).provenance.get("config")
        if earlier_config is not None:
            require_same_settings(config, earlier_config)
    return not in_use


def _in_use(config: Config) -> ConfigError:
    fix = "add --resume to carry on a recording, or choose another with output=PATH"
    return config.places.error(("output",), f"{config.output} already exists; {fix}")


def _discard_if_empty(output: Path, is_new: bool) -> None:
    """A run that failed before its first step must not stand in the way of the next try."""
    discard_if_empty(output)
    if is_new:
        with suppress(OSError):  # it has steps
            output.rmdir()
