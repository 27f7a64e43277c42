"""Applying a list of transforms in order."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple, overload

from gymreplay._errors import InvalidInput
from gymreplay._store.layout import Leaf, Space, Tree
from gymreplay._store.rows import Array
from gymreplay._transforms.absorbing import Absorbing
from gymreplay._transforms.random_shift import RandomShift, shift_images
from gymreplay._transforms.reward import ClipReward
from gymreplay._transforms.stack import Stack
from gymreplay._transforms.transform import ObservationTransform, Read, ReadContext, Seed, Values

if TYPE_CHECKING:
    from torch import Tensor

Transform = ObservationTransform | ClipReward
Transforms = tuple[Transform, ...]


class BoundTransform(NamedTuple):
    """A transform as it applies to one leaf. Other packages use transforms only through this."""

    transform: ObservationTransform
    before: Leaf
    after: Leaf

    @overload
    def apply(self, values: Array, seed: int = 0) -> Array: ...
    @overload
    def apply(self, values: "Tensor", seed: Seed = 0) -> "Tensor": ...
    def apply(self, values: Values, seed: Seed = 0) -> Values:
        """Not for a `Stack`, which needs earlier frames (see `join_frames`), or a `RandomShift`."""
        return self.transform._apply(values, seed)

    def shift(self, images: "Tensor", shifts: "Tensor") -> "Tensor":
        """Apply a `RandomShift`. `shifts` is (*batch axes, 2), on the images' device."""
        assert isinstance(self.transform, RandomShift)
        return shift_images(images, self.transform._planes_of(self.before), shifts)

    def undo(self, values: Array) -> Array:
        return self.transform._undo(values)


def bind(
    stored: Tree, transforms: Iterable[Transform], wrapper: object = None
) -> Iterator[BoundTransform]:
    """Pair each transform with its leaves, in order. Raises, naming `wrapper`, if one has none."""
    tree, originals = stored, {leaf.name: leaf for leaf in stored.leaves}
    earlier: dict[str, list[ObservationTransform]] = {name: [] for name in originals}
    for transform in transforms:
        if isinstance(transform, ObservationTransform):
            chosen = transform._chosen(tree, wrapper)
            tree = Tree("obs", transform._space(tree, chosen))
            after = {leaf.name: leaf for leaf in tree.leaves}
            for leaf in transform._narrowed(chosen, stored):
                specialised = transform._for_leaf(originals[leaf.name], earlier[leaf.name])
                yield BoundTransform(specialised, leaf, after[leaf.name])
                earlier[leaf.name].append(transform)


def transformed_reads(
    stored: Tree, reads: Mapping[str, Read], transforms: Iterable[Transform], context: ReadContext
) -> dict[str, Read]:
    """Wrap the `reads` of stored leaves in their transforms. Unchanged leaves are omitted."""
    changed: dict[str, Read] = {}
    for transform, leaf, _ in bind(stored, transforms):
        inner = changed.get(leaf.name, reads[leaf.name])
        changed[leaf.name] = transform._reader(inner, leaf, context)
    return changed


def transformed_space(space: Space, transforms: Iterable[Transform]) -> Space:
    """The space of a batch's observations. Raises if a transform does not apply."""
    for transform in transforms:
        if isinstance(transform, ObservationTransform):
            tree = Tree("obs", space)
            space = transform._space(tree, transform._chosen(tree))
    return space


def has_absorbing(transforms: Iterable[Transform]) -> bool:
    return any(isinstance(transform, Absorbing) for transform in transforms)


def history_needed(transforms: Iterable[Transform]) -> int:
    """How many rows before an observation the transforms read."""
    return sum(transform.size - 1 for transform in transforms if isinstance(transform, Stack))


def checked_transforms(transforms: object) -> Transforms:
    listed = (transforms,) if isinstance(transforms, Transform) else transforms
    if not isinstance(listed, list | tuple) or not all(isinstance(t, Transform) for t in listed):
        raise InvalidInput(
            f"transforms must be a list such as [gr.Stack(4), gr.Scale()], not {transforms!r}"
        )
    for transform in listed:
        if callable(transform) and type(transform).__call__ is not RandomShift.__call__:
            # Not an error, since a pickled buffer may hold one, and must still open.
            warnings.warn(
                f"{type(transform).__name__} overrides __call__, which a buffer never calls, so "
                "batches have only its parent's effect; give the buffer the parent class, and "
                "call yours on the batch",
                stacklevel=3,
            )
    return tuple(listed)
