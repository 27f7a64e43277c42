"""`run.engine: ray`, on a real cluster of two nodes and on a Ray of its own."""

import os
import signal
import socket
import time
from pathlib import Path

import pytest
from support import workers as kit
from support.workers import command, counts, descendants, notes, parts, record, seeds, wait_until

import gymreplay as gr
from gymreplay._datasets.filesystem.locations import without_secrets
from gymreplay._datasets.reader import Dataset


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kit.set_up(tmp_path)


@pytest.fixture
def on_cluster(cluster):
    return "run.engine=ray", f"run.address={cluster.address}"


def test_both_nodes_record_the_steps_of_the_local_run(on_cluster, tmp_path):
    Path("weights.txt").write_text("trained")
    envs = "env.num_envs=2", "policy.kwargs.weights=weights.txt"
    record(*on_cluster, *envs, "env.vectorization=async")
    assert len({note["node"] for note in notes()}) == 2
    for note in notes():  # the nodes were sent their own copies
        assert not Path(note["file"]).is_relative_to(tmp_path)
        assert note["weights"] == "trained"

    record(*envs, "output=local")
    assert counts() == [151, 150]
    assert (parts(), seeds()) == (parts("local"), seeds("local"))
    kit.assert_whole(301)


def test_a_killed_worker_loses_and_doubles_nothing_that_was_flushed_to_s3(on_cluster, s3):
    uri = s3("killed-worker")
    with kit.killing_a_held_worker(uri, at=50):
        output = record(*on_cluster, f"output={uri}", "policy.kwargs.hold_at=50")
    assert output.count("died, or its node did; replacing it (1 of 3).") == 1
    kit.assert_one_was_replaced_after(50, uri)
    assert not Path("out").exists()
    assert f" in {without_secrets(uri)}." in output
    assert Dataset(uri).provenance["config"]["output"] == without_secrets(uri) != uri


def test_one_worker_is_the_plain_run_and_is_given_up_after_its_retries(on_cluster):
    one = *on_cluster, "run.workers=1", "run.retries=1"
    output = record(*one, "policy.kwargs.breaks_at=20", exits=1)
    assert "Worker 0 failed with RuntimeError: the pilot fainted; replacing it (1 of 1)." in output
    assert "giving up on it" in output
    [[first, second]] = seeds()
    assert first == 7
    assert parts() == [kit.plain_loop(7, 20) + kit.plain_loop(second, 20)]

    record("--resume", "run.workers=1")
    kit.assert_whole(301)


def test_a_task_that_hangs_in_c_is_replaced(on_cluster, monkeypatch):
    with kit.timing_out_once_hung(monkeypatch):
        output = record(*on_cluster, kit.hanging(in_c=True), "run.timeout_seconds=1000")
    assert output.count("hung for 1000 s (run.timeout_seconds); replacing it (1 of 3).") == 1
    assert output.count("Worker") == 1
    kit.assert_whole(301)


def test_a_task_that_hangs_in_c_ends_with_a_killed_command(on_cluster):
    with command(*on_cluster, "run.workers=1", kit.hanging(in_c=True)) as process:
        wait_until(kit.hung)
        process.kill()
        wait_until(lambda: notes()[0]["pid"] not in running())


def test_a_mistake_that_a_node_finds_leaves_nothing(on_cluster):
    with pytest.raises(gr.ConfigError, match="did you mean pilot?"):
        record(*on_cluster, "run.workers=1", "policy.factory=pilot.py:pilto")
    assert not Path("out").exists()


def test_an_address_with_no_cluster_is_refused():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(gr.ConfigError, match="run.address leads to no Ray cluster"):
            record("run.engine=ray", f"run.address=127.0.0.1:{deaf.getsockname()[1]}")
    assert not Path("out").exists()


def test_a_second_ctrl_c_ends_a_stuck_task(on_cluster):
    with command(*on_cluster, "run.workers=1", "policy.kwargs.hold_at=30") as process:
        wait_until(lambda: counts() == [30])
        process.send_signal(signal.SIGINT)
        time.sleep(0.5)  # two at once would arrive as one
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 1
        wait_until(lambda: notes()[0]["pid"] not in running())
    assert "Stopped early, with 30 steps" in Path("log").read_text()


def test_ctrl_c_on_a_local_ray_keeps_every_step_and_leaves_no_process():
    endless = "run.steps=1e9", "policy.kwargs.pause=0.002", "run.resources.CPU=0.5"
    before = running()
    with command("run.engine=ray", *endless) as process:
        wait_until(lambda: len(counts()) == 2 and all(counts()))
        started = set(descendants()) | {note["pid"] for note in notes()}
        assert len(started - before) > 5
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(60) == 1
        wait_until(lambda: not started & running())
    log = Path("log").read_text()
    assert f"Stopped early, with {sum(counts()):,} steps" in log
    assert "Traceback" not in log
    assert "Worker" not in log
    kit.assert_whole(sum(counts()))


def running():
    return {int(folder.name) for folder in Path("/proc").glob("[0-9]*")}
