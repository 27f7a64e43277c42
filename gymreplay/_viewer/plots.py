"""An episode's numbers as lines over its steps."""

from collections import defaultdict
from typing import Any

import numpy as np

from gymreplay._images import is_picture
from gymreplay._store.rows import EXTRAS, Array
from gymreplay._viewer.episode import Episode
from gymreplay._viewer.labels import components, plottable, title

_MOST_LINES = 32
_MOST_POINTS = 4000


def episode_plots(episode: Episode) -> list[dict[str, Any]]:
    """A plot for the reward, and for each numeric action, state and extra."""
    layout, count = episode.layout, len(episode)
    leaves = [leaf for leaf in layout.leaves if leaf.fixed]
    leaves = [leaf for leaf in leaves if not is_picture(leaf.shape, leaf.dtype)]
    lines: dict[str, dict[str, Array]] = defaultdict(dict)
    sizes: dict[str, int] = {}

    def note(column: str, places: Array, values: Array) -> None:
        if values.dtype.kind not in "biuf":
            return
        sizes[column] = int(np.prod(values.shape[1:]))
        for name, line in components(column, values, _MOST_LINES):
            if name not in lines[column]:
                lines[column][name] = np.full(count, np.nan)
            lines[column][name][places] = line

    for start, rows in episode.scan(range(count), leaves, episode.sparse_columns):
        for column in ("reward", *(leaf.name for leaf in leaves)):
            note(column, start + np.arange(len(rows)), rows.records[column])
        for column, (index, values) in rows.sparse.items():
            note(column, start + index, values)

    of_steps = {"reward", *(leaf.name for leaf in layout.action.leaves)}
    plots = []
    for column, named in lines.items():
        is_of_steps = column in of_steps or column.startswith(EXTRAS)
        drawn = []
        for name, line in named.items():
            # A step is stored with the observation that it led to, and shown at the one it left.
            shown = np.where(episode.acts, np.roll(line, -1), np.nan) if is_of_steps else line
            kept = _peaks(shown)
            steps = episode.headers["step"][kept].tolist()
            drawn.append({"name": name, "x": steps, "y": plottable(shown[kept])})
        plots.append(
            {"title": title(column), "size": sizes[column], "held": is_of_steps, "lines": drawn}
        )
    return plots


def _peaks(line: Array) -> Array:
    """The places to draw. Of a long line, each stretch's lowest and highest, so spikes stay."""
    if len(line) <= _MOST_POINTS:
        return np.arange(len(line))
    each = -(-2 * len(line) // _MOST_POINTS)
    stretches = np.pad(line, (0, -len(line) % each), mode="edge").reshape(-1, each)
    starts = np.arange(len(stretches)) * each
    lowest = np.where(np.isnan(stretches), np.inf, stretches).argmin(1)
    highest = np.where(np.isnan(stretches), -np.inf, stretches).argmax(1)
    return np.unique([0, len(line) - 1, *(starts + lowest), *(starts + highest)])
