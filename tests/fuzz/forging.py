"""Changes to sound files that keep them parsable, chosen by a fuzzer's bytes."""

import copy
import hashlib
import json
import sys
from pathlib import Path

import numpy as np

NUMBERS = [0, 1, 2, 3, 4, 5, 7, 63, 64, 65, 255, -1, -2, -64, 4096, 2**20, 2**31 - 1, 2**31]
NUMBERS += [2**39 - 1, 2**40, 2**40 + 64, 2**61, 2**62, 2**63 - 1, -(2**63)]
DTYPES = ["bool", "uint8", "int8", "int32", "int64", "uint64", "float16", "float32", "float64"]
DTYPES += [">f4", "complex64", "S3", "U2"]
_VALUES = [
    *(
        None,
        True,
        False,
        0.5,
        1e308,
        2**64,
        "",
        "x",
        "a/b",
        "\ud800",
        "O",
        [],
        {},
        [[]],
        [0],
        [0, 3],
    ),
    *([None], [{}], {"x": 1}, {"$float": "nan"}, {"$float": "inf"}, {"$tuple": [1]}),
    *({"$bytes": "AA=="}, {"$dict": [[1, 2]]}, {"$array": ["<i8", [1], "AQAAAAAAAAA="]}),
    *("text", "json", "bytes", "list", "number", "empty", "save", "stream", "last", "zero"),
    *DTYPES,
    *NUMBERS,
]


class Choices:
    """Decisions from bytes. Once those run out, each is the first option."""

    def __init__(self, data):
        self._data, self._at = data, 0

    def __bool__(self):
        return self._at < len(self._data)

    def below(self, bound):
        size = 1 if bound <= 256 else 3
        self._at += size
        return int.from_bytes(self._data[self._at - size : self._at], "little") % max(bound, 1)

    def pick(self, options):
        options = list(options)
        return options[self.below(len(options))]


def change_json(document, choices, donors=()):
    """Replaces, drops, repeats or wraps one value, anywhere in it."""
    places, pending = [], [document]
    for node in pending:
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            places.append((node, key))
            if isinstance(node[key], dict | list):
                pending.append(node[key])
    if not places:
        return
    node, key = choices.pick(places)
    how = choices.below(8)
    if how == 0:
        del node[key]
    elif how == 1:
        node[key] = [node[key]]
    elif how == 2:
        other, other_key = choices.pick(places)
        node[key] = copy.deepcopy(other[other_key])
    elif how == 3 and isinstance(node[key], list):
        node[key].append(copy.deepcopy(choices.pick([*donors, *node[key], 1])))
    elif how == 4 and donors:
        node[key] = copy.deepcopy(choices.pick(donors))
    else:
        is_like = type(node[key]) is int and how > 5
        node[key] = copy.deepcopy(choices.pick(NUMBERS if is_like else _VALUES))


def change_array(array, choices):
    """A copy with another element, length, shape or dtype."""
    array, how = np.array(array), choices.below(10)
    if how == 0:
        return array.reshape(-1)[: choices.below(array.size + 1)]
    if how == 1:
        return array[..., None]
    if how == 2:
        return np.concatenate([np.atleast_1d(array)] * 2)
    if how == 3 and array.ndim:
        return array[..., :0]
    if array.dtype.kind not in "biuf":
        return array
    if how == 4:
        return array.astype(choices.pick(DTYPES))
    if array.size:
        flat, at = array.reshape(-1), choices.below(array.size)
        value = np.array(choices.pick([*NUMBERS, np.nan, np.inf])).astype(array.dtype)
        flat[at] = flat[at] + value if how > 7 else value
        return flat.reshape(array.shape)
    return array


def change_bytes(data, choices):
    data, at = bytearray(data), choices.below(len(data))
    data[at : at + 1] = [choices.below(256)]
    return bytes(data)


def sealed(document):
    """A dataset's JSON file, with the checksum that docs/format.md describes."""
    body = json.dumps({key: document[key] for key in document if key != "sha256"})[:-1] + ",\n"
    return f'{body} "sha256": "{hashlib.sha256(body.encode()).hexdigest()}"\n}}\n'.encode()


def write_files(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def files_in(folder):
    found = sorted(path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}


def fuzz(atheris, check, seeds):
    """Runs libFuzzer with the command line's options, after putting the seeds in its corpus."""
    corpus = [Path(argument) for argument in sys.argv[1:] if not argument.startswith("-")]
    for seed in seeds:
        check(seed)  # Compiling takes longer than any input may.
        if corpus and not corpus[0].is_file():
            corpus[0].mkdir(parents=True, exist_ok=True)
            (corpus[0] / hashlib.sha256(seed).hexdigest()).write_bytes(seed)
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
