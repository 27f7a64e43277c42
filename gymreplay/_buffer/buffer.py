"""ReplayBuffer: the public face of a store, its intake and its sampler."""

import dataclasses
import operator
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from multiprocessing.context import get_spawning_popen
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from gymreplay._buffer import notebook, persistence, stored
from gymreplay._buffer.feeds import Feed
from gymreplay._buffer.intake import Intake
from gymreplay._buffer.items import Items
from gymreplay._buffer.keys import checked_keys
from gymreplay._buffer.prefetch import BatchStream, stream_of
from gymreplay._buffer.sampler import Sampler, Transforms, no_priorities
from gymreplay._buffer.vector_feed import VectorFeed
from gymreplay._checks import flag, real, whole
from gymreplay._errors import InvalidInput
from gymreplay._kernels.random import Seeds
from gymreplay._store.device import resolve_device
from gymreplay._store.layout import Layout, Space
from gymreplay._store.rows import Array, Rows
from gymreplay._store.stats import Stats
from gymreplay._store.storage import Storage
from gymreplay._store.store import Store
from gymreplay._transforms import Transform
from gymreplay._transforms.chain import checked_transforms, transformed_space
from gymreplay._views import Batch, Prioritized, Transitions, View
from gymreplay._views.delivery import checked_device, checked_dtype
from gymreplay._views.index import STEPS, Rule

if TYPE_CHECKING:
    from gymreplay._datasets.streaming import Streamer
    from gymreplay._locations.locations import LocationLike

_TRANSITIONS = Transitions()


class ReplayBuffer:
    """Stores experience once, exactly, and samples it through any view.

    Args:
        capacity: Steps held, over all envs and sources together; the oldest go first. Memory is
            taken as it fills. None: no limit.
        view: What `sample` returns unless it is given another view.
        device: Where batches arrive: any torch device, or "auto".
        dtype: The dtype of a batch's floating fields (None: as stored). Rewards, discounts,
            weights and values never go below float32.
        transforms: Applied when sampling, after those that a recorder found.
        priority: Draw the items of `view` by priority. Other views are drawn uniformly.
        max_episodes: Also keep no more than this many finished episodes.
        compress: Lossless compression of images in RAM. "auto" compresses where that costs no
            speed; True also uses zstd, for frames under a moving camera.
        storage: "ram"; "device", to keep observations and actions on `device`; or "disk", for
            more than fits in RAM, in memory-mapped files under TMPDIR or /var/tmp.
        path: Also stream everything recorded to this dataset, a folder or a URI, carrying on
            from what it holds.
        seed: Of the draws and the noise.
        flush_seconds: How long a recorded step may wait before it is written to `path`.
        observation_space: With `action_space`, what `add` will be given. By default the first
            recorder or the first `add` settles that.
        action_space: See `observation_space`.
    """

    def __init__(
        self,
        capacity: int | float | None,
        view: View = _TRANSITIONS,
        *,
        device: Any = "cpu",
        dtype: Any = "float32",
        transforms: Sequence[Transform] = (),
        priority: Prioritized | None = None,
        max_episodes: int | None = None,
        compress: bool | Literal["auto"] = "auto",
        storage: Literal["ram", "device", "disk"] = "ram",
        path: "LocationLike | None" = None,
        seed: int | None = None,
        flush_seconds: float = 5.0,
        observation_space: Space | None = None,
        action_space: Space | None = None,
    ) -> None:
        self._capacity = None if capacity is None else whole("capacity", capacity)
        self._max_episodes = None if max_episodes is None else whole("max_episodes", max_episodes)
        self._view = checked_view(view)
        flush_seconds = real("flush_seconds", flush_seconds, least=0.001, most=1e6)
        seeds = Seeds(None if seed is None else whole("seed", seed, least=0, most=2**128))
        if not isinstance(priority, Prioritized | None):
            raise InvalidInput(f"priority must be gr.Prioritized(...) or None, not {priority!r}")
        place = Storage(storage, compress, checked_device(device))
        self._store = Store(self._capacity, self._max_episodes, place)
        own = checked_transforms(transforms)
        self._sampler = Sampler(self._store, view, own, priority, checked_dtype(dtype), seeds)
        self._provenance: dict[str, Any] = {"sources": []}
        self._stream: persistence.Stream | Streamer | None = None
        self._has_warned_of_update = False
        self._intake = self._new_intake()
        if observation_space is not None and action_space is not None:
            self._adopt(Layout(observation_space, action_space), ())
        elif observation_space is not None or action_space is not None:
            raise InvalidInput("give both observation_space and action_space, or neither")
        if path is not None:
            self._stream = persistence.Stream(self, path, flush_seconds)

    # What it is

    @property
    def capacity(self) -> int | None:
        """The most steps that it holds."""
        return self._capacity

    @property
    def view(self) -> View:
        """What `sample` returns by default."""
        return self._view

    @property
    def device(self) -> Any:
        """The torch device where batches arrive."""
        return resolve_device(self._sampler.device)

    @property
    def observation_space(self) -> Space | None:
        """The space of a batch's observations, after all transforms. None until it is known."""
        layout, chain = self._store.layout, (*self._found, *self._sampler.own)
        return None if layout is None else transformed_space(layout.obs.space, chain)

    @property
    def action_space(self) -> Space | None:
        """None until it is known."""
        return None if self._store.layout is None else self._store.layout.action.space

    @property
    def beta(self) -> float:
        """The exponent of the importance weights. Assign to it to anneal it."""
        return self._sampler.beta

    @beta.setter
    def beta(self, beta: float) -> None:
        if self._sampler.priority is None:
            raise no_priorities()
        self._sampler.beta = real("beta", beta, 0, 1)

    @property
    def stats(self) -> Stats:
        """What it holds now, in numbers."""
        return self._store.stats()

    def __len__(self) -> int:
        """The steps held."""
        return int(self._store.peek(lambda: self._store.pool.counts["steps"]))

    def __repr__(self) -> str:
        return notebook.one_line(self)

    def _repr_html_(self) -> str:
        """What a notebook shows: the stats, and a few frames or steps."""
        return self._store.read(notebook.card, self)

    # Batches

    def sample(
        self,
        n: int,
        view: View | None = None,
        *,
        replace: bool = True,
        transforms: Sequence[Transform] | None = None,
    ) -> Batch:
        """A batch of `n` items, exactly uniform over the view's, or by priority.

        `transforms` replaces the constructor's for this call. Raises `NotEnoughData` if there are
        no items, or with `replace=False` fewer than `n`.
        """
        chain = None if transforms is None else checked_transforms(transforms)
        view = self._view if view is None else checked_view(view)
        replace = replace is True or flag("replace", replace)
        return self._store.read(self._sampler.sample, whole("n", n), view, replace, chain)

    def get(
        self, key: Any, view: View | None = None, *, transforms: Sequence[Transform] | None = None
    ) -> Batch:
        """The batch of the items that start at these keys."""
        chain = None if transforms is None else checked_transforms(transforms)
        return self._store.read(self._sampler.get, key, self._chosen(view), chain)

    def batches(self, n: int, view: View | None = None, *, shuffle: bool = True) -> Iterator[Batch]:
        """One pass: every item once, `n` at a time. Unshuffled: env by env, oldest first."""
        return self._sampler.one_pass(whole("n", n), self._chosen(view), shuffle)

    def stream(self, n: int, view: View | None = None, prefetch: int = 2) -> BatchStream:
        """An endless iterator of `sample(n, view)`, with `prefetch` batches made ahead on a thread.

        So a batch may lack the newest steps and priorities.
        """
        return stream_of(self.sample, n, self._chosen(view), prefetch)

    def update_priorities(self, key: Any, priority: Any) -> None:
        """Set these items' priorities, usually to their absolute errors. Stale keys are ignored."""
        self._store.change_soon(self._sampler.update_priorities, key, priority)

    def count(self, view: View | None = None) -> int:
        """How many items the view has now."""
        return self._store.read(lambda: self._sampler.index(self._chosen(view)).count)

    def dataset(self, view: View | None = None) -> Items:
        """The view's items, transformed, as a torch Dataset of dicts."""
        return Items(self, self._chosen(view))

    def _chosen(self, view: View | None) -> View:
        return self._view if view is None else checked_view(view)

    # Steps as they are stored

    def __getitem__(self, index: Any) -> Any:
        """A step as a dict, several for a slice or a list, or a whole column by its name.

        All NumPy, as stored: one frame rather than a stack. Steps run env by env, oldest first.
        """
        return self._store.read(self._stored, index)

    def _stored(self, index: Any) -> Any:
        steps = self._sampler.indexes.get(Rule(STEPS))
        if isinstance(index, str):
            ranks = np.arange(steps.count, dtype=np.int64)
            return stored.read_field(self._store, steps.keys_at(ranks), index)
        if isinstance(index, slice):
            index = np.arange(*index.indices(steps.count), dtype=np.int64)
        keys = steps.keys_at(stored.checked_ranks(index, steps.count))
        fields = stored.read_steps(self._store, keys)
        return fields if np.ndim(index) else stored.pick(fields, 0)

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        """A DataLoader asks for a batch's steps in one call."""
        fields = self[list(indices)]
        return [stored.pick(fields, place) for place in range(len(indices))]

    def episode(self, i: int) -> dict[str, Any]:
        """The i-th of `stats.episodes`, in order of finishing: T+1 `obs`, and T of the rest."""
        return self._store.read(stored.read_episode, self._store, operator.index(i))

    def update(self, key: Any, extras: Mapping[str, Any]) -> None:
        """Rewrite extras of stored steps, for keys of any shape. Evicted keys and -1 are ignored.

        `save` keeps the new values; the dataset at `path` keeps the recorded ones.
        """
        self._store.change_soon(self._update, key, extras)
        if self._stream is not None and not self._has_warned_of_update:
            self._has_warned_of_update = True
            warnings.warn(
                "update() changes the buffer, but its dataset at path= keeps the recorded values; "
                "call save() with another folder to keep the new ones",
                stacklevel=2,
            )

    def _update(self, key: Any, extras: Mapping[str, Any]) -> None:
        stored.rewrite_extras(self._store, checked_keys(self._store, key), extras)

    # Steps without a wrapper

    def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        extras: Mapping[str, Any] | None = None,
        step: int | None = None,
        lane: int = 0,
    ) -> None:
        """Store one step. Give each env its own `lane`.

        If `obs` is not that lane's last `next_obs`, or `step` does not follow on, there is a gap:
        nothing reads across it, but flags, `step` and the episode count stay as given.
        """
        outcome = reward, flag("terminated", terminated), flag("truncated", truncated)
        step = None if step is None else whole("step", step, least=0, most=2**30)
        self._intake.add(obs, action, next_obs, outcome, extras, step, whole("lane", lane, least=0))

    def add_episode(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        *,
        terminated: bool,
        extras: Mapping[str, Any] | None = None,
        lane: int = 0,
    ) -> None:
        """Store T+1 observations and T of the rest. If not `terminated`, it was truncated."""
        ending, lane = flag("terminated", terminated), whole("lane", lane, least=0)
        self._store.change_soon(self._intake.add_episode, obs, action, reward, ending, extras, lane)

    def extend(self, other: "ReplayBuffer") -> None:
        """Copy another buffer's steps in, weights and extras included."""
        if not isinstance(other, ReplayBuffer):
            raise InvalidInput(f"extend takes a ReplayBuffer, not a {type(other).__name__}")
        self._intake.extend(other._sampler)

    # Disk

    def save(self, path: "LocationLike") -> None:
        """Write what is held, with priorities and random state, as a dataset for `gr.load`."""
        store = self._store
        if store.is_interrupted and not store.must_defer:
            persistence.save(self, path)  # The interrupted call only reads, so this need not wait.
        else:
            store.persist(lambda: persistence.save(self, path))

    def flush(self) -> None:
        """Return once every step so far is in the dataset at `path`."""
        if self._store.must_defer:
            self._store.defer(self.flush)
            return
        try:
            self._store.commit()
        finally:
            if self._stream is not None:
                self._stream.flush()  # Outside the lock, so that other threads go on sampling.

    def close(self) -> None:
        """Cut the running episodes and finish the dataset at `path`. Sampling goes on working."""
        if self._store.is_interrupted:
            self.flush()  # The close must wait, and the handler may end the process first.
        self._store.persist(self._close)

    def _close(self) -> None:
        try:
            self._store.cut_all()
        finally:
            if self._stream is not None:
                try:
                    self._stream.close()
                finally:
                    if self._stream.closed:
                        self._store.sink = _warn_of_closed_dataset

    def __enter__(self) -> "ReplayBuffer":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """For `copy.deepcopy` and DataLoader workers. The copy does not write to `path`."""
        copy_number = self._sampler.seeds.copy_number()
        return self._store.read(self._pickled) | {"copy": copy_number}

    def _pickled(self) -> dict[str, Any]:
        place = self._store.storage
        if place.kind == "disk" and get_spawning_popen() is not None:
            # The new process maps the same files, and copies no rows.
            return {"shared": vars(self) | {"_stream": None, "_intake": None}}
        machine = {"device": place.device, "storage": place.kind, "compress": place.compress}
        return {
            "arguments": self._settings() | machine,
            "description": (self._store.layout, self._found, self._provenance),
            "chunks": list(self._store.export()),
            "state": self._state(),
        }

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        if "shared" in pickled:
            vars(self).update(pickled["shared"])
            self._intake = self._new_intake()
        else:
            ReplayBuffer.__init__(self, **pickled["arguments"])
            layout, found, self._provenance = pickled["description"]
            if layout is not None:
                self._adopt(layout, found)
            self._restore(pickled["state"], pickled["chunks"])
        if "copy" in pickled and self._sampler.seeds.take_copy_number(*pickled["copy"]):
            self._store.become_copy()

    def _new_intake(self) -> Intake:
        # Without a cycle, a buffer that is dropped finishes its dataset at once.
        describe = weakref.WeakMethod(self._describe)
        return Intake(self._sampler, lambda: (method := describe()) and method())

    # For recorders and datasets

    @property
    def _found(self) -> Transforms:
        return self._sampler.found

    def _attach(
        self, seen: Space, stored: Space, action: Space, found: Any, provenance: dict[str, Any]
    ) -> Any:
        def attach() -> Transforms:
            undone = self._intake.attach(seen, stored, action, tuple(found))
            sources = self._provenance["sources"]
            if provenance not in sources:
                sources.append(provenance)
                self._describe()
            return undone

        return self._store.change(attach)

    def _save_now(self, path: "LocationLike") -> None:
        """For a caller that reads the files next, and so cannot have the save deferred."""
        self._store.read(persistence.save, self, path)

    def _feed(self) -> Feed:
        return self._store.change(self._intake.feed, self.flush)

    def _vector_feed(self, num_envs: int) -> VectorFeed:
        return self._store.change(self._intake.vector_feed, num_envs, self.flush)

    def _adopt(self, layout: Layout, found: Iterable[Transform]) -> None:
        self._store.change(self._intake.adopt, layout, tuple(found))

    def _note(self, key: str, value: Any) -> None:
        self._provenance[key] = value
        self._describe()

    def _describe(self) -> None:
        if isinstance(self._stream, persistence.Stream):
            self._stream.describe()

    def _settings(self) -> dict[str, Any]:
        priority = self._sampler.priority
        return {
            "capacity": self._capacity,
            "view": self._view,
            "dtype": self._sampler.dtype,
            "transforms": self._sampler.own,
            "max_episodes": self._max_episodes,
            "priority": priority and dataclasses.replace(priority, beta=self.beta),
        }

    def _state(self) -> dict[str, Array]:
        return self._store.peek(self._sampler.state)

    def _restore(self, state: Mapping[str, Array], chunks: Iterable[Rows]) -> None:
        self._store.change(self._sampler.restore, state, chunks)


def checked_view(view: Any) -> View:
    if not isinstance(view, View):
        raise InvalidInput(f"view must be one such as gr.Transitions(n_step=3), not {view!r}")
    return view


def _warn_of_closed_dataset(_: Rows) -> None:
    warnings.warn(
        "the buffer was closed, so new steps do not reach its dataset; "
        "make another with the same path to carry on",
        stacklevel=1,
    )
