"""Signal handlers and Ctrl-C, at every line in turn and for real.

`python -m benchmarks.signals` is the long form of the real ones.
"""

import contextlib
import itertools
import os
import pickle
import subprocess
import sys
import threading
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import gymreplay as gr
from gymreplay.wrappers import Record

PACKAGE = str(Path(gr.__file__).parent)
CAPACITY, LENGTH, STEPS = 6, 4, 9


class Counter(gym.Env):
    observation_space = gym.spaces.Box(0, 10**6, (1,), np.int64)
    action_space = gym.spaces.Discrete(2)
    episode = t = 0

    def reset(self, *, seed=None, options=None):
        self.episode, self.t = self.episode + 1, 0
        return np.array([100 * self.episode]), {}

    def step(self, action):
        self.t += 1
        return np.array([100 * self.episode + self.t]), 1.0, self.t == LENGTH, False, {}


def recorded(steps=STEPS, **arguments):
    buffer = gr.ReplayBuffer(CAPACITY, flush_seconds=3600, seed=0, **arguments)
    env = Record(Counter(), buffer)
    env.reset()
    play(env, steps)
    return buffer, env


def play(env, steps):
    for _ in range(steps):
        if env.step(0)[2]:
            env.reset()


def counted(steps):
    return [100 * (1 + step // LENGTH) + step % LENGTH for step in range(steps)]


def shown(buffer):
    assert (buffer["next_obs"] == buffer["obs"] + 1).all()
    return buffer["obs"].ravel().tolist()


def interrupt(call, place, handler):
    """Runs `handler` where Python could run a signal handler: at our `place`-th call or return.

    Gives whether `call` got that far.
    """
    places, was_reached = itertools.count(1), []

    def profile(frame, event, _):
        is_ours = frame.f_code.co_filename.startswith(PACKAGE)
        if is_ours and event in ("call", "c_return") and next(places) == place:
            was_reached.append(True)
            handler()

    sys.setprofile(profile)
    try:
        with contextlib.suppress(SystemExit, KeyboardInterrupt):
            call()
    finally:
        sys.setprofile(None)
    return bool(was_reached)


def ctrl_c():
    raise KeyboardInterrupt


def is_free_for_other_threads(buffer):
    thread = threading.Thread(target=len, args=(buffer,), daemon=True)
    thread.start()
    thread.join(30)
    return not thread.is_alive()


@pytest.fixture(scope="module", autouse=True)
def _loaded_kernels(tmp_path_factory):
    """So that the same calls are made at every place."""
    buffer, _ = recorded(priority=gr.Prioritized())
    buffer.sample(1)
    buffer.save(folder := tmp_path_factory.mktemp("warm"))
    shown(gr.load(folder))


@pytest.mark.parametrize("exits", [False, True], ids=["returns", "exits"])
@pytest.mark.parametrize("method", ["flush", "close", "save"])
@pytest.mark.slow
def test_a_handlers_call_takes_effect_wherever_it_lands_in_a_sample(method, exits, tmp_path):
    for place in itertools.count(1 + exits, 5):
        stream, save = tmp_path / f"stream-{place}", tmp_path / f"save-{place}"
        buffer, _ = recorded(path=stream, priority=gr.Prioritized())

        def handler(buffer=buffer, save=save):
            getattr(buffer, method)(*[save] * (method == "save"))
            if exits:
                sys.exit()

        if not interrupt(lambda buffer=buffer: buffer.sample(2), place, handler):
            break
        if method == "save":
            assert shown(gr.load(save)) == counted(STEPS)[-CAPACITY:]
        else:
            assert shown(gr.load(stream)) == counted(STEPS)
        if method == "close":
            gr.ReplayBuffer(1, path=stream).close()  # The folder is free.
        assert shown(buffer) == counted(STEPS)[-CAPACITY:]
        buffer.close()
    assert place > 60


@pytest.mark.parametrize("outer", ["flush", "close"])
@pytest.mark.parametrize("handler", ["ctrl-c", "flush", "close"])
@pytest.mark.slow
def test_an_interrupted_flush_or_close_writes_each_step_once(outer, handler, tmp_path):
    for place in itertools.count(1, 1 if handler == "ctrl-c" else 4):
        buffer, _ = recorded(path=tmp_path / str(place))
        call = ctrl_c if handler == "ctrl-c" else getattr(buffer, handler)
        if not interrupt(getattr(buffer, outer), place, call):
            break
        assert is_free_for_other_threads(buffer)
        buffer.close()
        assert shown(gr.load(tmp_path / str(place))) == counted(STEPS)
    assert place > 40


@pytest.mark.slow
def test_an_ordinary_exception_from_a_handler_loses_no_step(tmp_path):
    def time_out():
        raise RuntimeError("preempted")

    def count(buffer):
        with contextlib.suppress(RuntimeError):
            len(buffer)

    for place in itertools.count(1):
        buffer, env = recorded(path=tmp_path / str(place))
        if not interrupt(lambda buffer=buffer: count(buffer), place, time_out):
            break
        play(env, 2)
        buffer.close()
        assert shown(gr.load(tmp_path / str(place))) == counted(STEPS + 2)
    assert place > 20


def test_a_handler_reads_exact_steps_or_is_told_to_wait():
    outcomes = []
    for place in itertools.count(1):
        buffer, env = recorded(7)
        len(buffer)
        play(env, 2)

        def handler(buffer=buffer):
            assert len(buffer) == buffer.stats.steps == CAPACITY
            try:
                batch, copy = buffer.sample(8), pickle.loads(pickle.dumps(buffer))
            except gr.GymReplayError as error:
                outcomes.append(str(error))
                return
            assert (batch.next_obs == batch.obs + 1).all()
            outcomes.append(shown(copy))

        if not interrupt(lambda buffer=buffer: buffer.sample(2), place, handler):
            break
    refusals = [outcome for outcome in outcomes if outcome != counted(STEPS)[-CAPACITY:]]
    assert 0 < len(refusals) < len(outcomes)
    assert all("Set a flag in the handler" in refusal for refusal in refusals)


def test_a_handlers_changes_keep_their_order(tmp_path):
    for place in itertools.count(1, 4):
        buffer, _ = recorded()

        def handler(buffer=buffer, folder=tmp_path / str(place)):
            buffer.add_episode([[900], [901]], [0], [0.0], terminated=True)
            buffer.save(folder)

        if not interrupt(lambda buffer=buffer: buffer.sample(2), place, handler):
            break
        assert shown(gr.load(tmp_path / str(place))) == [*counted(STEPS)[1 - CAPACITY :], 900]
    assert place > 20


def test_a_loop_goes_on_after_a_close_and_records_from_its_next_episode():
    buffer, env = recorded(2)
    buffer.close()
    play(env, 3)
    with pytest.warns(UserWarning, match="cut by close"):
        assert shown(buffer) == [100, 101, 200]
    assert buffer["truncated"].tolist() == [False, True, False]


def test_a_handler_can_take_a_batch_from_the_stream_that_it_interrupted():
    buffer, _ = recorded()
    with buffer.stream(2) as batches:
        next(batches)
        taken = []

        def handler():
            with contextlib.suppress(gr.GymReplayError):
                taken.append(next(batches))

        for place in itertools.count(1):
            if not interrupt(lambda: (next(batches), buffer.sample(1)), place, handler):
                break
    assert len(taken) > 10
    assert all((batch.next_obs == batch.obs + 1).all() for batch in taken)


FIRST_IMPORT = """
import os, signal, sys, time
import numpy as np
import gymreplay as gr

def interrupt(event, arguments, sent=[]):
    if event == "import" and arguments[0] == sys.argv[1] and not sent:
        sent.append(True)
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.2)

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(interrupt)
for attempt in range(2):
    try:
        buffer = gr.ReplayBuffer(10)
        buffer.add(np.zeros(1), 0, 5.0, np.ones(1), False, False)
        buffer.save(sys.argv[2])
        print(buffer.sample(1).reward.item())
    except KeyboardInterrupt:
        print("interrupted")
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="sends a signal")
@pytest.mark.parametrize("module", ["numba.core.lowering", "torch.nn", "pyarrow.ipc"])
def test_ctrl_c_during_the_first_import_of_a_large_package(module, tmp_path):
    command = [sys.executable, "-c", FIRST_IMPORT, module, str(tmp_path)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.stdout.split() == ["interrupted", "5.0"], done.stderr


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_real_signals_at_random_moments():
    command = [sys.executable, "-m", "benchmarks.signals", "24", "--seed", "1"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.startswith("24 of 24 sound")
