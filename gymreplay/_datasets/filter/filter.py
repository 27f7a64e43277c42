"""New datasets from chosen episodes of others. Only the table of episodes is held in memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gymreplay._datasets.episodes import episode_table, finished
from gymreplay._datasets.filesystem.files import writing
from gymreplay._datasets.filesystem.locations import Location, LocationLike, as_local
from gymreplay._datasets.filter.compatibility import ExtrasCheck, shared_layout
from gymreplay._datasets.filter.selection import Choice, assign
from gymreplay._datasets.filter.staging import check_targets, drafted
from gymreplay._datasets.manifest import Manifest, next_part, stamped, write_manifest
from gymreplay._datasets.parts import PartWriter
from gymreplay._datasets.reader import Dataset
from gymreplay._datasets.row_groups import grouped
from gymreplay._errors import InvalidInput
from gymreplay._schema import Schema
from gymreplay._store.layout import Layout
from gymreplay._store.rows import GAP, SPENT, Array, Bools, Ints, Rows, Sparse


@dataclass(frozen=True)
class Kept:
    """The episodes of one target."""

    path: Path
    lengths: Ints
    returns: Array


@dataclass(frozen=True)
class Outcome:
    """What the sources had and what the targets got. `running` and `evicted` count episodes."""

    episodes: int
    steps: int
    targets: tuple[Kept, ...]
    running: int  # Left out if the choice `judges`; otherwise, these were kept.
    evicted: int
    settings_from: Location | None  # Set if the sources' settings differ.


@dataclass(frozen=True)
class _Source:
    dataset: Dataset
    episodes: Array  # By lane, and then by age.

    @property
    def running(self) -> Bools:
        return ~finished(self.episodes, cut_at_end=self.dataset.kind == "stream")


def filter_datasets(
    paths: Sequence[LocationLike], outputs: Sequence[LocationLike], choice: Choice
) -> Outcome:
    """Writes the chosen episodes of `paths` to `outputs`, one for each of the choice's shares."""
    targets = [as_local(output, "a target of filter") for output in outputs]
    check_targets(targets)
    sources = _open(paths)
    datasets = [source.dataset for source in sources]
    layout = shared_layout(datasets)

    episodes = np.concatenate([source.episodes for source in sources])
    running = np.concatenate([source.running for source in sources])
    evicted = (episodes["flags"] & SPENT) != 0
    sizes = [len(source.episodes) for source in sources]
    by_age = np.lexsort((episodes["first_row"], np.repeat(np.arange(len(sources)), sizes)))
    oldest_first, whole = episodes[by_age], ~(running | evicted)[by_age]
    goes_to = np.empty(len(episodes), np.int64)
    goes_to[by_age] = assign(choice, oldest_first["score"], oldest_first["length"], whole)

    kept = []
    with drafted(targets) as drafts:
        for number, (draft, target) in enumerate(zip(drafts, targets, strict=True)):
            own = goes_to == number
            chosen = np.split(own, np.cumsum(sizes)[:-1])
            note = {"choice": choice.to_data(), "share": number}
            with writing(target):
                _write(draft, layout, list(zip(sources, chosen, strict=True)), note)
            kept.append(Kept(target, episodes["length"][own], episodes["score"][own]))

    told = np.ones(len(episodes), bool) if choice.needs_whole_episodes else goes_to >= 0
    agree = all(_sampling(dataset) == _sampling(datasets[0]) for dataset in datasets)
    return Outcome(
        episodes=len(episodes),
        steps=int(episodes["length"].sum()),
        targets=tuple(kept),
        running=int((running & told).sum()),
        evicted=int((evicted & told).sum()),
        settings_from=None if agree else datasets[0].path,
    )


def _open(paths: Sequence[LocationLike]) -> list[_Source]:
    """The sources that have steps."""
    datasets = [Dataset(path) for path in paths]
    for at, dataset in enumerate(datasets):
        if any(dataset.path == other.path for other in datasets[:at]):
            raise InvalidInput(f"{dataset.path} is given twice; name each source once")
    sources = []
    for dataset in datasets:
        episodes = episode_table(rows.records for rows in dataset.read_columns())
        episodes = episodes[episodes["length"] > 0]
        if len(episodes):
            sources.append(_Source(dataset, episodes))
    if not sources:
        names = ", ".join(str(dataset.path) for dataset in datasets)
        raise InvalidInput(f"there are no steps in {names}; give a dataset that has some")
    return sources


def _sampling(dataset: Dataset) -> dict[str, Any]:
    """The settings that a load of the target uses."""
    limits = ("capacity", "max_episodes")
    return {key: value for key, value in dataset.settings.items() if key not in limits}


def _write(
    folder: Path, layout: Layout, picks: Sequence[tuple[_Source, Bools]], note: dict[str, Any]
) -> None:
    """One part, as a recording has, in which each source's lanes follow those of the last."""
    part, extras, first_lane = next_part(folder), ExtrasCheck(), 0
    writer = PartWriter.create(folder / part)
    for source, chosen in picks:
        if not chosen.any():
            continue
        for group in grouped(_rows_of(source, chosen, first_lane)):
            extras.admit(group, source.dataset)
            writer.write(layout, group)
        first_lane += int(source.episodes["lane"][chosen].max()) + 1
    writer.seal()
    first = picks[0][0].dataset
    schema = Schema(layout, first.found, _provenance(picks, note))
    write_manifest(folder, Manifest("stream", (part,), schema, first.settings))


def _rows_of(source: _Source, chosen: Bools, first_lane: int) -> Iterator[Rows]:
    """The rows of the chosen episodes, with a gap before each whose forerunner is left out."""
    episodes = source.episodes
    lanes, firsts, lasts = episodes["lane"], episodes["first_row"], episodes["last_row"]
    after_hole = np.append(False, ~chosen[:-1] & (lanes[:-1] == lanes[1:]))
    stop = int(lasts[chosen].max()) + 1
    # One number that sorts as (lane, row) does, for finding a row's episode.
    span = int(lasts.max()) + 1
    openings = lanes * span + firsts

    start = 0
    for rows in source.dataset.read():
        numbers = np.arange(start, start + len(rows), dtype=np.int64)
        own = np.searchsorted(openings, rows.records["lane"] * span + numbers, side="right") - 1
        inside = (lanes[own] == rows.records["lane"]) & (firsts[own] <= numbers)
        keep = chosen[own] & inside & (numbers <= lasts[own])
        taken = _taken(rows, keep)
        taken.records["flags"][(after_hole[own] & (numbers == firsts[own]))[keep]] |= GAP
        taken.records["lane"] += first_lane
        yield taken
        start += len(rows)
        if start >= stop:
            return


def _taken(rows: Rows, keep: Bools) -> Rows:
    renumbered = keep.cumsum(dtype=np.int64) - 1
    sparse = {}
    for name, (index, values) in rows.sparse.items():
        if (own := keep[index]).any():
            sparse[name] = Sparse(renumbered[index[own]], values[own])
    return Rows(rows.records[keep], sparse)


def _provenance(picks: Sequence[tuple[_Source, Bools]], note: dict[str, Any]) -> dict[str, Any]:
    """A source's `config` stays inside its entry, since that run would not give this dataset."""
    inputs, recorders = [], []
    versions = picks[0][0].dataset.provenance.get("versions", {})
    for source, chosen in picks:
        theirs = source.dataset.provenance
        counts = {"episodes": len(chosen), "kept": int(chosen.sum())}
        inputs.append({"path": str(source.dataset.path), **counts, "provenance": theirs})
        if chosen.any():
            recorders += theirs.get("sources", [])
        own = theirs.get("versions", {})
        versions = {name: version for name, version in versions.items() if own.get(name) == version}
    filtered = {**note, "inputs": inputs}
    return stamped({"sources": recorders, "versions": versions, "filter": filtered})
