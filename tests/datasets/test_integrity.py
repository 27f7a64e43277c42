"""Damage is named, and the rest can be rescued without reading across the hole."""

import itertools
import re

import pytest
from support.damage import Counter, flip, play, segments, stream_counters

import gymreplay as gr
from gymreplay._datasets import parts, row_groups
from gymreplay.wrappers import FrameStack, Record

FILES = ["dataset.json", "*/index.json", "*/*.parquet", "*/state.npz"]


@pytest.fixture
def save(tmp_path):
    buffer = gr.ReplayBuffer(100)
    play(Record(Counter(), buffer), 5)
    buffer.save(tmp_path)
    return tmp_path


def rescue(source, **arguments):
    with pytest.warns(UserWarning, match="is damaged") as warned:
        buffer = gr.load(source, on_damage="skip", dtype=None, **arguments)
    return buffer, str(warned[0].message)


def everything(buffer, view=None):
    return next(buffer.batches(1000, view, shuffle=False)).numpy()


def test_a_sound_dataset_passes_and_a_wrong_path_is_the_users_mistake(command, save):
    assert command("verify", save) == (
        0,
        f"{save} is sound: 5 steps in 1 segment match their checksums.\n",
    )
    for path in (save / "absent", save / "dataset.json", save / "part-0000"):
        status, output = command("verify", path)
        assert (status, output.count("\n")) == (2, 1)
        assert str(path) in output


@pytest.mark.parametrize("pattern", FILES)
def test_a_flipped_cut_or_missing_file_is_named(command, save, pattern):
    [file] = save.glob(pattern)
    sound = file.read_bytes()

    def check():
        status, output = command("verify", save, "--replay")
        assert status == 1
        assert str(file) in output
        assert "in 1 file." in output

    for place in [*range(0, len(sound), len(sound) // 20), len(sound) - 1]:
        flip(file, place, 1 << place % 8)
        check()
        file.write_bytes(sound)
    for keep in (-1, 0):
        file.write_bytes(sound[:keep])
        check()
    file.unlink()
    check()


def test_a_flipped_version_is_damage_and_hides_no_other(command, save):
    file = save / "dataset.json"
    file.write_text(file.read_text().replace('"version": 1', '"version": 3'))
    flip(segments(save)[0])
    status, output = command("verify", save)
    assert status == 1
    assert "dataset.json is damaged" in output
    assert segments(save)[0].name in output
    with pytest.raises(gr.DatasetError, match="dataset.json.*no step can be read"):
        gr.load(save, on_damage="skip")


def test_a_rescue_worked_by_hand(tmp_path):
    files = stream_counters(tmp_path, [10], flushes=3, every=14, stack=2)
    files[1].unlink()  # the steps from 204 to 307
    with pytest.raises(gr.DatasetError, match=files[1].name):
        gr.load(tmp_path)
    buffer, warning = rescue(tmp_path)
    # 200 is given up so that its episode is not whole; 308 and 309 lack frames to stack.
    kept = [*range(100, 110), 201, 202, 203, *range(400, 410), 500, 501]
    assert buffer["obs"].ravel().tolist() == kept
    assert everything(buffer, gr.Episodes()).length.tolist() == [10, 10, 2]
    assert f"{files[1].name} is missing; it held 15 rows" in warning
    assert "25 steps were rescued" in warning
    assert "3 steps of episodes that touch the damage" in warning


def check_against_counters(buffer, lengths, stack, total):
    """Every item is one that the envs really showed. Returns the observations acted on."""
    batch = everything(buffer, gr.Transitions())
    obs, next_obs = (each.reshape(len(batch.key), stack) for each in (batch.obs, batch.next_obs))
    newest = obs[:, -1].tolist()
    assert len(set(newest)) == len(newest)
    for place, value in enumerate(newest):
        start, t = value - value % 100, value % 100
        frames = [start + max(t - back, 0) for back in range(stack - 1, -2, -1)]
        assert (obs[place].tolist(), next_obs[place].tolist()) == (frames[:-1], frames[1:])
        assert (batch.reward[place], batch.step[place]) == (value + 1, t)
        assert batch.terminated[place] == (t + 1 == lengths[value // 10_000])
        assert batch.extras["note"][place] == f"at {value + 1}"

    def moment(value):
        return (value % 10_000 // 100 - 1) * lengths[value // 10_000] + value % 100

    for before, after in everything(buffer, gr.Sequences(2)).reward.astype(int).tolist():
        assert (after // 10_000, moment(after)) == (before // 10_000, moment(before) + 1)
    assert buffer.count(gr.Episodes()) == buffer.stats.episodes
    for number in range(buffer.stats.episodes):
        episode = buffer.episode(number)
        assert episode["obs"][0, 0] % 100 == 0
        assert episode["terminated"][-1] or moment(episode["obs"][-1, 0]) == total
    return newest


@pytest.mark.parametrize("stack", [1, 3])
@pytest.mark.parametrize("holes", [(0,), (2,), (4,), (1, 3), (1, 2)])
def test_nothing_reads_across_a_hole_in_a_stream(tmp_path, holes, stack):
    lengths, folder = [3, 8, 41, 79, 97], tmp_path / "stream"
    files = stream_counters(folder, lengths, flushes=5, every=40, stack=stack)
    assert len(files) == 5
    for hole in holes:
        flip(files[hole])
    buffer, warning = rescue(folder)
    assert re.findall(r"rows-\S+", warning) == [files[hole].name for hole in holes]
    newest = check_against_counters(buffer, lengths, stack, total=200)

    # Only the 33 steps after a hole may be missing, and the first of an episode that runs into one.
    for (place, length), moment in itertools.product(enumerate(lengths), range(200)):
        t = moment % length
        value = 10_000 * place + 100 * (moment // length + 1) + t
        if moment // 40 in holes:
            assert value not in newest
        elif t and all(not 0 <= moment - 40 * (hole + 1) <= 32 for hole in holes):
            assert value in newest

    buffer.close()
    buffer.save(tmp_path / "save")
    again = everything(gr.load(tmp_path / "save"), gr.Episodes())
    assert again.length.tolist() == everything(buffer, gr.Episodes()).length.tolist()


def test_a_stack_that_is_asked_for_later_is_true_or_refused(tmp_path):
    flip(stream_counters(tmp_path, [90], flushes=2, every=40)[0])
    buffer, _ = rescue(tmp_path)
    oldest = buffer.get(buffer["key"][:1], transforms=[gr.Stack(32)])
    assert oldest.obs.ravel().tolist() == list(range(142, 174))
    with pytest.raises(gr.InvalidInput, match="reaches further back"):
        buffer.sample(1, transforms=[gr.Stack(34)])
    deep, _ = rescue(tmp_path, transforms=[gr.Stack(34)])
    assert everything(deep).obs[0].ravel().tolist() == list(range(142, 176))


def test_nothing_reads_across_a_hole_in_a_save(tmp_path, monkeypatch):
    monkeypatch.setattr(row_groups, "GROUP_ROWS", 24)
    monkeypatch.setattr(parts, "SEGMENT_BYTES", 1)
    buffer = gr.ReplayBuffer(110, priority=gr.Prioritized())
    play(Record(FrameStack(Counter(13), 3), buffer, info_keys="note"), 130)
    buffer.save(tmp_path)
    files = segments(tmp_path)
    assert len(files) > 3
    flip(files[1])
    rescued, warning = rescue(tmp_path)
    newest = check_against_counters(rescued, [13], 3, total=130)
    assert (newest[0], newest[-1]) == (207, 1012)
    assert 70 < len(newest) < 90
    assert "priorities" in warning


def test_a_damaged_state_costs_no_step(save):
    flip(next(save.glob("*/state.npz")))
    buffer, warning = rescue(save)
    assert buffer["obs"].ravel().tolist() == [100, 101, 102, 200, 201]
    assert "state.npz is damaged" in warning


def test_a_damaged_index_costs_only_what_it_no_longer_vouches_for(tmp_path):
    files = stream_counters(tmp_path, [3], flushes=3, every=3)
    flip(files[0].with_name("index.json"), 3)
    flip(files[1])
    buffer, warning = rescue(tmp_path)
    assert buffer["obs"].ravel().tolist() == [100, 101, 102, 300, 301, 302]
    assert "index.json is damaged" in warning


def test_a_rescue_can_be_written_out_and_never_over_its_source(command, tmp_path):
    source, target = tmp_path / "source", tmp_path / "target"
    flip(stream_counters(source, [4, 20], flushes=3, every=9, stack=3)[1])
    with pytest.raises(gr.DatasetError, match="give a new folder"):
        gr.load(source, on_damage="skip", path=source)
    buffer, _ = rescue(source, path=target)
    buffer.close()
    assert command("verify", target)[0] == 0
    copy = check_against_counters(gr.load(target, dtype=None), [4, 20], 3, total=27)
    assert copy == buffer["obs"].ravel().tolist()


@pytest.mark.filterwarnings("error")
def test_skip_leaves_a_sound_save_as_it_was(save):
    assert gr.load(save, on_damage="skip").stats == gr.load(save).stats
    with pytest.raises(gr.InvalidInput, match="on_damage"):
        gr.load(save, on_damage="ignore")
