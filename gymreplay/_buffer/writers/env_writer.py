"""The ways into a store: a feed writes one env's lane, a vector feed one lane for each env."""

import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from gymreplay._buffer.writers.row_builder import SparseValues, merge_sparse
from gymreplay._checks import check_bool
from gymreplay._errors import InvalidInput
from gymreplay._store.layout import Leaf, Tree
from gymreplay._store.rows import (
    CUT,
    EXTRAS,
    FIRST,
    GAP,
    HEADER_FORMAT,
    HEADER_SIZE,
    OBS_EXTRAS,
    RESETS,
    TERMINATED,
    TRUNCATED,
    Sparse,
    objects,
)
from gymreplay._store.store import Store
from gymreplay._store.values import as_array, extra_value, leaf_array

Named = Mapping[str, Any]
# A value's fixed leaves as bytes, with its loose ones if it has any.
Packed = bytes | tuple[bytes, SparseValues]

_STAGED_BYTES = 512 << 10  # More would make recording cheaper, and the next sample slower.
_MOST_STAGED, _FEWEST_STAGED = 512, 4
_ONLY_ROW, _SECOND_ROW = np.zeros(1, np.int64), np.ones(1, np.int64)

_pack_header = struct.Struct(HEADER_FORMAT).pack
# The store fills in a step's `step` and `age`, and padding packs faster than zeros do.
_pack_step_header = struct.Struct(HEADER_FORMAT.replace("ii", "8x")).pack


def staging_limit(record_size: int, num_envs: int = 1) -> int:
    """How many steps to gather before a commit, part of whose cost is for each lane."""
    most = max(_MOST_STAGED // num_envs, _FEWEST_STAGED)
    return max(1, min(_STAGED_BYTES // (record_size * num_envs), most))


class EnvWriter:
    """Checks one env's values, copies them as bytes, and stages them.

    This is on the path of every step, so the usual case makes as few Python calls as it can.

    Ctrl-C may stop any method at any line. The caller must then `start` or `cut` before it appends
    again. `_is_open` errs only towards false, which is safe: a FIRST row may follow any row.
    """

    def __init__(self, store: Store, lane: int, on_close: Callable[[], None]) -> None:
        layout = store.layout
        assert layout is not None
        self.lane = lane
        self.running = False
        self.last_obs: Packed = b""
        order = (*layout.small, *layout.large)
        self.pack_action = _packer(layout.action, order)
        self.pack_obs = _packer(layout.obs, order)
        self._store, self._staged, self._on_close = store, store.staged, on_close
        self._limit = staging_limit(layout.record.itemsize)
        self._record_size = layout.record.itemsize
        self._no_action = bytes(sum(leaf.nbytes for leaf in layout.action.leaves if leaf.fixed))
        self._is_plain = all(leaf.fixed for leaf in layout.leaves)
        self._start: tuple[bytes, SparseValues] | None = None  # Held back until its first step.
        self.has_written = False
        self._is_open = False  # Whether the store has an episode of ours running.
        self._is_routine = False  # Whether the next step is bytes that follow the last row.
        self._is_closed = False

    def begin(self, obs: Any, obs_extras: Named | None = None, resets: Any = None) -> None:
        """Start an episode, and cut the one that was running.

        `resets` is plain data, and is not copied: it must not change once a step is appended.
        """
        self.cut()
        sparse = _sparse(OBS_EXTRAS, obs_extras) if obs_extras else {}
        if resets is not None:
            sparse[RESETS] = Sparse(_ONLY_ROW, objects([resets]))
        self.start(self.pack_obs(obs), sparse, step=0)

    def resume(self, obs: Any, obs_extras: Named, step: int) -> None:
        """Go on from this observation, after steps that were not stored."""
        self.start(self.pack_obs(obs), _sparse(OBS_EXTRAS, obs_extras), step)

    def start(self, obs: Packed, sparse: SparseValues, step: int) -> None:
        """Start a run of steps: an episode, or after a gap the rest of the one that is open."""
        flags = GAP if self._is_open else FIRST if self.has_written and not step else FIRST | GAP
        row = _pack_header(0.0, self.lane, step, 0, flags) + self._no_action
        row += _take_sparse(obs, sparse)
        self._start, self.running, self._is_routine = (row, sparse), True, False

    def append(
        self,
        action: Packed,
        obs: Any,
        reward: Any,
        terminated: Any,
        truncated: Any,
        extras: Named | None = None,
        obs_extras: Named | None = None,
    ) -> None:
        """Stage one step, or raise and stage nothing."""
        obs = self.last_obs = self.pack_obs(obs)
        try:
            flags = (TERMINATED if terminated else 0) | (TRUNCATED if truncated else 0)
            header = _pack_step_header(reward, self.lane, flags)
        except (struct.error, TypeError, ValueError, RuntimeError):
            flags = check_bool("terminated", terminated) * TERMINATED
            flags |= check_bool("truncated", truncated) * TRUNCATED
            header = _pack_step_header(checked_reward(reward), self.lane, flags)
        if self._is_routine and not extras and not obs_extras:
            if flags:
                self.running = self._is_open = self._is_routine = False
            self._staged.append(header + action + obs)  # type: ignore[operator]  # Both are bytes.
        else:
            sparse = _sparse(EXTRAS, extras) if extras else {}
            if obs_extras:
                sparse |= _sparse(OBS_EXTRAS, obs_extras)
            self._stage_in_full(header, action, obs, sparse, ends=bool(flags))
        if len(self._staged) >= self._limit or self._store.commit_every_step:
            self._store.commit()

    def _stage_in_full(
        self, header: bytes, action: Packed, obs: Packed, sparse: SparseValues, ends: bool
    ) -> None:
        start, was_open = self._start, self._is_open
        if not self.running:  # A signal handler cut the episode during this step.
            return
        data = header + _take_sparse(action, sparse) + _take_sparse(obs, sparse)
        if start is not None:
            data = start[0] + data
            if sparse or start[1]:
                second = {name: Sparse(_SECOND_ROW, values) for name, (_, values) in sparse.items()}
                sparse = merge_sparse(self._store, [start[1], second])
        if ends:
            self._is_open = self._is_routine = False
        try:
            self._store.stage(data, sparse)
        except InvalidInput:
            self._is_open = was_open and self.running
            raise
        self._start, self.has_written = None, True
        self.running = self._is_open = self.running and not ends
        self._is_routine = self.running and self._is_plain

    def check_extras(self, extras: Named) -> dict[str, Any]:
        """Copies of the values, which `append` will accept."""
        sparse = _sparse(EXTRAS, extras)
        self._store.check(sparse)
        return {name.removeprefix(EXTRAS): values[0] for name, (_, values) in sparse.items()}

    def cut(self) -> None:
        self._start, self.running, self._is_routine = None, False, False
        if self._is_open:
            marker = _pack_header(0.0, self.lane, 0, 0, CUT)
            marker += bytes(self._record_size - HEADER_SIZE)
            self._is_open = False
            self._staged.append(marker)

    def withdraw_start(self) -> None:
        """Go back to how things were before `start`."""
        self._start, self.running = None, self._is_open

    def take_over(self, is_open: bool) -> None:
        """Carry on from what the lane already holds."""
        self._start, self.has_written, self._is_routine = None, True, False
        self.running = self._is_open = is_open

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self.cut()
            self._on_close()


def checked_reward(reward: Any) -> float:
    array = as_array("reward", reward)
    if array.size != 1:
        raise InvalidInput(f"reward must be one number, not an array of shape {array.shape}")
    return float(array.item())


def checked_name(name: Any) -> str:
    if not isinstance(name, str) or not name:
        raise InvalidInput(f"an extra's name must be text, not {name!r}")
    return name


def named_values(extras: Any) -> Iterable[tuple[str, Any]]:
    """Anything with `items` will do, such as a TensorDict."""
    if not hasattr(extras, "items"):
        raise InvalidInput(f"extras must be a dict of names and values, not {extras!r:.80}")
    return [(checked_name(name), value) for name, value in extras.items()]


def _sparse(prefix: str, named: Named) -> SparseValues:
    return {
        prefix + name: Sparse(_ONLY_ROW, extra_value(prefix + name, value))
        for name, value in named_values(named)
        if value is not None
    }


def _take_sparse(packed: Packed, sparse: SparseValues) -> bytes:
    if isinstance(packed, bytes):
        return packed
    sparse.update(packed[1])
    return packed[0]


def _packer(tree: Tree, order: Sequence[Leaf]) -> Callable[[Any], Packed]:
    """A function that checks a value of the tree and copies it, in the order of a record."""
    if tree.is_leaf and tree.leaves[0].fixed:
        return _leaf_packer(tree.leaves[0])
    fixed = [(tree.leaves.index(leaf), _leaf_packer(leaf)) for leaf in order if leaf in tree.leaves]
    others = [(place, leaf) for place, leaf in enumerate(tree.leaves) if not leaf.fixed]

    def pack(value: Any) -> Packed:
        parts = tree.flatten(value)
        data = b"".join([pack_leaf(parts[place]) for place, pack_leaf in fixed])
        if not others:
            return data
        return data, {
            leaf.name: Sparse(_ONLY_ROW, leaf_array(leaf, parts[at])) for at, leaf in others
        }

    return pack


def _leaf_packer(leaf: Leaf) -> Callable[[Any], bytes]:
    shape, dtype, array = leaf.shape, leaf.dtype, np.ndarray

    def pack_array(value: Any) -> bytes:
        if type(value) is array and value.dtype is dtype and value.shape == shape:
            return value.tobytes()
        return leaf_array(leaf, value).tobytes()

    if shape or dtype.kind not in "iu" or not dtype.isnative:
        return pack_array
    pack = struct.Struct(dtype.char).pack

    def pack_integer(value: Any) -> bytes:
        if type(value) is int or type(value) is np.int64:
            try:
                return pack(value)
            except struct.error:
                pass  # `leaf_array` says why.
        return leaf_array(leaf, value).tobytes()

    return pack_integer
