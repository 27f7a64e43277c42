"""The `Reader`: what a view uses to turn rows into the fields of a batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gymreplay._kernels.random import Seeds
from gymreplay._sampling.device_transfer import DeviceTransfer
from gymreplay._sampling.extras import observation_extras, step_extras, stored_weights
from gymreplay._sampling.index import Indexes
from gymreplay._store.columns import ArrayColumn
from gymreplay._store.device import upload
from gymreplay._store.gather import gather_steps
from gymreplay._store.layout import Leaf
from gymreplay._store.rows import Array, Ints
from gymreplay._transforms import ObservationTransform, RandomShift, Read, ReadContext, Transform
from gymreplay._transforms.chain import has_absorbing, history_needed, transformed_reads
from gymreplay._transforms.reward import reward_bounds

Fields = dict[str, Any]


class Reader:
    """Reads one store through one series of transforms. Use it under the store's lock.

    Its tensors may be on the host or on the device. The sampler moves the finished batch.
    """

    def __init__(
        self,
        indexes: Indexes,
        transforms: Sequence[Transform],
        transfer: DeviceTransfer,
        seeds: Seeds,
    ) -> None:
        store = indexes.store
        assert store.layout is not None
        self.store, self.pool, self.layout = store, store.pool, store.layout
        self.sparse = store.sparse
        self.indexes, self.seeds, self.transfer = indexes, seeds, transfer
        self.tensor, self.cast = transfer.to_tensor, transfer.cast
        self.float_dtype = transfer.float_dtype  # Of rewards, discounts and weights.
        self.low, self.high = reward_bounds(transforms)  # Views clip each reward to these.
        self.absorbing = has_absorbing(transforms)
        store.keep_history(history_needed(transforms))
        reads = {leaf.name: self._stored(leaf) for leaf in self.layout.obs.leaves}
        changed = transformed_reads(self.layout.obs, reads, transforms, ReadContext(store, seeds))
        self.transformed, self._obs_reads = set(changed), list((reads | changed).values())
        self._action_columns = [store.columns[leaf.name] for leaf in self.layout.action.leaves]
        self._packed = self._packed_pair(transforms)
        # Gathering obs and next_obs together is faster, since they share frames. RandomShift must
        # treat them apart. Every storage and device must choose alike, to draw the same noise.
        self._reads_pairs = not any(isinstance(transform, RandomShift) for transform in transforms)
        is_ready = all(transfer.keeps_dtype(leaf.dtype) for leaf in self.layout.leaves)
        self._deliver_packed = self.tensor if is_ready else self.cast

    def _packed_pair(
        self, transforms: Sequence[Transform]
    ) -> tuple[ArrayColumn, ArrayColumn] | None:
        """The observation's and the action's column, if both are plain arrays inside the rows."""
        layout = self.layout
        if any(isinstance(transform, ObservationTransform) for transform in transforms):
            return None
        if not (layout.obs.is_leaf and layout.action.is_leaf):
            return None
        obs, action = self.store.columns["obs"], self.store.columns["action"]
        if not (isinstance(obs, ArrayColumn) and isinstance(action, ArrayColumn)):
            return None
        return (obs, action) if obs.region is action.region is self.pool.region else None

    def _stored(self, leaf: Leaf) -> Read:
        gather, device = self.store.columns[leaf.name].gather, self.transfer.device
        if self.transfer.on_host or leaf.dtype != np.uint8:
            return gather

        def read_on_device(rows: Ints, batch_axis: int) -> Any:
            """Upload bytes, and let the transforms expand them on the device."""
            pixels = gather(rows)
            return upload(device, pixels) if isinstance(pixels, np.ndarray) else pixels

        return read_on_device

    def rows(self, keys: Ints) -> Ints:
        """Where these keys, which must be held, are stored. The methods below take rows."""
        return self.pool.rows_of(keys)

    def item_fields(self, keys: Ints, rows: Ints | None = None) -> Fields:
        """The `key`, `weight` and `step` that every batch has. `rows` saves looking them up."""
        rows = self.rows(keys) if rows is None else rows
        steps = self.pool.header("step", rows).astype(np.int64)
        arrays = {"key": keys, "weight": self.weights(keys), "step": steps}
        return {name: self.tensor(array) for name, array in arrays.items()}

    def obs(self, rows: Ints, batch_axis: int = 0) -> Any:
        """The observations in these rows, transformed. Negative rows are padding."""
        tree, cast = self.layout.obs, self.cast
        if tree.is_leaf:
            return cast(self._obs_reads[0](rows, batch_axis))
        return tree.unflatten([cast(read(rows, batch_axis)) for read in self._obs_reads])

    def action(self, rows: Ints) -> Any:
        """The actions that led to these rows."""
        tree, cast = self.layout.action, self.cast
        if tree.is_leaf:
            return cast(self._action_columns[0].gather(rows))
        return tree.unflatten([cast(column.gather(rows)) for column in self._action_columns])

    def reward(self, rows: Ints) -> Any:
        """The clipped rewards that led to these rows."""
        rewards = np.clip(self.pool.header("reward", rows), self.low, self.high)
        return self.tensor(rewards.astype(self.float_dtype))

    def extras(
        self, obs_rows: Ints, next_rows: Ints | None = None, key_rows: Ints | None = None
    ) -> tuple[Fields, Fields]:
        """The values and presence of these observations' extras, and their steps' extras.

        Steps' extras are looked up by `key_rows`, if a view shows other rows than its steps' own.
        """
        values: Fields = {}
        present: Fields = {}
        sparse = self.sparse
        if sparse.of_steps or sparse.of_observations:
            rows = obs_rows if key_rows is None else key_rows
            of_steps = () if next_rows is None else step_extras(sparse, rows, next_rows)
            for name, found, is_there in (*of_steps, *observation_extras(sparse, obs_rows)):
                values[name], present[name] = self.cast(found), self.tensor(is_there)
        return values, present

    def weights(self, keys: Ints) -> Array:
        return stored_weights(self.store, keys, self.float_dtype)

    def transition(self, rows: Ints) -> Fields:
        """`obs`, `action`, `next_obs` and extras, from rows[0], rows[1] and rows[2] in turn."""
        if self._packed is not None:
            obs, action, next_obs = map(self._deliver_packed, gather_steps(*self._packed, rows))
        elif self._reads_pairs:
            pairs, tree = [read(rows[0:3:2], 1) for read in self._obs_reads], self.layout.obs
            # The halves of a tensor would share autograd's version count. `data` has its own.
            halves = [p if isinstance(p, np.ndarray) else (p[0].data, p[1].data) for p in pairs]
            obs = tree.unflatten([self.cast(pair[0]) for pair in halves])
            next_obs = tree.unflatten([self.cast(pair[1]) for pair in halves])
            action = self.action(rows[1])
        else:
            obs, action, next_obs = self.obs(rows[0]), self.action(rows[1]), self.obs(rows[2])
        fields = {"obs": obs, "action": action, "next_obs": next_obs}
        if self.sparse.of_steps or self.sparse.of_observations:
            fields["extras"], fields["present"] = self.extras(rows[0], rows[1])
            fields["next_extras"], fields["next_present"] = self.extras(rows[2])
        else:
            fields["extras"], fields["present"] = {}, {}
            fields["next_extras"], fields["next_present"] = {}, {}
        return fields
