"""What the page shows of a whole dataset."""

import json
from typing import Any

import numpy as np

from gymreplay._datasets.complete_episodes import complete_stats
from gymreplay._errors import one_line
from gymreplay._store.rows import SPENT, Array
from gymreplay._viewer.catalog import ENDINGS, Catalog
from gymreplay._viewer.labels import plottable

_MOST_POINTS = 1000
_MOST_RUNS = 200  # Fewer, so that each mean is of enough episodes to show a trend.


def overview(catalog: Catalog) -> dict[str, Any]:
    dataset, episodes = catalog.dataset, catalog.episodes
    # Only these have a return and a length that can be compared. They are numbered first.
    whole = episodes[(episodes["ending"] < ENDINGS.index("unfinished")) & ~_is_partial(episodes)]
    ended = np.bincount(episodes["ending"], minlength=len(ENDINGS))
    sources = dataset.provenance.get("sources", [])
    with np.errstate(all="ignore"):
        means = [whole[key].mean() if len(whole) else np.nan for key in ("score", "length")]
    complete = complete_stats(episodes)
    complete_means = [complete["complete_mean_return"], complete["complete_mean_length"]]
    return {
        "version": catalog.version,
        "origin": catalog.origin,
        "name": dataset.path.name,
        "envs": sorted({str(each["env_id"]) for each in sources if each.get("env_id")}),
        "steps": int(episodes["length"].sum()),
        "episodes": len(episodes),
        "mean_return": plottable(np.array(means))[0],
        "mean_length": plottable(np.array(means))[1],
        "complete_episodes": complete["complete_episodes"],
        "complete_mean_return": plottable(np.array(complete_means))[0],
        "complete_mean_length": plottable(np.array(complete_means))[1],
        "size_on_disk": dataset.size_on_disk,
        "endings": dict(zip(ENDINGS, ended.tolist(), strict=True)),
        "returns": _curve(whole["score"]),
        "lengths": _curve(whole["length"].astype(np.float64)),
        "histograms": [
            {"name": name, "edges": each.edges.tolist(), "counts": each.counts.tolist()}
            | {"width": each.width, "not_finite": each.not_finite}
            for name, each in catalog.histograms().items()
        ],
        "facts": _facts(catalog),
        "provenance": json.dumps(dataset.provenance, indent=2, ensure_ascii=False, default=repr),
    }


def _is_partial(episodes: Array) -> Array:
    partial: Array = episodes["flags"] & SPENT != 0
    return partial


def _curve(values: Array) -> dict[str, Any]:
    """A point for each episode or, if they are many, the mean and range of each run of them."""
    each = 1 if len(values) <= _MOST_POINTS else -(-len(values) // _MOST_RUNS)
    starts = np.arange(0, len(values), each)
    with np.errstate(all="ignore"):
        mean = np.add.reduceat(values, starts) / np.diff(starts, append=len(values))
    return {
        "each": each,
        "x": starts.tolist(),
        "mean": plottable(mean),
        "low": plottable(np.fmin.reduceat(values, starts)),
        "high": plottable(np.fmax.reduceat(values, starts)),
    }


def _facts(catalog: Catalog) -> list[tuple[str, str]]:
    dataset = catalog.dataset
    facts = {"Folder": str(dataset.path), "Created": dataset.provenance.get("created")}
    if dataset.layout is not None:
        facts["Observations"] = one_line(dataset.seen_space)
        if dataset.found:
            facts["Stored as"] = one_line(dataset.layout.obs.space)
            facts["Redone on replay"] = ", ".join(map(repr, dataset.found))
        facts["Actions"] = one_line(dataset.layout.action.space)
    facts["Steps a second"] = catalog.fps and f"{catalog.fps:g}"
    versions = dataset.provenance.get("versions", {})
    facts["Versions"] = ", ".join(f"{name} {version}" for name, version in versions.items())
    return [(name, str(value)) for name, value in facts.items() if value]
