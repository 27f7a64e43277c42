"""Constructor arguments as JSON. Source ids are hashes of it, so its spelling must not change."""

import enum
import json
import subprocess
import sys

import numpy as np
import pytest

from gymreplay._datasets.json_codec import decode, decode_argument, encode_argument


class Level(enum.IntEnum):
    EASY = 1


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({"size": (84, [None, True])}, {"size": {"$tuple": [84, [None, True]]}}),
        (np.array([[1, np.inf]], "f4"), {"$array": ["float32", [1, 2], [1.0, {"$float": "inf"}]]}),
        (np.uint8(3), {"$scalar": ["uint8", [], [3]]}),
        (np.dtype("f2"), {"$dtype": "float16"}),
        (np.uint8, {"$type": "uint8"}),
        ({"$a": np.int8, 2: "b"}, {"$dict": [["$a", {"$type": "int8"}], [2, "b"]]}),
        ({"\ud800": "\ud800"}, {"\ud800": "\ud800"}),
    ],
)
def test_arguments_keep_their_spelling_and_come_back(value, expected):
    assert json.dumps(encode_argument(value)) == json.dumps(expected)
    assert repr(decode_argument(expected)) == repr(value)


@pytest.mark.parametrize(("value", "kind"), [(b"", "bytes"), (Level.EASY, "Level"), (dict, "type")])
def test_other_arguments_are_lost(value, kind):
    assert encode_argument([value]) == [{"$lost": kind}]
    with pytest.raises(ValueError, match=f"an argument is a {kind}"):
        decode_argument([{"$lost": kind}])


@pytest.mark.parametrize("values", [[1, 2], "AQI="])
def test_both_spellings_of_an_array_are_read(values):
    assert decode({"$array": ["uint8", [2], values]}).tolist() == [1, 2]


@pytest.mark.parametrize("tag", ["$dtype", "$type", "$lost"])
def test_only_arguments_have_their_tags(tag):
    with pytest.raises(ValueError, match="is not a kind of value"):
        decode({tag: "uint8"})


def test_the_codec_does_not_import_pyarrow():
    script = "import sys, gymreplay._datasets.json_codec; assert 'pyarrow' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
