"""Past a limit, a small file is refused by name. One process reads them all, under caps."""

import base64
import hashlib
import io
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from forging import sealed
from fuzz_importers import sound_arrays, sound_metadata, write_hdf5, write_npz, write_source

import gymreplay as gr
from gymreplay.formats import from_transitions

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits")

MB = 1 << 20
INDEX, STATE = "part-0000/index.json", "part-0000/state.npz"
STACK = {"type": "Stack", "size": 4096}


def box(*shape):
    return {"type": "Box", "dtype": "float64", "shape": shape, "low": 0, "high": 1}


def stacked_sequence(inner):
    return {"type": "Sequence", "space": inner or box(), "stack": True}


def nested(depth, wrap=lambda inner: [inner]):
    value = 0
    for _ in range(depth):
        value = wrap(value)
    return value


def setting(path, value, file="dataset.json"):
    def forge(folder):
        place = document = json.loads((folder / file).read_bytes())
        *parents, last = (int(key) if key.isdigit() else key for key in path.split("."))
        for key in parents:
            place = place[key]
        place[last] = value
        (folder / file).write_bytes(sealed(document))

    return forge


def segment(count, extra=None, patch=lambda data: data):
    """A row group of `count` rows. `extra` is a column's entry, its type, and its one value."""

    def forge(folder):
        [old] = folder.glob("*/*.parquet")
        table = pq.ParquetFile(old).read().take(np.zeros(count, int))
        schema, listing = table.schema, json.loads(table.schema.metadata[b"gymreplay.columns"])
        if extra:
            table = table.append_column("extras/x", repeated(extra[2], count, extra[1]))
            schema = schema.append(pa.field("extras/x", extra[1]))
            listing.append({"name": "extras/x", **extra[0]})
        schema = schema.with_metadata({"gymreplay.columns": json.dumps(listing)})
        data = patch(parquet_as(schema, table))
        old.unlink()
        name = f"rows-{0:012d}-{count:012d}.parquet"
        old.with_name(name).write_bytes(data)
        entry = {"file": name, "start": 0, "stop": count, "lanes": 1, "raw_size": 1}
        entry |= {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
        setting("segments", [entry], INDEX)(folder)

    return forge


def repeated(value, count, kind):
    if pa.types.is_fixed_size_binary(kind):  # Arrow would spell these out; see `parquet_as`.
        value, kind = value and b"a", pa.binary(1)
    indices = pa.nulls(count, pa.int8()) if value is None else np.zeros(count, np.int8)
    return pa.DictionaryArray.from_arrays(indices, pa.array([value] * bool(value), kind))


def parquet_as(schema, table):
    """A file that reads as `schema`, so that the table's dictionaries are spelled out."""
    output = io.BytesIO()
    options = {"store_schema": False, "write_statistics": False, "compression": "zstd"}
    options |= {"dictionary_pagesize_limit": 64 * MB, "data_page_version": "1.0"}
    with pq.ParquetWriter(output, table.schema, **options) as to:
        to.write_table(table, len(table))
        to.add_key_value_metadata({"ARROW:schema": base64.b64encode(schema.serialize())})
    data = output.getvalue()
    if not pa.types.is_fixed_size_binary(schema.types[-1]):
        return data
    # The footer's width of 1 becomes the schema's, as a Thrift integer of four bytes.
    zigzag, length = 2 * schema.types[-1].byte_width, int.from_bytes(data[-8:-4], "little")
    width = bytes((zigzag >> 7 * place) & 127 | 128 * (place < 3) for place in range(4))
    before, _, after = data[:-8].rpartition(b"\x15\x0e\x15\x02")
    return before + b"\x15\x0e\x15" + width + after + (length + 3).to_bytes(4, "little") + b"PAR1"


def more_values(data):
    """The page of the list column `obs` declares 63 values, and the footer still 3."""
    chunks = pq.ParquetFile(io.BytesIO(data)).metadata.row_group(0)
    at = data.index(b"\x2c\x15\x06", chunks.column(chunks.num_columns - 1).data_page_offset)
    return data[: at + 2] + b"\x7e" + data[at + 3 :]


def short_histogram(data):
    """Statistics that would make pyarrow abort, if it were asked about their column chunk."""
    output = io.BytesIO()
    pq.write_table(pq.ParquetFile(io.BytesIO(data)).read(), output)
    data = output.getvalue()
    # `obs` has three rows of one value, so its repetition levels count [3, 0].
    before, found, after = data[:-8].rpartition(b"\x29\x26\x06\x00")
    assert found
    length = int.from_bytes(data[-8:-4], "little") - 1
    return before + b"\x29\x16\x06" + after + length.to_bytes(4, "little") + b"PAR1"


def state(change, declared=None, compression=zipfile.ZIP_STORED):
    def forge(folder):
        write_npz(
            folder / STATE, dict(np.load(folder / STATE)) | change, declared or {}, compression
        )
        setting("state", hashlib.sha256((folder / STATE).read_bytes()).hexdigest())(folder)

    return forge


def sparse(file, size):
    return lambda folder: os.truncate(folder / file, size)


def wide(size):
    return {"encoding": "bytes", "dtype": "uint8", "shape": [size]}, pa.binary(size)


OBS = "spaces.observation"
DATASETS = {
    "description": (sparse("dataset.json", 2 << 30), "bytes in a file, where the limit is 1,07"),
    "index": (sparse(INDEX, 2 << 30), "bytes in a file, where the limit is 1,07"),
    "state": (sparse(STATE, 65 << 30), "bytes in a file, where the limit is 68,"),
    "segment": (setting("segments.0.size", 2**40, INDEX), "bytes in a file"),
    "parts": (setting("parts", [f"part-{n:05}" for n in range(65_537)]), "65,537 parts"),
    "lanes": (setting("segments.0.lanes", 2**40, INDEX), "lanes in a part"),
    "elements": (setting(OBS, box(10**5, 10**5)), "10,000,000,000 elements"),
    "empty axis": (setting(OBS, box(0, 2**50)), "elements in an array"),
    "axes": (setting(OBS, box(*[1] * 33)), "33 axes"),
    "row": (setting(OBS, {"type": "Tuple", "spaces": [box(2**27)] * 99}), "observation and an"),
    "ragged": (setting(OBS, {"type": "OneOf", "spaces": [box(2**27)] * 99}), "observation and an"),
    "spaces": (setting(OBS, {"type": "Tuple", "spaces": [box()] * 20_000}), "16,385 spaces"),
    "copies": (setting(OBS, nested(60, stacked_sequence)), "16,385 spaces"),
    "nesting": (setting("provenance.x", nested(300)), "nest more than 200 deep"),
    "found": (setting("found", [STACK] * 3), "after its transforms"),
    "transforms": (setting("settings.transforms", [STACK] * 3), "after its transforms"),
    "chain": (setting("found", [{"type": "Absorbing"}] * 33), "33 transforms"),
    "rows": (segment(2**20 + 1), "1,048,577 rows in a row group"),
    "wide values": (segment(2**14, (*wide(MB), b"a")), "row group once unpacked"),
    "wide nulls": (segment(2**16, (*wide(8 * MB), None)), "with its nulls"),
    "text": (segment(2**14, ({"encoding": "text"}, pa.large_string(), "a" * MB)), "once unpacked"),
    "page": (segment(3, patch=more_values), "other values than it declares"),
    "footer": (segment(3, patch=short_histogram), "is damaged"),
    "npy shape": (state({}, {"starts": (2**40,)}), "declares 1,099,511,627,776 numbers"),
    "zip": (state({}, compression=zipfile.ZIP_DEFLATED), "starts is compressed"),
    "keys": (state({"priority_keys": np.zeros(1)}), "not a flat array of int64"),
    "starts": (state({"starts": np.zeros(2**20 + 1, int)}), "at most 1,048,576 lanes"),
    "history": (state({"totals": np.array([2, 0, 2**40])}), "totals are damaged"),
}
ONLY_LOAD_KNOWS = ("starts", "history")


def d4rl(change):
    def forge(path):
        write_hdf5(path, sound_arrays("d4rl"), {})
        with h5py.File(path, "a") as file:
            change(file)

    return forge


def unwritten(file):
    for number in range(9):
        file.create_dataset(f"infos/{number}", (4, 15 * MB), np.uint8)


def diamonds(file):
    group = file
    for _ in range(30):
        group["b"] = inner = group.create_group("a")
        group = inner


def twice_deflated(file):
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_chunk((4,))
    settings.set_deflate(9)
    settings.set_deflate(9)
    h5py.h5d.create(file.id, b"x", h5py.h5t.NATIVE_INT8, h5py.h5s.create_simple((4,)), settings)


def virtual(file):
    layout = h5py.VirtualLayout((4,), float)
    layout[:] = h5py.VirtualSource("other.hdf5", "x", (4,))
    file.create_virtual_dataset("x", layout)


def one_string(path):
    """Every row refers to the first row's string."""
    count = 2**13
    arrays = {name: np.zeros(count, bool) for name in ("observations", "actions", "rewards")}
    write_hdf5(path, arrays | {"terminals": arrays["actions"]}, {})
    with h5py.File(path, "a") as file:
        texts = file.create_dataset("infos/x", (count,), h5py.string_dtype())
        texts[0] = "a" * 45_000
        start = texts.id.get_offset()
    with path.open("r+b") as opened:
        opened.seek(start)
        reference = opened.read(16)
        opened.write(reference * (count - 1))


def npz(declared=None, more=(), compression=zipfile.ZIP_DEFLATED):
    arrays = sound_arrays("transitions") | dict.fromkeys(more, np.zeros(1, np.uint8))
    return lambda path: write_npz(path, arrays, declared or {}, compression)


def long_header(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("states.npy", b"\x93NUMPY\x02\x00\xff\xff\xff\x7f")


def minari(form, metadata=None, replace=None):
    def forge(folder):
        folder.mkdir()
        described = sound_metadata(form) | (metadata or {})
        _, file = write_source(folder, form, sound_arrays(form), described, {}, "zstd")
        if replace:
            replace(file)

    return forge


def parquet_of(value, kind):
    table = pa.table({"rewards": repeated(value, 2**14, kind)})
    return lambda file: file.write_bytes(parquet_as(pa.schema({"rewards": kind}), table))


def arrow_of(column):
    def replace(file):
        with pa.ipc.new_file(file, pa.schema({"rewards": column.type})) as writer:
            writer.write(pa.record_batch({"rewards": column}))

    return replace


def larger_buffer(file):
    data = file.read_bytes()
    at = data.index(b"\x28\xb5\x2f\xfd")  # A zstd frame, which follows the size of its contents.
    file.write_bytes(data[: at - 8] + (2**40).to_bytes(8, "little") + data[at:])


def wild_offset(file):
    arrow_of(pa.array(["abc", "de"]))(file)
    sound, wild = (np.array([0, middle, 5], "<i4").tobytes() for middle in (3, 2**30))
    file.write_bytes(file.read_bytes().replace(sound, wild))


def pipe(file):
    file.unlink()
    os.mkfifo(file)


NINE = [f"x{number}" for number in range(9)]
NO_ROWS = pa.Array.from_buffers(pa.null(), 2**30, [None])
TEXT_BOUNDS = {"type": "Box", "dtype": "S999999999", "shape": [1], "low": [0], "high": [0]}
IMPORTS = {
    "hdf5 shape": (d4rl(lambda it: it.create_dataset("x", (2**40,), "f4")), "declares the shape"),
    "hdf5 in all": (d4rl(unwritten), "bytes unpacked from a file"),
    "hdf5 chunk": (
        d4rl(lambda it: it.create_dataset("x", (4,), "u1", chunks=(2**31,), maxshape=(None,))),
        "a chunk of x declares",
    ),
    "hdf5 chunks": (d4rl(lambda it: it.create_dataset("x", (2**24,), "u1", chunks=(1,))), "chunks"),
    "hdf5 paths": (d4rl(diamonds), "second link to a group"),
    "hdf5 filters": (d4rl(twice_deflated), "compressed twice"),
    "hdf5 link": (d4rl(lambda it: it.update(x=h5py.ExternalLink("other.hdf5", "x"))), "is a link"),
    "hdf5 virtual": (d4rl(virtual), "lies in another file"),
    "hdf5 external": (
        d4rl(lambda it: it.create_dataset("x", (4,), "u1", external=[("other", 0, 4)])),
        "lies in another file",
    ),
    "hdf5 strings": (one_string, "bytes unpacked from a file"),
    "npz shape": (npz({"states": (2**40, 2)}), "declares the shape"),
    "npz in all": (npz(dict.fromkeys(NINE, (60 * MB,)), NINE), "bytes unpacked from a file"),
    "npz bzip2": (npz(compression=zipfile.ZIP_BZIP2), "not with deflate"),
    "npz header": (long_header, "bytes in an array's header"),
    "minari episodes": (minari("hdf5", {"total_episodes": 2**60}), "846,976 episodes"),
    "minari space": (
        minari("hdf5", {"action_space": {"type": "MultiBinary", "n": 2**30}}),
        "elements in an array",
    ),
    "minari dtype": (minari("hdf5", {"action_space": TEXT_BOUNDS}), "not a numeric dtype"),
    "minari nesting": (minari("hdf5", {"author": nested(300)}), "nests more than 32 deep"),
    "minari pipe": (minari("hdf5", replace=pipe), "not a regular file"),
    "parquet text": (minari("parquet", replace=parquet_of("a" * MB, pa.string())), "unpacked"),
    "parquet bytes": (minari("parquet", replace=parquet_of(b"a", pa.binary(MB))), "unpacked"),
    "arrow buffer": (minari("arrow", replace=larger_buffer), "episode once unpacked"),
    "arrow rows": (minari("arrow", replace=arrow_of(NO_ROWS)), "episode once unpacked"),
    "arrow text": (
        minari("arrow", replace=arrow_of(repeated("a" * MB, 2**14, pa.string()))),
        "episode once unpacked",
    ),
    "arrow offsets": (minari("arrow", replace=wild_offset), "out of bounds"),
}


@pytest.fixture(scope="module")
def said(tmp_path_factory):
    sound, cases = tmp_path_factory.mktemp("sound"), tmp_path_factory.mktemp("cases")
    buffer = gr.ReplayBuffer(9)
    for step in range(2):
        buffer.add(np.array([step + 0.0]), 0, 1.0, np.array([step + 1.0]), False, False)
    buffer.save(sound)
    for name, (forge, _) in DATASETS.items():
        forge(shutil.copytree(sound, cases / name))
    for name, (forge, _) in IMPORTS.items():
        forge(cases / name)
    command = [sys.executable, Path(__file__).with_name("capped_reader.py"), cases, sound]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    shutil.rmtree(cases)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_pickle_that_names_one_list_a_million_million_times(tmp_path):
    import torch

    torch.save({"states": nested(12, lambda inner: [inner] * 10)}, tmp_path / "lists.pt")
    with pytest.raises(gr.DatasetError, match="bytes unpacked from a file"):
        from_transitions(tmp_path / "lists.pt")


def test_each_refusal_names_its_file_and_its_cause(said):
    """One test, so that parallel test runs start one process too."""
    wrong = {}
    for name, (_, cause) in (DATASETS | IMPORTS).items():
        for message in said[name][:1] if name in ONLY_LOAD_KNOWS else said[name]:
            if cause not in message.replace(f"/{name}", "") or name not in message:
                wrong[name] = message
    assert not wrong, json.dumps(wrong, indent=1)
