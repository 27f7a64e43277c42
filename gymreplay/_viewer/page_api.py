"""The page's questions about one dataset, answered as plain data. Any thread may ask."""

import os
import threading
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from gymreplay._datasets.sanity_checks import find_warnings
from gymreplay._errors import InvalidInput
from gymreplay._images import is_picture
from gymreplay._store.rows import START
from gymreplay._viewer.catalog import Catalog
from gymreplay._viewer.episode import Episode
from gymreplay._viewer.page_overview import overview, table_page, table_row
from gymreplay._viewer.page_player import episode_plots, stretch, stretch_length

Query = Mapping[str, str]

# Looking for doubts reads much of the dataset. While it grows, that gets this share of the time.
_DOUBTS_SHARE = 0.05


class PageApi:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._catalog = Catalog(path)
        self._refreshing, self._doubting = threading.Lock(), threading.Lock()
        self._shown: tuple[tuple[str, int], Episode] | None = None
        self._doubts: dict[str, Any] = {"version": None, "warnings": []}
        self._doubts_due = 0.0

    def overview(self, query: Query) -> dict[str, Any]:
        """Only the version, if it is the one that the page has."""
        catalog = self._refreshed()
        is_known = query.get("version") == catalog.version
        return {"version": catalog.version} if is_known else overview(catalog)

    def warnings(self, query: Query) -> dict[str, Any]:
        with self._doubting:
            catalog, began = self._catalog, time.monotonic()
            if self._doubts["version"] != catalog.version and began >= self._doubts_due:
                found = find_warnings(catalog.dataset)
                self._doubts = {"version": catalog.version, "warnings": found}
                self._doubts_due = began + (time.monotonic() - began) / _DOUBTS_SHARE
            return self._doubts

    def table(self, query: Query) -> dict[str, Any]:
        return table_page(self._catalog, query)

    def episode(self, query: Query) -> dict[str, Any]:
        catalog = self._refreshed()
        number = catalog.find(query.get("episode", ""))
        episode = self._opened(catalog, number)
        starts = np.union1d(np.flatnonzero(episode.headers["flags"] & START), [0])
        return table_row(catalog, number) | {
            "identity": catalog.identity(number),
            "episodes": len(catalog.episodes),
            "places": len(episode),
            # Steps count up from each of these places. There are several only if it has gaps.
            "starts": [[int(place), int(episode.headers["step"][place])] for place in starts],
            "stretch": stretch_length(episode),
            "fps": catalog.fps,
            "transforms": ", ".join(map(repr, episode.found)),
            "has_pictures": any(
                is_picture(leaf.shape, leaf.dtype) for leaf in episode.layout.obs.leaves
            ),
            "plots": episode_plots(episode),
        }

    def steps(self, query: Query) -> dict[str, Any]:
        catalog, start = self._catalog, query.get("start", "0")
        if not (start.isascii() and start.isdigit() and len(start) < 19):
            raise InvalidInput(f"start must be a whole number, not {start!r}")
        episode = self._opened(catalog, catalog.find(query.get("episode", "")))
        return stretch(episode, int(start), query.get("seen") == "1")

    def _refreshed(self) -> Catalog:
        with self._refreshing:
            self._catalog = Catalog(self._catalog.dataset.path, self._catalog)
            return self._catalog

    def _opened(self, catalog: Catalog, number: int) -> Episode:
        shown, key = self._shown, (catalog.version, number)
        if shown is None or shown[0] != key:
            shown = self._shown = key, catalog.open(number)
        return shown[1]
