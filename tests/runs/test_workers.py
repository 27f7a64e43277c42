"""`run.workers` with local processes."""

import multiprocessing
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import workers as kit
from support.workers import command, counts, descendants, notes, parts, record, seeds, wait_until

import gymreplay as gr
from gymreplay._buffer.core import core_of
from gymreplay._config.config import load_config
from gymreplay._datasets.reader import Dataset
from gymreplay._runs.build import make_buffer
from gymreplay._runs.workers.coordinator import fill_for_a_batch
from gymreplay._runs.workers.ray_working_dir import shipped

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="looks for processes in /proc")

ENDLESS = "run.steps=1e9", "policy.kwargs.pause=0.002"
ASYNC = "env.vectorization=async"


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    kit.set_up(tmp_path)


def is_under_way():
    return len(counts()) == 2 and all(counts())


def test_each_worker_records_what_a_plain_loop_does_whoever_goes_first():
    assert "Recorded 301 steps" in record("buffer.n_step=3", "buffer.priority=true")
    [[first], [second]] = seeds()
    assert first == 7
    assert second > 10_000  # far from any run.seed that another run would have
    expected = [kit.plain_loop(first, 151), kit.plain_loop(second, 150)]
    assert parts() == expected
    kit.assert_whole(301)
    assert [note["threads"] for note in notes()] == ["1", "1"]
    assert "OMP_NUM_THREADS" not in os.environ

    dataset = Dataset("out")
    assert dataset.settings["view"] == gr.Transitions(n_step=3)
    assert dataset.settings["capacity"] == 1_000_000
    assert dataset.settings["priority"] == gr.Prioritized()
    assert dataset.provenance["config"]["run"]["seed"] == 7
    assert len(dataset.provenance["sources"]) == 1

    orders = []
    for late in [note["seed"] for note in notes()]:
        with ThreadPoolExecutor(1) as thread:
            waited = thread.submit(free_the_late_worker, str(late))
            record(f"policy.kwargs.late={late}", f"output={late}")
        orders.append(waited.result())
        assert parts(str(late)) == expected
        Path("notes/go").unlink()
    assert sorted(orders) == [[0, 150], [151, 0]]


def free_the_late_worker(path):
    try:
        wait_until(lambda: sum(counts(path)) >= 150 and counts(path) != [150, 0])
        return counts(path)
    finally:
        Path("notes/go").touch()


@pytest.mark.slow
def test_a_killed_worker_is_reported_and_replaced():
    with kit.killing_a_held_worker(at=50):
        output = record("policy.kwargs.hold_at=50")
    assert output.count("was killed by SIGKILL; replacing it (1 of 3).") == 1
    kit.assert_one_was_replaced_after(50)


@pytest.mark.slow
def test_a_worker_that_keeps_raising_is_given_up_and_the_run_can_be_resumed():
    output = record("policy.kwargs.breaks_at=20", "run.retries=1", exits=1)
    failed = "failed with RuntimeError: the pilot fainted; "
    for worker in (0, 1):
        assert f"Worker {worker} {failed}replacing it (1 of 1)." in output
        assert f"Worker {worker} {failed}giving up on it." in output
    assert output.count("Traceback") == 1
    assert "--resume" in output
    assert "Stopped early, with 80 steps" in output
    assert counts() == [40, 40]

    record("--resume", "run.workers=1", "run.steps=100")
    assert counts() == [40, 60]
    record("--resume", "run.workers=3", "run.steps=102")  # more workers than steps
    assert counts() == [41, 61]
    record("--resume", "run.workers=3", "run.steps=133")
    assert counts() == [52, 71, 10]
    kit.assert_whole(133)
    resumes = Dataset("out").provenance["resumes"]
    assert [entry["after_steps"] for entry in resumes] == [80, 100, 102]

    before = Path("out/dataset.json").read_bytes()
    assert "nothing to record" in record("--resume", "run.workers=5", "run.steps=133")
    assert Path("out/dataset.json").read_bytes() == before


@pytest.mark.slow
def test_episodes_that_a_failure_cut_do_not_count():
    """No pole falls in 5 steps. Each try has a whole episode in both envs, and cuts the next."""
    env = "env.num_envs=2", "env.kwargs.max_episode_steps=5", "wrappers=[{'pilot.py:Fragile': 8}]"
    assert "and 7 complete episodes" in record(*env, "run.episodes=7")
    buffer = gr.load("out")
    lengths = [len(buffer.episode(number)["action"]) for number in range(buffer.stats.episodes)]
    assert lengths.count(5) == 7
    assert len(lengths) > 7


@pytest.mark.parametrize(
    ("override", "complaint"),
    [
        ("output=null", "output is needed, since workers record into a dataset"),
        ("run.workers=0", "run.workers must be at least 1"),
        ("run.timeout_seconds=0", "run.timeout_seconds must be above 0"),
        ("buffer.n_step=0", "n_step"),
        ("policy.factory=pilot.py:pilto", "did you mean pilot?"),
        ("buffer.transforms=[scale]", "buffer: .*uint8"),
    ],
)
def test_a_mistake_is_refused_and_leaves_nothing(override, complaint):
    with pytest.raises(gr.ConfigError, match=complaint):
        record(override)
    assert not Path("out").exists()


@pytest.mark.slow
def test_ctrl_c_keeps_every_step_and_leaves_no_process():
    with command(*ENDLESS, ASYNC) as process:
        wait_until(is_under_way)
        assert len(descendants()) >= 5  # the command, its workers and their envs
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(60) == 1
        wait_until(lambda: not descendants())
    log = Path("log").read_text()
    assert f"Stopped early, with {sum(counts()):,} steps" in log
    assert "Traceback" not in log
    assert "Worker" not in log
    kit.assert_whole(sum(counts()))


@pytest.mark.slow
def test_a_second_ctrl_c_ends_stuck_workers_and_keeps_their_steps():
    with command("policy.kwargs.hold_at=30", "buffer.flush_seconds=1000", ASYNC) as process:
        wait_until(lambda: len(list(Path("notes").glob("*.held"))) == 2)
        assert counts() == [0, 0]
        os.killpg(process.pid, signal.SIGINT)
        time.sleep(0.5)  # two at once would arrive as one
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(60) == 1
        wait_until(lambda: not descendants())
    assert min(counts()) >= 25  # of 30 calls, the others were autoresets
    assert f"Stopped early, with {sum(counts())} steps" in Path("log").read_text()


@pytest.mark.slow
def test_workers_end_by_themselves_when_the_command_is_killed():
    with command(*ENDLESS) as process:
        wait_until(is_under_way)
        process.kill()
        process.wait()
        wait_until(lambda: not descendants())
    assert "Traceback" not in Path("log").read_text()
    kit.assert_whole(sum(counts()))


@pytest.mark.slow
@pytest.mark.parametrize("in_c", [False, True])
def test_hung_workers_end_with_a_killed_command_and_do_not_block_a_resume(in_c):
    hanging = kit.hanging(times=2, in_c=in_c)
    with command(hanging, "buffer.flush_seconds=1000") as process:
        wait_until(lambda: kit.hung() == 2)
        process.kill()
        process.wait()
        said = record(hanging, "--resume", "run.workers=1")
        wait_until(lambda: not descendants())
    assert ("Resuming after 60 steps" in said) != in_c  # Only Python can be interrupted, and write.
    kit.assert_whole(301)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "envs", "in_c", "kept"),
    [((), 2, True, 0), (("run.workers=1",), 1, False, 30), (("run.workers=1", ASYNC), 1, True, 25)],
)
def test_one_sigterm_ends_a_run_whose_envs_hang(monkeypatch, overrides, envs, in_c, kept):
    monkeypatch.setattr(sys.modules["gymreplay._cli.record"], "_STOP_SECONDS", 0)

    def terminate():
        wait_until(lambda: kit.hung() == envs)
        os.kill(os.getpid(), signal.SIGTERM)

    with ThreadPoolExecutor(1) as thread:
        thread.submit(terminate)
        said = record(kit.hanging(times=envs, in_c=in_c), *overrides, exits=1)
    assert "interrupting it" in said
    assert f"Stopped early, with {sum(counts())} steps" in said
    assert sum(counts()) >= kept
    assert multiprocessing.active_children() == []


@pytest.mark.slow
@pytest.mark.parametrize("in_c", [False, True])
def test_a_hung_worker_is_replaced(monkeypatch, in_c):
    with kit.timing_out_once_hung(monkeypatch):
        said = record(kit.hanging(in_c=in_c), "run.timeout_seconds=1000")
    assert said.count("hung for 1000 s (run.timeout_seconds); replacing it (1 of 3).") == 1
    assert said.count("Worker") == 1
    assert counts() == [151, 150]
    if not in_c:
        kit.assert_one_was_replaced_after(30)
    kit.assert_whole(301)


def test_the_closing_batch_needs_only_the_start_of_the_dataset():
    record("run.workers=1", "run.steps=10")
    record("run.workers=1", "run.steps=301", "--resume")
    config = load_config("run.yaml")
    buffer, dataset = make_buffer(config, in_memory=True), Dataset("out")
    core_of(buffer).adopt(dataset.layout, dataset.found)
    fill_for_a_batch(buffer, config)
    assert 0 < len(buffer) <= 10


def test_from_config_starts_no_workers():
    env, buffer = gr.from_config("run.yaml", "run.engine=ray")
    env.reset(seed=0)
    env.step(0)
    env.close()
    buffer.close()
    assert counts() == [1]


def test_keys_in_the_output_are_never_shown_or_stored():
    output = "output=memory://someone:s3cr3t-key@workers/run"
    said = record(output, "run.workers=1", "run.steps=5")
    assert "in memory://workers/run." in said
    provenance = Dataset(output.removeprefix("output=")).provenance
    assert provenance["config"]["output"] == "memory://workers/run"
    with pytest.raises(gr.ConfigError, match="output memory://workers/run already exists"):
        record(output)


def write(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


def test_only_code_and_named_files_go_to_a_cluster():
    wanted = ["helper.py", "nets/__init__.py", "nets/deep/__init__.py", "weights/best.pt"]
    write(*wanted, "nets/notes.txt", "weights/old.pt", "runs/a/x.py", ".venv/lib/x.py")
    config = load_config("run.yaml", ["run.address=auto", "policy.kwargs.weights=weights/best.pt"])
    with shipped(config) as (folders, runtime_env):
        root = Path(runtime_env["working_dir"])
        files = {path for path in root.rglob("*") if path.is_file()}
    assert files == {root / folders.working / name for name in [*wanted, "pilot.py"]}
    assert folders.config == folders.working

    with shipped(load_config("cartpole", ["run.address=auto"])) as (_, runtime_env):
        assert runtime_env == {}


def test_a_submitted_job_keeps_its_own_working_dir(monkeypatch):
    job = '{"runtime_env": {"working_dir": "gcs://_ray_pkg_1.zip"}}'
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", job)
    write("configs/a.yaml")
    Path("configs/a.yaml").write_text(Path("run.yaml").read_text())
    config = load_config("configs/a.yaml", ["run.address=auto", "output=../shared"])
    with shipped(config) as (folders, runtime_env):
        assert (folders.working, folders.config, runtime_env) == (Path(), Path("configs"), {})

    config = load_config("configs/a.yaml", ["run.address=auto", "output=runs/lost"])
    with pytest.raises(gr.ConfigError, match="inside the job's working_dir"), shipped(config):
        pass
