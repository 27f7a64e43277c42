"""Datasets that Minari writes without complaint, with one odd episode among three."""

import shutil

import numpy as np
import pytest
from gymnasium import spaces
from support.formats import QUIET, column, counters, notes, story

import gymreplay as gr
from gymreplay.formats import from_minari, to_minari

minari = pytest.importorskip("minari", reason="Minari needs Python 3.11")
pytestmark = [QUIET, pytest.mark.filterwarnings("ignore:.*is set to None|env_spec is None")]

FIRST, OTHERS = "0>1 1>2 2>3!", "100>101 101>102 102>103! 200>201 201>202 202>203!"


def episode(number, **changes):
    fields = {
        "observations": column(*range(100 * number, 100 * number + 4)),
        "actions": np.array([0, 1, 0]),
        "rewards": [1.0, 2.0, 3.0],
        "terminations": [False, False, True],
        "truncations": [False] * 3,
        "infos": {"lives": np.array([9, 8, 7, 6])},
    }
    return minari.data_collector.EpisodeBuffer(**fields | changes)


def write(data_format="hdf5", *, episodes=None, shape=(1,), **changes):
    minari.create_dataset_from_buffers(
        "odd-v0",
        episodes or [episode(0, **changes), episode(1), episode(2)],
        observation_space=spaces.Box(0, 999, shape),
        action_space=spaces.Discrete(2),
        data_format=data_format,
    )
    return "odd-v0"


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
@pytest.mark.parametrize(("rows", "steps"), [(3, "0>1 1>2?"), (5, FIRST)])
def test_an_episode_keeps_the_steps_that_all_its_arrays_have(data_format, rows, steps, any_chunks):
    source = write(data_format, observations=column(*range(rows)), infos={"lives": np.arange(rows)})
    with pytest.warns(UserWarning, match=r"too few .* was cut .*\(episode 0\)"):
        buffer = from_minari(source)
    assert story(buffer) == f"{steps} {OTHERS}"
    assert buffer["lives"].tolist() == [0, 1, 2][: rows - 1] + [9, 8, 7] * 2


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"observations": np.zeros((4, 2), np.float32)}, "obs has the shape"),
        ({"actions": np.array([0.5, 1, 0])}, "action is stored as int64"),
        ({"rewards": np.ones((3, 2))}, "rewards must have one number a row"),
        ({"terminations": [0, 0, 2]}, "terminations must be 0 or 1"),
        ({"truncations": None}, "it lacks 'truncations'"),
    ],
)
def test_an_episode_that_cannot_be_read_is_dropped(changes, cause):
    with notes(f"dropped an episode: {cause}"):
        assert story(from_minari(write(**changes))) == OTHERS


def test_an_episode_is_cut_before_a_later_chunk_that_cannot_be_read(monkeypatch):
    monkeypatch.setattr("gymreplay._store.export._MOST_CHUNK_ROWS", 2)
    with notes("dropped all after step 2 of an episode"):
        assert story(from_minari(write(actions=np.array([0, 1, 0.5])))) == f"0>1 1>2? {OTHERS}"


@pytest.mark.parametrize(
    "lives", [np.zeros((4, 2)), np.zeros(3), np.zeros(2), list("abcd"), 5], ids=repr
)
def test_an_odd_info_is_dropped_from_its_episode_alone(lives):
    with notes("(episode 0)"):
        buffer = from_minari(write(infos={"lives": lives}))
    assert story(buffer) == f"{FIRST} {OTHERS}"
    assert buffer["present"]["lives"].tolist() == [False] * 3 + [True] * 6
    assert buffer["lives"][3:].tolist() == [9, 8, 7] * 2


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"infos": {"weight": np.array([-1.0, 0, 1])}}, "dropped the info weight"),
        ({"infos": {"name": np.array([b"\xff"] * 4)}}, "dropped the info name"),
        ({"seed": "random"}, "dropped a reset's seed"),
        ({"options": {"phase": 1j}}, "dropped a reset's options"),
    ],
)
def test_an_odd_field_costs_no_step(changes, said):
    with notes(said):
        assert story(from_minari(write(**changes))) == f"{FIRST} {OTHERS}"


def test_a_missing_episode_is_counted(minari_root):
    source = write("parquet")
    shutil.rmtree(minari_root / source / "data" / "0")
    with notes("the files lack 1 episode"):
        assert story(from_minari(source)) == OTHERS


def test_axes_in_another_order_than_the_spaces_are_refused_not_scrambled():
    frames = np.arange(24, dtype=np.float32).reshape(4, 2, 3)
    source = write(episodes=[episode(0, observations=frames)], shape=(3, 2))
    with pytest.raises(gr.InvalidInput, match=r"obs has the shape \(4, 2, 3\)"):
        from_minari(source)
    own = {"observation_space": spaces.Box(0, 99, (2, 3)), "action_space": spaces.Discrete(2)}
    np.testing.assert_equal(from_minari(source, **own)["obs"], frames[:3])


def test_namespaces_are_created_and_an_existing_one_is_kept(tmp_path):
    from minari import namespace

    namespace.create_namespace("lab", description="ours")
    to_minari(counters((2, True)), "lab/arm/left/reach-v0")
    to_minari(counters((2, True)), tmp_path / "elsewhere" / "reach-v0")
    assert namespace.list_local_namespaces() == ["lab", "lab/arm", "lab/arm/left"]
    assert namespace.get_namespace_metadata("lab") == {"description": "ours"}
    assert namespace.get_namespace_metadata("lab/arm") == {}
    assert minari.load_dataset("lab/arm/left/reach-v0").total_steps == 2
    assert len(list(tmp_path.rglob("namespace_metadata.json"))) == 3
