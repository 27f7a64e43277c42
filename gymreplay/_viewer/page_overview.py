"""The data of the first page: totals, curves, histograms and the episode table."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from gymreplay._checks import check_choice
from gymreplay._datasets.episodes import complete_stats
from gymreplay._errors import InvalidInput, one_line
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


PAGE_ROWS = 15
_FIELDS = {"return": "score", "length": "length", "env": "env", "ending": "ending"}


def table_page(catalog: Catalog, query: Mapping[str, str]) -> dict[str, Any]:
    """One page of the episodes within the query's bounds, in its order."""
    episodes = catalog.episodes
    passes = np.ones(len(episodes), bool)
    for name in ("return", "length", "env"):
        for bound, within in ((f"min_{name}", np.greater_equal), (f"max_{name}", np.less_equal)):
            if query.get(bound):
                passes &= within(episodes[_FIELDS[name]], _number(query, bound))
    if ending := query.get("ending"):
        check_choice("ending", ending, ENDINGS)
        passes &= episodes["ending"] == ENDINGS.index(ending)
    numbers = np.flatnonzero(passes)

    column = query.get("sort", "episode")
    check_choice("sort", column, ("episode", *_FIELDS))
    keys = (numbers if column == "episode" else episodes[_FIELDS[column]][numbers]).astype(float)
    numbers = numbers[np.argsort(-keys if query.get("order") == "desc" else keys, kind="stable")]

    pages = max(1, math.ceil(len(numbers) / PAGE_ROWS))
    page = int(np.clip(_number(query, "page") if query.get("page") else 0, 0, pages - 1))
    shown = numbers[page * PAGE_ROWS : (page + 1) * PAGE_ROWS]
    rows = [table_row(catalog, int(number)) for number in shown]
    return {"matches": len(numbers), "page": page, "pages": pages, "rows": rows}


def table_row(catalog: Catalog, number: int) -> dict[str, Any]:
    listed = catalog.episodes[number]
    ending, is_partial = ENDINGS[listed["ending"]], bool(listed["flags"] & SPENT)
    # While recording goes on, only the finished episodes of the first part keep their numbers.
    is_settled = catalog.dataset.kind == "save" or (ending != "unfinished" and listed["part"] == 0)
    return {
        "episode": number,
        "link": str(number) if is_settled else catalog.identity(number),
        "return": f"{listed['score']:,.6g}",
        "length": int(listed["length"]),
        "env": int(listed["env"]),
        "ending": ending,
        "partial": is_partial,
    }


def _number(query: Mapping[str, str], name: str) -> float:
    try:
        if not math.isnan(number := float(query[name])):
            return number
    except ValueError:
        pass
    raise InvalidInput(f"{name} must be a number, not {query[name]!r}")
