"""Each way of running one env: played, logged, and compared before and after a save."""

import tempfile
import traceback
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial

from gymnasium.vector import SyncVectorEnv
from support.loop_log import assert_replays, play, play_each

import gymreplay as gr
from gymreplay.wrappers import Record, RecordVector

MODES = ("NextStep", "SameStep", "Disabled")


@dataclass(frozen=True)
class Run:
    name: str
    make: Callable
    steps: int
    mode: str | None = None  # None for a single env


@dataclass
class Outcome:
    """`faults` are gymreplay's. `obstacles` are errors that come with no recorder too."""

    exact: list[str] = field(default_factory=list)
    faults: dict[str, str] = field(default_factory=dict)
    obstacles: dict[str, str] = field(default_factory=dict)
    steps: int = 0
    terminations: int = 0
    truncations: int = 0


def sweep(case):
    outcome = Outcome()
    for run in _runs(case):
        try:
            logs = _check(run)
        except Exception as error:
            if obstacle := _error_without_recorder(run):
                outcome.obstacles[run.name] = _one_line(obstacle)
            else:
                outcome.faults[run.name] = _one_line(error)
            continue
        outcome.exact.append(run.name)
        for *_, terminated, truncated in (step for log in logs for step in log):
            outcome.steps += 1
            outcome.terminations += bool(terminated)
            outcome.truncations += bool(truncated)
    return outcome


def _runs(case):
    steps = 3 * case.limit + 5
    # Unequal limits, so that one env restarts while the other is in an episode.
    pair = [partial(case.make, case.id, limit) for limit in (case.limit, case.limit - 1)]
    yield Run("single", pair[0], steps)
    for mode in MODES:
        yield Run(f"Sync {mode}", partial(SyncVectorEnv, pair, autoreset_mode=mode), steps, mode)
    for mode in case.native_modes:
        make = partial(case.make_native, case.id, case.limit, mode)
        yield Run(f"native {mode}", make, steps, mode)


def _play(run, env):
    with closing(env):
        return [play(env, run.steps)] if run.mode is None else play_each(env, run.steps, run.mode)


def _check(run):
    buffer = gr.ReplayBuffer(None, dtype=None)
    logs = _play(run, (Record if run.mode is None else RecordVector)(run.make(), buffer))
    for log in logs:
        assert sum(bool(step[-2] or step[-1]) for step in log) >= 2, "too few episodes ended"
    expected = [step for log in logs for step in _cut(log)]
    assert_replays(buffer, expected)
    with tempfile.TemporaryDirectory() as folder:
        buffer.save(f"{folder}/saved")
        assert_replays(gr.load(f"{folder}/saved", dtype=None), expected)
    return logs


def _cut(log):
    """Closing an env truncates the episode that it was in."""
    *earlier, (*last, terminated, truncated) = log
    return [*earlier, (*last, terminated, truncated or not terminated)]


def _error_without_recorder(run):
    try:
        _play(run, run.make())
    except Exception as error:
        return error
    return None


def _one_line(error):
    text = (
        " ".join(str(error).split()) or f"in {traceback.extract_tb(error.__traceback__)[-1].name}"
    )
    return f"{type(error).__name__}: {text[:200]}"
