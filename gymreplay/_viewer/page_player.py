"""The data of the episode player: plots, and each step's images and values."""

import base64
from collections import defaultdict
from typing import Any

import numpy as np

from gymreplay._errors import InvalidInput
from gymreplay._images import as_panels, code_gain, is_picture
from gymreplay._store.layout import Leaf
from gymreplay._store.rows import EXTRAS, RESETS, TERMINATED, TRUNCATED, Array
from gymreplay._transforms import Stack
from gymreplay._transforms.stack import split_frames
from gymreplay._viewer.episode import Episode
from gymreplay._viewer.labels import components, plottable, spelled, title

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


_STRETCH_BYTES = 2 << 20
_LONGEST_STRETCH = 64


def stretch_length(episode: Episode) -> int:
    """How many steps the player asks for at once."""
    size = sum(_as_seen(episode, leaf).nbytes for leaf in episode.layout.obs.leaves)
    return max(1, min(_LONGEST_STRETCH, _STRETCH_BYTES // max(size, 1)))


def stretch(episode: Episode, start: int, as_seen: bool) -> dict[str, Any]:
    """The places from `start` on. Each value is null at a place that has none."""
    if not 0 <= start < len(episode):
        raise InvalidInput(f"start must be from 0 to {len(episode) - 1}, not {start}")
    layout = episode.layout
    places = range(start, min(start + stretch_length(episode), len(episode)))
    with_next = range(start, min(places.stop + 1, len(episode)))
    changed = {leaf.name for leaf in layout.obs.leaves if as_seen and episode.chain(leaf)}
    as_stored = [leaf for leaf in layout.leaves if leaf.name not in changed]
    rows = episode.read(with_next, as_stored, episode.sparse_columns)
    acts = episode.acts[places.start : places.stop]

    def of_steps(texts: list[str | None]) -> list[str | None]:
        return [texts[at + 1] if is_step else None for at, is_step in enumerate(acts)]

    def texts_of(column: str) -> list[str | None]:
        if column in (rows.records.dtype.names or ()):
            return [spelled(value) for value in rows.records[column]]
        given = dict(zip(*rows.sparse.get(column, ((), ())), strict=True))
        return [spelled(given[at]) if at in given else None for at in range(len(rows))]

    values = {title(leaf.name): of_steps(texts_of(leaf.name)) for leaf in layout.action.leaves}
    values["reward"] = of_steps(texts_of("reward"))
    values["then"] = of_steps([_ending(flags) for flags in rows.records["flags"]])
    pictures = []
    for leaf in layout.obs.leaves:
        if not leaf.fixed:
            values[title(leaf.name)] = texts_of(leaf.name)[: len(places)]
            continue
        is_changed = leaf.name in changed
        shown = episode.seen(leaf, places) if is_changed else rows.records[leaf.name][: len(places)]
        if is_picture(leaf.shape, leaf.dtype):
            pictures.append(_picture(episode, leaf, shown, is_changed))
        else:
            values[title(leaf.name)] = [spelled(value) for value in shown]
    for column in episode.sparse_columns:
        if column != RESETS and title(column) not in values:
            texts = texts_of(column)
            is_of_steps = column.startswith(EXTRAS)
            values[title(column)] = of_steps(texts) if is_of_steps else texts[: len(places)]
    if RESETS in rows.sparse:
        calls = dict(zip(*rows.sparse[RESETS], strict=True))
        values["reset with"] = [_reset_arguments(calls.get(at)) for at in range(len(places))]
    return {"start": start, "pictures": pictures, "values": list(values.items())}


def _ending(flags: int) -> str | None:
    names = {"terminated": TERMINATED, "truncated": TRUNCATED}
    return " and ".join(name for name, flag in names.items() if flags & flag) or None


def _reset_arguments(calls: list[dict[str, Any]] | None) -> str | None:
    """Of the last call, which gave the observation."""
    call = calls[-1] if calls else {}
    given = [f"{name}={call[name]}" for name in ("seed", "options") if call.get(name) is not None]
    return spelled(", ".join(given)) or None


def _as_seen(episode: Episode, leaf: Leaf) -> Leaf:
    return [leaf, *(change.after for change in episode.chain(leaf))][-1]


def _picture(episode: Episode, leaf: Leaf, values: Array, is_changed: bool) -> dict[str, Any]:
    shown = _as_seen(episode, leaf) if is_changed else leaf
    stacks = [each for each, *_ in episode.chain(leaf) if is_changed and isinstance(each, Stack)]
    # Taken apart as they were put together, so no guess from the shape can reorder a stack.
    frames = values
    for stack in reversed(stacks):
        parts = split_frames(stack, frames, 1)
        frames = parts.reshape(-1, *parts.shape[2:])
    panels = as_panels(frames, shown.space)
    panels = panels.reshape(len(values), -1, *panels.shape[2:])
    count = panels.shape[1]
    if len(stacks) == 1 and stacks[0].size == count:
        captions = [f"t \N{MINUS SIGN} {back}" if back else "t" for back in range(count)][::-1]
    else:
        captions = [str(panel) if count > 1 else "" for panel in range(count)]
    return {
        "name": title(leaf.name),
        "about": f"{shown.dtype} {shown.shape}",
        "captions": captions,
        "is_codes": code_gain([panels]) > 1,
        "shape": panels.shape,
        "bytes": base64.b64encode(np.ascontiguousarray(panels).data).decode(),
    }
