"""Fuzzes all that reads a dataset. An input changes a sound one, which is then sealed again.

Every reader must work or raise one of our errors, and `load` must take what `verify` calls sound
row by row. docs/limits.md says how to run it.
"""

import contextlib
import functools
import hashlib
import io
import json
import tempfile
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from forging import (
    Choices,
    change_array,
    change_bytes,
    change_json,
    files_in,
    fuzz,
    sealed,
    write_files,
)
from gymnasium import spaces

if __name__ == "__main__":
    import atheris

    # numba cannot compile instrumented code, so the modules that have kernels come first.
    import gymreplay._buffer.buffer

    _importing = atheris.instrument_imports(include=["gymreplay"])
else:
    _importing = contextlib.nullcontext()

with _importing:
    import gymreplay as gr
    from gymreplay._buffer import from_datasets  # noqa: F401
    from gymreplay._cli.info import info
    from gymreplay._datasets.filter.filter import filter_datasets
    from gymreplay._datasets.filter.selection import Choice
    from gymreplay._datasets.integrity import check_integrity
    from gymreplay._datasets.reader import Dataset
    from gymreplay._runs.replay.verify import Replay
    from gymreplay._runs.resuming import recorded_in
    from gymreplay._viewer.page_api import PageApi
    from gymreplay.wrappers import Record

_COLUMNS = b"gymreplay.columns"
_DONORS = [
    {"type": "Stack", "size": 3, "axis": "channels"},
    {"type": "Dequantize"},
    {"type": "Absorbing"},
    {"type": "Levels"},
    {"type": "RandomShift", "pad": 2},
    {"type": "Episodes", "max_length": 3},
    {"type": "Sequences", "length": 2, "burn_in": 1, "boundary": "pad"},
    {"type": "Tuple", "spaces": []},
    {"type": "AnyText", "name": "Mission"},
    {"type": "MultiBinary", "n": 2},
    {"config": {"run": {"steps": 1}}},
]


def _record_cartpole(folder):
    with gr.ReplayBuffer(None, gr.Transitions(n_step=2), path=folder) as buffer:
        env = Record(gym.wrappers.FrameStackObservation(gym.make("CartPole-v1"), 2), buffer)
        for seed in range(3):
            env.reset(seed=seed, options={"low": -0.01})
            for _ in range(3):
                env.step(seed % 2)
                buffer.flush() if seed == 1 else None


def _save_frames(folder):
    """With priorities, two lanes, and evicted steps that stacks still need."""
    arguments = {"transforms": [gr.Stack(2), gr.RandomShift(1)], "priority": gr.Prioritized()}
    buffer = gr.ReplayBuffer(12, seed=0, **arguments)
    for step in range(150):
        obs, next_obs = (np.full((6, 6), step // 2 + ahead, np.uint8) for ahead in (0, 1))
        extras = {"weight": 0.5} if step % 3 else {"q": np.ones(2, np.float32)}
        buffer.add(obs, step, 1.0, next_obs, step == 145, False, extras=extras, lane=step % 2)
    buffer.save(folder)


def _save_ragged(folder):
    box = spaces.Box(0, 1, (2,))
    members = {"name": spaces.Text(5), "seen": spaces.Sequence(box), "state": box}
    observation, action = spaces.Dict(members), spaces.OneOf([spaces.Discrete(2), box])
    observation.seed(0)
    action.seed(0)
    buffer = gr.ReplayBuffer(9, gr.Sequences(2), observation_space=observation, action_space=action)
    obs = observation.sample()
    for step in range(5):
        next_obs = observation.sample()
        buffer.add(obs, action.sample(), 0.0, next_obs, False, step == 2, extras={"is": {"a": 1}})
        obs = next_obs
    buffer.save(folder)


@functools.cache
def _originals():
    originals = []
    for write in (_record_cartpole, _save_frames, _save_ragged):
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder))
            originals.append(files_in(Path(folder)))
    return originals


def _change_segment(data, choices):
    table = pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False)
    listing, how = json.loads(table.schema.metadata[_COLUMNS]), choices.below(8)
    at = choices.below(table.num_columns)
    field, values = table.field(at), table.column(at).to_pylist()
    row = choices.below(len(values))
    if how == 0:
        change_json(listing, choices)
    elif how == 1:
        table = table.remove_column(at)
        del listing[at]
    elif how == 2:
        name = choices.pick([*table.column_names, "resets", "flags", "extras/q", "obs_extras/q"])
        table = table.set_column(at, name, table.column(at))
        if name in table.column_names[:at] + table.column_names[at + 1 :]:
            other = next(i for i, each in enumerate(table.column_names) if each == name and i != at)
            table = table.set_column(other, field.name, table.column(other))
            listing[other]["name"] = field.name
        listing[at]["name"] = name
    else:
        if how == 3:
            values[row] = choices.pick([None, *values])
        elif listing[at]["encoding"] == "json":
            holder = [json.loads(values[row] or "null")]
            change_json(holder, choices)
            values[row] = json.dumps(holder[0] if holder else None)
        elif pa.types.is_boolean(field.type):
            values[row] = not values[row]
        else:
            values[row] = change_array(values[row], choices).tolist()
        table = table.set_column(at, field, pa.array(values, field.type))
    output = pa.BufferOutputStream()
    table = table.replace_schema_metadata({_COLUMNS: json.dumps(listing)})
    pq.write_table(table, output, compression="none", use_dictionary=bool(choices.below(2)))
    return output.getvalue().to_pybytes()


def _change_state(data, choices):
    state = dict(np.load(io.BytesIO(data)))
    name = choices.pick(state)
    if choices.below(16):
        state[name] = change_array(state[name], choices)
    else:
        del state[name]
    output = io.BytesIO()
    np.savez(output, **state)
    return output.getvalue()


def _forged(choices):
    files = dict(choices.pick(_originals()))
    documents = {name: json.loads(files[name]) for name in files if name.endswith(".json")}
    manifest, index = documents.values()
    binaries = [name for name in files if name not in documents]
    entries = {f"part-0000/{entry['file']}": entry for entry in index["segments"]}
    scrambled = set()
    for _ in range(4):
        if not choices:
            break
        how, name = choices.below(16), choices.pick(binaries)
        if how < 6:
            change_json(manifest if how else index, choices, _DONORS)
            continue
        if how < 8 or name in scrambled:
            files[name] = change_bytes(files[name], choices)
            scrambled.add(name)
        else:
            # A change that Arrow or NumPy cannot write is left out.
            with contextlib.suppress(Exception):
                change = _change_segment if name in entries else _change_state
                files[name] = change(files[name], choices)
        sha256 = hashlib.sha256(files[name]).hexdigest()
        if name in entries:
            entries[name].update(size=len(files[name]), sha256=sha256)
        else:
            manifest["state"] = sha256
    return files | {name: sealed(document) for name, document in documents.items()}


def _show(folder):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        info(str(folder))
        info(str(folder), as_json=True)


def _view(folder):
    answers = PageApi(folder)
    json.dumps([answers.overview({}), answers.table({})], allow_nan=False)
    query = {"episode": "0", "seen": "1"}
    json.dumps([answers.episode(query), answers.steps(query)], allow_nan=False)


def _sample(folder, **arguments):
    buffer = gr.load(folder, **arguments)
    buffer._repr_html_()
    buffer[:]
    lengths = ("length", "burn_in", "max_length", "unroll")
    with contextlib.suppress(gr.NotEnoughData):
        # A batch is as large as its view says, whoever chose that view.
        if sum(getattr(buffer.view, name, 0) or 0 for name in lengths) < 2**20:
            buffer.sample(2)
    buffer.sample(8, gr.Transitions())
    buffer.save(folder.with_name("again"))
    assert not check_integrity(folder.with_name("again")).damage


def _attempt(use, *arguments, **keywords):
    """The error that it raised on purpose, if any."""
    try:
        use(*arguments, **keywords)
    except gr.GymReplayError as error:
        return error
    return None


def check(data: bytes) -> None:
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        folder = Path(scratch) / "dataset"
        write_files(folder, _forged(Choices(data)))
        try:
            is_damaged = bool(check_integrity(folder).damage)
            dataset = Dataset(folder)
        except gr.DatasetError:
            _attempt(_sample, folder, on_damage="skip")
            return
        errors = [_attempt(use, folder) for use in (_show, _view, recorded_in, _sample)]
        errors.append(_attempt(filter_datasets, [folder], [Path(scratch) / "kept"], Choice()))
        Replay(dataset)
        if is_damaged:
            _attempt(_sample, folder, on_damage="skip")
        elif dataset.kind == "stream":
            assert not any("does not follow" in str(error) for error in errors)
        assert len(data) > 1 or not (is_damaged or any(errors)), errors


def seeds() -> list[bytes]:
    """Each sound dataset, and one change of each kind to it."""
    changes = [b"", *(bytes([how, 0, 9, 5, 1, 1]) for how in (0, 1, 6, 8))]
    return [bytes([original]) + change for original in range(3) for change in changes]


if __name__ == "__main__":
    fuzz(atheris, check, seeds())
