"""The interface of a view. docs/architecture.md shows how to add one."""

from abc import ABC, abstractmethod

from gymreplay._errors import InvalidInput
from gymreplay._legacy import PublicClass
from gymreplay._sampling.batch import Batch
from gymreplay._sampling.index import STEPS, Index, ItemRule
from gymreplay._sampling.reader import Reader
from gymreplay._store.rows import Ints


class View(PublicClass, ABC):
    """The type of every view, for annotations and `isinstance`. Its methods are private."""

    def _rule(self, absorbing: bool) -> ItemRule:
        """Which rows start an item."""
        return ItemRule(STEPS)

    @abstractmethod
    def _read(self, reader: Reader, keys: Ints) -> Batch:
        """The batch of the items that start at these keys."""

    def _needs(self) -> str:
        """What one item needs, for error messages: "two steps in one episode"."""
        return "one step"

    def _for_datasets(self) -> "View":
        """The view that a dataset stores in place of this one, since it cannot hold code."""
        return self

    def _host_keys(self) -> tuple[str, ...]:
        """The observation's keys that it computes with in NumPy. They are stored in RAM."""
        return ()

    def _draw(self, reader: Reader, index: Index, count: int, replace: bool) -> Ints:
        """The keys of `count` items, uniform unless the view overrides this."""
        return index.draw(count, replace, reader.seeds)

    def _choices(self, reader: Reader, index: Index) -> int | None:
        """If `_draw` first picks a group, such as an episode: the number of groups."""
        return None


def checked_view(view: object) -> View:
    if not isinstance(view, View):
        raise InvalidInput(f"view must be one such as gr.Transitions(n_step=3), not {view!r}")
    return view


def storable_view(view: View) -> View:
    """What a dataset notes in place of this view."""
    return view._for_datasets()


def host_keys(view: View) -> tuple[str, ...]:
    return view._host_keys()


def item_rule(view: View, absorbing: bool) -> ItemRule:
    return view._rule(absorbing)
