"""`Record`, and `RecordVector` in each autoreset mode, on the same scripted envs."""

import copy
import enum
import types
import warnings
from dataclasses import dataclass
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.loop_log import everything

import gymreplay as gr
from gymreplay.wrappers import Record, RecordVector

MODES = ["NextStep", "SameStep", "Disabled"]
Phase = enum.Enum("Phase", ["EARLY", "LATE"])
ABSENT = "absent"

# Each family is one that Gymnasium batches without loss: one dtype and shape, or else objects.
FAMILIES = [
    [0, -3, 2**53 + 1],
    [0.0, 2.7, float("nan"), float("inf")],
    [True, False],
    [np.float32(0.1), np.float32(-2)],
    [np.uint8(255), np.uint8(0)],
    [np.float64(0.5), 1.5, np.array(2.5)],
    [np.arange(2), np.array([5, -5])],
    [np.zeros((0, 2))],
    [np.array(["ab", "cd"])],
    [1j],
    [np.bool_(True), np.bool_(False), None],
    ["", "word", b"bytes", None, Phase.LATE],
    [[1, 2], (3, 4), [0.5, 1.5], None],
    [torch.tensor([1.0, 2.0]).double(), torch.tensor([3, 4]), None],
    [types.MappingProxyType({"a": 1, "b": "x"}), None],
]
# Values whose order decides their column's dtype, or whether they are refused.
CLASHES = [
    [[1], [1, 2], [], "word"],
    [[2**53 + 1], [0.5], [1]],
    ["word", [1], print],
    [torch.tensor([1.0]), [3], [0.1], [True]],
]
KEYS = ["a", "b", "a/b", "_c", 1]
NAMES = ["a", "b", "a/b", "a/a", "b/a", "_c", "_a", "a/1", "1/a", "b/a/b"]

# The space, and a function of a number. The last few are for final observations only.
BOX = spaces.Box(0, 255, (1,), np.uint8)
OBSERVATIONS = [
    (BOX, lambda at: np.array([at], np.uint8)),
    (spaces.Box(0, 255, ()), lambda at: np.float32(at if at % 3 else "nan")),
    (spaces.Discrete(256), lambda at: at),
    (spaces.Box(0, 255, (2,)), lambda at: torch.full((2,), float(at))),
    (
        spaces.Dict({"x/y": spaces.Tuple((BOX, spaces.Text(5, charset="0123456789")))}),
        lambda at: {"x/y": (np.array([at], np.uint8), str(at))},
    ),
]


def families(choices):
    leaves = st.sampled_from(choices)
    nested = partial(st.dictionaries, st.sampled_from(KEYS), max_size=3)
    return nested(leaves | nested(leaves | nested(leaves)), min_size=1)


@dataclass
class Case:
    observations: int
    outline: dict
    lengths: list
    names: dict
    seed: int
    paused: set
    notes: list = (None,)


@st.composite
def cases(draw, choices=FAMILIES, most_envs=3):
    outline = draw(families(choices))
    names = draw(st.lists(st.sampled_from(paths(outline) * 3 + NAMES), unique=True, max_size=4))
    split = draw(st.integers(0, len(names)))
    ragged = [name for name in names if draw(st.integers(0, 3)) == 0]
    ragged += ["note"] * draw(st.booleans())
    lengths = st.lists(st.integers(1, 3), min_size=3, max_size=3)
    return Case(
        observations=draw(st.integers(0, len(OBSERVATIONS) - 1)),
        outline=outline,
        lengths=draw(st.lists(lengths, min_size=1, max_size=most_envs)),
        names={"info_keys": names[:split], "obs_info_keys": names[split:], "ragged_keys": ragged},
        seed=draw(st.integers(0, 1000)),
        paused=draw(st.sets(st.sampled_from([1, 2, 11, 12]), max_size=1)),
        notes=[*draw(st.sampled_from(choices)), None],
    )


def paths(outline):
    inner = [(key, value) for key, value in outline.items() if isinstance(value, dict)]
    return [*map(str, outline), *(f"{key}/{rest}" for key, one in inner for rest in paths(one))]


class Scripted(gym.Env):
    """What it returns depends only on `at`, which is 10 * episode + t. It logs all of it."""

    action_space = spaces.Discrete(2)

    def __init__(self, case, place):
        self.case, self.place, self.at, self.log = case, place, -10, {}
        self.observation_space, self.observe = OBSERVATIONS[case.observations]

    def output(self):
        random = np.random.default_rng([self.case.seed, self.place, self.at])

        def fill(outline):
            if isinstance(outline, list):
                return outline[random.integers(len(outline))]
            return {key: fill(one) for key, one in outline.items() if random.random() < 0.8}

        self.log[self.at] = self.observe(60 * self.place + self.at), fill(self.case.outline)
        return self.log[self.at][0], copy.copy(self.log[self.at][1])

    def reset(self, *, seed=None, options=None):
        self.at = self.at // 10 * 10 + 10
        return self.output()

    def ends(self, at):
        return at % 10 == self.case.lengths[self.place][at // 10 % 3]

    def note(self, at):
        """What the agent annotates the step from `at` with."""
        return self.case.notes[(at + self.place) % len(self.case.notes)]

    def step(self, action):
        self.at += 1
        obs, info = self.output()
        ends = self.ends(self.at)
        return obs, self.at / 4, ends and self.at % 2 == 0, np.bool_(ends and self.at % 2), info

    @property
    def next_note(self):
        return self.note(self.at) if self.wants_recording and not self.ends(self.at) else None

    @property
    def wants_recording(self):
        """For its next step. Only three episodes are recorded."""
        return self.at < 30 and self.at + 1 not in self.case.paused


def canonical(value):
    """Plain data in which types count, and NaN equals NaN."""
    if isinstance(value, dict):
        return {key: canonical(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return type(value).__name__, [canonical(member) for member in value]
    if isinstance(value, np.ndarray | np.generic):
        return str(value.dtype), value.shape, repr(value.tolist())
    return repr(value)


def numbers_only(value):
    """Plain data in which only the values count."""
    if isinstance(value, enum.Enum):
        return numbers_only(value.value)
    if hasattr(value, "items"):
        return {key: numbers_only(member) for key, member in value.items()}
    if hasattr(value, "tolist"):
        return numbers_only(value.tolist())
    if isinstance(value, list | tuple):
        return [numbers_only(member) for member in value]
    return "nan" if value != value else value


def look_up(info, name):
    """The first value that the name reaches, with any of its slashes taken for nesting."""
    found = [info.get(name)] + [
        look_up(info[name[:at]], name[at + 1 :])
        for at in range(len(name))
        if name[at] == "/" and hasattr(info.get(name[:at]), "items")
    ]
    return next((value for value in found if value is not None), None)


def play_singles(case, buffer):
    envs = [Scripted(case, place) for place in range(len(case.lengths))]
    for env, recorder in [(env, Record(env, buffer, **case.names)) for env in envs]:
        for _ in range(3):
            recorder.reset()
            while not env.ends(env.at):
                recorder.recording = env.wants_recording
                recorder.annotate(note=env.next_note)
                recorder.step(env.at % 2)
        if len(envs) == 1:  # Each recorder warns of the names that its own env lacked.
            recorder.close()
    return envs


def play_vector(mode, case, buffer):
    factories = [partial(Scripted, case, place) for place in range(len(case.lengths))]
    inner = SyncVectorEnv(factories, autoreset_mode=mode)
    recorder, envs = RecordVector(inner, buffer, **case.names), inner.envs
    recorder.reset()
    while any(env.at < 20 or (env.at < 30 and not env.ends(env.at)) for env in envs):
        recorder.recording = [env.wants_recording for env in envs]
        recorder.annotate(note=[env.next_note for env in envs])
        _, _, terminated, truncated, _ = recorder.step(np.array([env.at % 2 for env in envs]))
        if mode == "Disabled" and (ended := terminated | truncated).any():
            recorder.reset(options={"reset_mask": ended})
    if len(envs) == 1:
        recorder.close()
    return envs


def outcome(play, case):
    """The stored batch, or None after a refusal; the warnings; and the envs."""
    buffer = gr.ReplayBuffer(100, dtype=None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            envs = play(case, buffer)
        except gr.InvalidInput:
            return None, [], []
    said = sorted({str(one.message) for one in caught if "gymnasium" not in one.filename})
    return everything(buffer).as_dict() if len(buffer) else {}, said, envs


def assert_matches_the_log(batch, case, envs):
    steps = [
        (env, at)
        for env in envs
        for at in sorted(env.log)
        if at < 30 and not env.ends(at)
        if not any(at // 10 * 10 < pause <= at + 1 for pause in case.paused)
    ]
    assert len(batch["reward"]) == len(steps)
    for row, (env, at) in enumerate(steps):
        (obs, info), (next_obs, next_info) = env.log[at], env.log[at + 1]
        ends = env.ends(at + 1)
        is_cut = not ends and at + 2 in case.paused
        assert (batch["action"][row], batch["reward"][row]) == (at % 2, (at + 1) / 4)
        assert batch["terminated"][row] == (ends and at % 2 == 1)
        assert batch["truncated"][row] == (is_cut or (ends and at % 2 == 0))
        assert numbers_only(one_row(batch["obs"], row)) == numbers_only(obs)
        assert numbers_only(one_row(batch["next_obs"], row)) == numbers_only(next_obs)
        wanted = [("", name, next_info) for name in case.names["info_keys"]]
        wanted.append(("", "note", {"note": env.note(at)}))
        for name in case.names["obs_info_keys"]:
            wanted += [("", name, info), ("next_", name, next_info)]
        for side, name, source in wanted:
            present = batch.get(f"{side}present", {})
            stored = (
                batch[f"{side}extras"][name][row]
                if name in present and present[name][row]
                else None
            )
            assert numbers_only(stored) == numbers_only(look_up(source, name))


def one_row(obs, row):
    if isinstance(obs, dict):
        return {key: one_row(member, row) for key, member in obs.items()}
    return [one_row(member, row) for member in obs] if isinstance(obs, tuple) else obs[row]


def assert_agree(case):
    expected, said, envs = outcome(play_singles, case)
    if expected:
        assert_matches_the_log(expected, case, envs)
    for mode in MODES:
        batch, warned, _ = outcome(partial(play_vector, mode), case)
        assert canonical(batch) == canonical(expected), mode
        assert warned == said, mode


seeded = partial(
    settings, derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
)


@seeded(max_examples=100)
@given(cases())
def test_the_same_steps_extras_warnings_and_refusals(case):
    assert_agree(case)


@seeded(max_examples=50)
@given(cases(CLASHES, most_envs=1))
def test_values_that_clash_are_kept_or_refused_alike(case):
    assert_agree(case)


@pytest.mark.parametrize(
    ("values", "is_refused"),
    [
        ([[1], [1, 2]], True),
        ([[2**53 + 1], [0.5]], True),
        ([[], [1]], False),
        ([[1], [0.5]], False),
    ],
)
def test_values_that_clash_between_envs(values, is_refused):
    names = {"info_keys": ["a"], "obs_info_keys": [], "ragged_keys": []}
    plain = Case(0, {}, [[1, 1, 1]] * 2, names, 0, set())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Scripted, "output", lambda env: (env.observe(0), {"a": values[env.place]}))
        batches = [
            outcome(play, plain)[0] for play in (play_singles, partial(play_vector, MODES[0]))
        ]
    assert (batches[0] is None) == is_refused
    assert canonical(batches[0]) == canonical(batches[1])
