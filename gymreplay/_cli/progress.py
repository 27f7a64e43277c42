"""A progress bar on a terminal, and a line now and then in a log file."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from gymreplay._cli.terminal import complain, counted

_BAR_SECONDS = 0.1
_LOG_SECONDS = 10.0


def status(steps: int, episodes: int, seconds: float, goal: int, unit: str) -> str:
    """ "500/2,000 steps, 3 episodes, 250 steps/s, 0:00:06 left". `unit` is what `goal` counts."""
    if unit == "steps":
        done, other = steps, counted(episodes, "episode")
    else:
        done, other = episodes, counted(steps, "step")
    rate = steps / seconds if seconds else 0.0
    left = "?"
    if done:
        left = str(timedelta(seconds=min(round(seconds * (goal - done) / done), 10**12)))
    digits = 1 if rate < 10 else 0
    return f"{done:,}/{goal:,} {unit}, {other}, {rate:,.{digits}f} steps/s, {left} left"


@contextmanager
def progress_report(goal: int, unit: str) -> Iterator[Callable[[int, int], None]]:
    """Gives a function to call with the steps and episodes so far; it is cheap to call often."""
    console = Console(stderr=True)
    live = console.is_terminal and not console.is_dumb_terminal
    interval = _BAR_SECONDS if live else _LOG_SECONDS
    columns = BarColumn(bar_width=16), TextColumn("{task.description}", markup=False)
    bar = Progress(*columns, console=console, disable=not live, redirect_stdout=False)
    task = bar.add_task("starting", total=goal)
    start = time.monotonic()
    due = start + interval
    latest = (0, 0)

    def show() -> None:
        steps, episodes = latest
        line = status(steps, episodes, time.monotonic() - start, goal, unit)
        if live:
            bar.update(task, completed=steps if unit == "steps" else episodes, description=line)
        else:
            complain(line)

    def report(steps: int, episodes: int) -> None:
        nonlocal due, latest
        latest = (steps, episodes)
        if time.monotonic() >= due:
            due = time.monotonic() + interval
            show()

    if live:
        bar.start()
    try:
        yield report
    finally:
        if latest != (0, 0):
            show()
        if live:
            bar.stop()
