"""D4RL's HDF5 files: a row a step, with episodes one after another."""

from typing import Any

import numpy as np

from gymreplay._buffer.buffer import ReplayBuffer
from gymreplay._optional import require
from gymreplay._store.rows import EXTRAS
from gymreplay.formats import _table
from gymreplay.formats._episode_ends import take_terminals_and_timeouts
from gymreplay.formats._exporter import Exporter, as_seen, locked
from gymreplay.formats._files import Location, as_path, reading, whole_target
from gymreplay.formats._hdf5 import Contents, open_hdf5
from gymreplay.formats._importer import ORIGIN, filling
from gymreplay.formats._infos import Info, mask_name, read_infos, without_none
from gymreplay.formats._notes import note, note_count, note_dropped
from gymreplay.formats._npz import Chunked

_INFOS = "infos/"


def from_d4rl(source: Location, **buffer_arguments: Any) -> ReplayBuffer:
    """Read an HDF5 file of `observations`, `actions`, `rewards`, `terminals` and `timeouts`.

    Without `next_observations`, a terminated episode keeps its last step, and in any other the last
    row serves as the final observation. Arrays under `infos/` become extras. Episodes also end
    where another array says so, such as d3rlpy's `episode_terminals`.
    """
    path = as_path(source)
    with reading(path, "d4rl"), open_hdf5(path) as file:
        table = _read_table(Contents(file).arrays_in(file))
        origin = {ORIGIN: {"format": "d4rl", "name": path.name}}
        with filling(buffer_arguments, table.layout(), (), origin) as importer:
            _table.fill(importer, table)
    return importer.buffer


def _read_table(columns: _table.Columns) -> _table.Table:
    _table.require_arrays(columns, "observations", "actions", "rewards", "terminals")
    count = _table.row_count(columns, "rewards")
    has_next = bool(_table.under(columns, "next_observations"))
    obs, action = (_table.take(columns, name, count) for name in ("observations", "actions"))
    reward = _table.numbers(_table.take_scalars(columns, "rewards", count))
    next_obs = _table.take(columns, "next_observations", count) if has_next else None
    ends = take_terminals_and_timeouts(columns, count, has_next)
    extras = _take_infos(columns, count)
    table = _table.Table(obs, action, reward, *ends, next_obs, extras, has_gaps=False)
    if "discrete_action" in columns and "version" not in columns:
        note(
            "this is d3rlpy's file, with no version, and is read as its version 1 does; before "
            "that, a row's reward was that of the step before"
        )
    note_dropped(_top_names(columns), "only infos/ with a row for each step become extras")
    return table


def _take_infos(columns: _table.Columns, count: int) -> dict[str, Info]:
    named = {
        name: column
        for name, column in columns.items()
        if name.startswith(_INFOS) and column.shape[:1] == (count,)
    }
    infos, unusable = read_infos(named)
    for name in named.keys() - unusable:
        del columns[name]
    return {EXTRAS + name.removeprefix(_INFOS): info for name, info in infos.items()}


def _top_names(columns: _table.Columns) -> set[str]:
    return {name if name.startswith(_INFOS) else name.partition("/")[0] for name in columns}


def to_d4rl(buffer: ReplayBuffer, target: Location) -> None:
    """Write a D4RL file, with `next_observations`, and the steps' extras under `infos/`.

    D4RL's readers take the next row as the next step, so where it is not, the row is a timeout.
    """
    with locked(buffer), whole_target(as_path(target)) as draft, open_hdf5(draft, "w") as file:
        held = as_seen(buffer)
        obs, broken_off = held.layout.obs, held.ends_run & ~held.done
        broken_off[-1] = False  # No row follows the last.
        arrays = {
            **held.columns("observations", obs, held.rows),
            **held.columns("actions", held.layout.action, held.led_to),
            **held.columns("next_observations", obs, held.led_to),
            "rewards": Chunked.of(held.reward),
            "terminals": Chunked.of(held.terminated),
            "timeouts": Chunked.of(held.truncated | broken_off),
            **_infos(held),
        }
        held.note_late_starts()
        note_count(broken_off.sum(), "step", "marked {} as timeouts, at gaps and unfinished ends")
        for name, array in arrays.items():
            _write(file, name, array)


def _infos(held: Exporter) -> dict[str, Chunked]:
    writable, arrays = held.writable_extras(), {}
    of_observations = [name for name in writable if not name.startswith(EXTRAS)]
    held.note_lost([name for name in held.extras if name not in of_observations], "d4rl")
    for name in writable:
        if name.startswith(EXTRAS):
            column, path = held.extras[name], _INFOS + name.removeprefix(EXTRAS)
            chunks = map(without_none, map(column.gather, held.in_chunks(held.led_to)))
            arrays[path] = Chunked((len(held), *column.shape), column.dtype, chunks)
            if not (present := column.present(held.led_to)).all():
                arrays[mask_name(path)] = Chunked.of(present)
    return arrays


def _write(file: Any, name: str, array: Chunked) -> None:
    dtype = require("h5py", "hdf5").string_dtype() if array.dtype.hasobject else array.dtype
    # Chunks of whole rows, so that each is compressed once.
    row_bytes = int(np.prod(array.shape[1:])) * array.dtype.itemsize
    packing = {}
    if row_bytes:
        rows = max(1, min(array.shape[0], (1 << 18) // row_bytes))
        packing = {"chunks": (rows, *array.shape[1:]), "compression": "gzip", "compression_opts": 1}
    written, start = file.create_dataset(name, array.shape, dtype, **packing), 0
    for chunk in array.chunks:
        written[start : start + len(chunk)] = chunk
        start += len(chunk)
