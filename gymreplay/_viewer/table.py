"""The episode table. It is sorted and filtered here, so the page holds only the rows in sight."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from gymreplay._checks import check_choice
from gymreplay._errors import InvalidInput
from gymreplay._store.rows import SPENT
from gymreplay._viewer.catalog import ENDINGS, Catalog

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
