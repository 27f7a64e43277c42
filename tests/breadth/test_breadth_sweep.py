"""The sweep itself, on two quick envs: it passes a true record, and catches a false one."""

import numpy as np
import pytest

import gymreplay as gr
from breadth.__main__ import main
from breadth.catalogue import Case, cases
from breadth.sweep import sweep
from gymreplay._buffer.writers.env_writer import EnvWriter


@pytest.fixture(scope="module")
def cartpole():
    return next(case for case in cases() if case.id == "CartPole-v1")


def test_two_envs_are_exact(capsys):
    assert main(["FrozenLake8x8-v1", "MountainCar-v0"]) == 0
    table = capsys.readouterr().out
    # 80 calls in 7 envs, less the 3 autoresets in each of the 2 NextStep ones.
    assert "| Classic control | MountainCar-v0 | single, Sync | 554 | 0 | 21 |" in table
    assert "| Toy text | FrozenLake8x8-v1 | single, Sync |" in table


def test_one_corrupted_step_is_caught(monkeypatch, capsys):
    append, calls = EnvWriter.append, iter(range(1000))

    def corrupt(feed, action, obs, *rest):
        append(feed, action, np.nextafter(obs, np.inf) if next(calls) == 2 else obs, *rest)

    monkeypatch.setattr(EnvWriter, "append", corrupt)
    assert main(["MountainCar-v0"]) == 1
    assert "| single | AssertionError: next_obs of step 2 has other" in capsys.readouterr().out


def test_a_dtype_that_loading_changes_is_caught(monkeypatch, cartpole):
    load = gr.load
    monkeypatch.setattr(gr, "load", lambda path, dtype: load(path, dtype="float64"))
    faults = sweep(cartpole).faults
    assert len(faults) == 5
    assert all("has the dtype float64, not float32" in fault for fault in faults.values())


def test_an_env_that_cannot_be_made_is_no_fault():
    outcome = sweep(Case("Other", "Broken-v0", lambda id, limit: 1 / 0, 5))
    assert outcome.obstacles["single"] == "ZeroDivisionError: division by zero"
    assert not outcome.faults
    assert not outcome.exact
