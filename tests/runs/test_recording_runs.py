"""Runs record exactly what was asked for, with any policy, the same way every time."""

import numpy as np
import pytest
from support.run_envs import ACTION_SPACES, COUNTER

import gymreplay as gr
from gymreplay._cli.record import record
from gymreplay._config.config import load_config
from gymreplay._runs.recording import open_recording


def run(*overrides, config=None):
    with open_recording(load_config(config or {"env": COUNTER}, overrides)) as recording:
        *_, tally = recording.progress
    assert tally.steps == len(recording.buffer)
    return recording.buffer


def everything(buffer):
    [batch] = buffer.batches(10_000, gr.Transitions(), shuffle=False)
    return batch


@pytest.mark.parametrize("num_envs", [1, 2, 3])
def test_steps_are_exact_through_autoresets(num_envs):
    for steps in range(1, 20):
        batch = everything(run(f"run.steps={steps}", f"env.num_envs={num_envs}"))
        assert len(batch.obs) == steps
        assert (batch.next_obs == batch.obs + 1).all()


def test_the_steps_of_a_vector_run_by_hand():
    # Episodes last 2 and 3 steps. Calls 3 and 4 reset one env each; call 5 has room for one step.
    batch = everything(run("run.steps=7", "env.num_envs=2"))
    assert batch.obs[:, 0].tolist() == [100, 101, 200, 201, 100, 101, 102]
    assert batch.terminated.tolist() == [False, True, False, True, False, False, True]
    assert not batch.truncated.any()


@pytest.mark.parametrize(
    ("num_envs", "episodes", "lengths"),
    [(1, 3, [2, 2, 2]), (3, 2, [2, 3]), (3, 7, [2, 2, 2, 3, 3, 4, 4])],
)
def test_episodes_are_exact_and_shared_evenly_between_envs(num_envs, episodes, lengths):
    buffer = run(f"run.episodes={episodes}", f"env.num_envs={num_envs}")
    [batch] = buffer.batches(100, gr.Episodes())
    assert sorted(batch.length.tolist()) == lengths
    assert len(buffer) == sum(lengths)


@pytest.mark.parametrize("num_envs", [1, 2])
@pytest.mark.parametrize("actions", ACTION_SPACES)
def test_random_serves_any_action_space(actions, num_envs):
    buffer = run("run.steps=20", f"env.kwargs.actions={actions}", f"env.num_envs={num_envs}")
    taken = [buffer[index]["action"] for index in range(20)]
    assert all(action in ACTION_SPACES[actions] for action in taken)
    assert len({repr(action) for action in taken}) > 1


@pytest.mark.parametrize("policy", ["random", "support.run_envs:from_global_generator"])
def test_the_seed_decides_the_actions(policy):
    first, again, other = (
        run("run.steps=50", f"run.seed={seed}", f"policy={policy}")["action"] for seed in (1, 1, 2)
    )
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize("num_envs", [1, 3])
def test_extras_stay_with_their_steps(num_envs):
    policy = "policy=support.run_envs:with_value"
    batch = everything(run("run.steps=20", f"env.num_envs={num_envs}", policy))
    assert batch.extras["value"].tolist() == (batch.obs[:, 0] / 2).tolist()


@pytest.mark.parametrize(
    ("policy", "extras"), [("nested_action", {}), ("nested_action_with_extras", {"push": [7.0]})]
)
def test_a_tuple_action_is_not_taken_for_extras(policy, extras):
    batch = everything(
        run("run.steps=1", "env.kwargs.actions=nested", f"policy=support.run_envs:{policy}")
    )
    assert batch.action[0].tolist() == [2]
    assert batch.action[1]["push"].tolist() == [[0.5, -0.5]]
    assert {name: values.tolist() for name, values in batch.extras.items()} == extras


def test_a_policy_may_return_tensors():
    batch = everything(run("run.steps=2", "policy=support.run_envs:tensors"))
    assert (batch.action.tolist(), batch.extras["value"].tolist()) == ([1, 1], [3, 3])


def test_a_factory_gets_its_kwargs_and_what_it_asks_for():
    policy = "policy={factory: 'support.run_envs:constant', kwargs: {offset: '2'}}"
    assert run("run.steps=2", policy)["action"].tolist() == [1, 1]


def test_an_exception_in_the_env_loses_nothing(tmp_path):
    with pytest.raises(RuntimeError, match="the simulator broke"):
        run("run.steps=9", "env.kwargs.breaks_after=3", f"output={tmp_path}/run")
    assert gr.load(tmp_path / "run")["obs"][:, 0].tolist() == [100, 101, 200]


@pytest.mark.parametrize("folder", ["new", "."])
@pytest.mark.parametrize("fault", ["env.kwargs.breaks_after=0", "buffer.transforms=[scale]"])
def test_a_run_that_fails_at_once_does_not_block_the_next(tmp_path, fault, folder):
    with pytest.raises((RuntimeError, gr.ConfigError), match="simulator broke|uint8"):
        run("run.steps=9", fault, f"output={tmp_path / folder}")
    assert list(tmp_path.iterdir()) == []
    assert len(run("run.steps=9", f"output={tmp_path / folder}")) == 9


@pytest.mark.parametrize("output", [".", "notes.txt", "notes.txt/run"])
def test_an_output_that_is_in_use_is_left_alone(tmp_path, output):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(gr.ConfigError, match="notes.txt|already exists"):
        run("run.steps=1", f"output={tmp_path / output}")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_run_needs_a_goal():
    with pytest.raises(gr.ConfigError, match="run needs steps or episodes"):
        run()


def test_shipped_episodes():
    buffer = run("output=null", "run.episodes=10", config="episodes")
    [batch] = buffer.batches(100)
    assert batch.mask.sum(dim=1).tolist() == batch.length.tolist()
    assert (len(batch.length), int(batch.length.sum())) == (10, len(buffer))


@pytest.mark.parametrize("num_envs", [1, 2])
def test_shipped_unrolls(num_envs):
    buffer = run("output=null", "run.episodes=4", f"env.num_envs={num_envs}", config="unrolls")
    batch = buffer.sample(16)
    assert batch.policy.shape == (16, 6, 2)
    assert batch.mask[:, 0].all()
    np.testing.assert_allclose(batch.policy.sum(dim=-1), 1, rtol=1e-6)


def test_shipped_absorbing():
    batch = everything(run("output=null", "run.episodes=3", config="absorbing"))
    assert batch.obs[batch.absorbing].tolist() == [[0, 0, 0, 0, 1]] * 3


@pytest.fixture
def agents(tmp_path):
    (tmp_path / "agents.py").write_text(
        "class Agent: pass\ndef with_info(obs, info): pass\ndef predict(obs): return 1, None\n"
    )
    return tmp_path / "agents.py"


def test_none_stands_for_no_extras(agents):
    assert run("run.steps=2", f"policy={agents}:predict")["action"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("name", "message"),
    [("Agent", "names a class; write policy: {factory"), ("with_info", r"takes \(obs, info\)")],
)
def test_what_is_no_function_of_the_observation_is_refused(agents, name, message):
    with pytest.raises(gr.ConfigError, match=f"override: policy {message}"):
        run("run.steps=2", f"policy={agents}:{name}")


def test_an_info_key_that_never_came_is_noted(capsys):
    record("cartpole", [f"env={COUNTER}", "output=null", "run.steps=3", "record.info_keys=[t, tt]"])
    notes = [line for line in capsys.readouterr().err.splitlines() if line.startswith("note:")]
    assert notes == ["note: no info had 'tt', so there is no such extra; check its spelling"]


@pytest.mark.parametrize("workers", [1, 2])
def test_the_recorder_does_not_repeat_that_note(workers, tmp_path, capfd, recwarn):
    keys = "record={info_keys: [never], obs_info_keys: [absent], ragged_keys: [plan]}"
    record("cartpole", [keys, "run.steps=4", f"run.workers={workers}", f"output={tmp_path}/out"])
    shown = capfd.readouterr().err + "".join(str(warning.message) for warning in recwarn)
    assert [shown.count(repr(key)) for key in ("never", "absent", "plan")] == [1, 1, 1]
