"""The schema of a buffer or dataset: its spaces, its recorders' transforms and its provenance."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from gymreplay._errors import InvalidInput, one_line
from gymreplay._store.layout import Layout, Space
from gymreplay._transforms.chain import Transforms, transformed_space

# JSON data about where steps came from. docs/format.md lists the keys.
Provenance = Mapping[str, Any]


class Source(NamedTuple):
    """What a recorder tells a buffer about its env."""

    seen_space: Space  # Of the observations that the agent sees.
    stored_space: Space  # The same, before the transforms in `found`.
    action_space: Space
    found: Transforms
    provenance: Provenance


@dataclass(frozen=True)
class Schema:
    """What stored rows mean. It is immutable: each method that accepts something gives a new one.

    Attributes:
        layout: The stored spaces. None until a recorder, `add` or the constructor gives them.
        found: The transforms that the env's wrappers applied, which sampling applies again.
        provenance: The envs, config and package versions that the steps came from.
    """

    layout: Layout | None = None
    found: Transforms = ()
    provenance: Provenance = field(default_factory=lambda: {"sources": []})

    @property
    def sources(self) -> list[Provenance]:
        """The provenance of each distinct recorder."""
        return list(self.provenance.get("sources", ()))

    def observation_space(self, transforms: Transforms = ()) -> Space | None:
        """The space that the agent saw, after `transforms`. Raises if one does not apply."""
        if self.layout is None:
            return None
        return transformed_space(self.layout.obs.space, (*self.found, *transforms))

    def difference(
        self, other: "Schema", name: str = "the buffer", other_name: str = "this dataset"
    ) -> str | None:
        """Why the two cannot share a buffer, or None. A schema without spaces matches any other."""
        if self.layout is None or other.layout is None:
            return None
        if self.layout.difference(other.layout):
            ours, theirs = (
                f"observations {one_line(each.obs.space)} and actions {one_line(each.action.space)}"
                for each in (self.layout, other.layout)
            )
            return f"the spaces differ: {name} has {ours}, but {other_name} has {theirs}"
        if self.found != other.found:
            return (
                f"the wrappers differ: {name} replays {list(self.found) or 'none'}, "
                f"but {other_name} replays {list(other.found) or 'none'}"
            )
        return None

    def with_provenance(self, entries: Provenance) -> "Schema":
        return replace(self, provenance={**self.provenance, **entries})

    def with_layout(self, layout: Layout, found: Transforms, *, is_used: bool = True) -> "Schema":
        """Accept steps of these spaces and transforms, or raise if they differ from ours.

        Plain frames can take on a recorder's transforms if they came from `add`, or if the spaces
        came from the constructor and nothing has used them yet.
        """
        held = self.layout
        if held is None:
            return replace(self, layout=layout, found=found)
        if difference := held.difference(layout):
            raise InvalidInput(f"{difference}; give this source a buffer of its own")
        if found != self.found and (self.found or (held.declared and is_used)):
            raise InvalidInput(
                f"the buffer replays {list(self.found) or 'no wrappers'}, but this source "
                f"has {list(found) or 'none'}; wrap all its envs alike"
            )
        is_same = held.obs.space == layout.obs.space and held.action.space == layout.action.space
        is_better = layout.declared and not (held.declared and is_same)
        return replace(self, layout=layout if is_better else held, found=found)

    def with_source(self, source: Source, *, is_used: bool = True) -> "Schema":
        """Accept a recorder. It must undo the result's `found`, which may be fewer than its own."""
        space, found = source.stored_space, source.found
        if found and not self.found and self._stores(source.seen_space, source.action_space):
            space, found = source.seen_space, ()
        schema = self.with_layout(Layout(space, source.action_space), found, is_used=is_used)
        return schema.with_source_listed(source.provenance)

    def with_source_listed(self, source: Provenance) -> "Schema":
        """Equal recorders are listed once, however many there are."""
        sources = self.sources
        return self if source in sources else self.with_provenance({"sources": [*sources, source]})

    def _stores(self, observation_space: Space, action_space: Space) -> bool:
        try:
            given = Layout(observation_space, action_space)
        except InvalidInput:
            return False
        return self.layout is not None and self.layout.difference(given) is None
