"""`gymreplay init` and `gymreplay configs`, in this process."""

import json
import re
import sys
from pathlib import Path

import jsonschema
import pytest
import yaml
from support import starter_envs

import gymreplay as gr
from gymreplay._cli.configs import configs, init, schema
from gymreplay._cli.record import record

OURS = "support.starter_envs:Starter{}-v0".format
ALTERNATIVE = re.compile(r"( +)# (- .*|[a-z_]+: .*)")
SCHEMA = Path("gymreplay.schema.json")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def started(env_id):
    init(env_id, "start.yaml")
    return gr.read_config("start.yaml")


def uncommented(text, *wanted):
    """The text with those alternatives taken that hold one of these words."""
    lines = []
    for line in text.splitlines():
        found = ALTERNATIVE.fullmatch(line)
        is_wanted = found and any(word in found[2] for word in wanted)
        lines.append(found[1] + found[2] if is_wanted else line)
    return "\n".join(lines)


def variants(text):
    """The text as it is, then with each alternative."""
    yield text
    for found in map(ALTERNATIVE.fullmatch, text.splitlines()):
        if found and found[2].startswith("kind: sequences"):
            yield uncommented(text, found[2], "length: ")
        elif found and not found[2].startswith("length: "):
            yield uncommented(text, found[2])


def check_records(text, capsys):
    jsonschema.Draft7Validator(json.loads(SCHEMA.read_text())).validate(yaml.safe_load(text))
    Path("variant.yaml").write_text(text, encoding="utf-8")
    record("variant.yaml", ["run.steps=8", "output=null"])
    shown = capsys.readouterr().out
    assert "Recorded 8 steps" in shown
    if gr.read_config("variant.yaml")["buffer"]["kind"] == "transitions":
        assert "A batch of 4 transitions" in shown, text


@pytest.mark.parametrize(
    ("env_id", "offers"),
    [
        ("CartPole-v1", ["absorbing_state", "kind: episodes"]),
        ("Pendulum-v1", ["RescaleAction"]),
        ("Taxi-v4", ["one-hot"]),
        ("Blackjack-v1", ["max_episode_steps", "FlattenObservation"]),
        ("MiniGrid-Empty-5x5-v0", ["ImgObsWrapper", "mission: text"]),
        ("PointMaze_UMaze-v3", ["Hindsight", "info_keys: [success]"]),
        (OURS("Image"), ["pixels", "random_shift", "max_episode_steps"]),
        (OURS("Floats"), ["quantize"]),
        (OURS("Scalar"), []),
        (OURS("Camera"), ["keys: [arm/camera]"]),
        (OURS("OddKeys"), ["frame_stack", "scale"]),
        (OURS("Words"), ["Observations: text"]),
    ],
)
def test_a_starter_records_as_it_is_and_with_each_alternative(env_id, offers, capsys):
    assert started(env_id)["env"]["id"] == env_id
    text = Path("start.yaml").read_text(encoding="utf-8")
    assert [offer for offer in offers if offer not in text] == []
    for variant in variants(text):
        check_records(variant, capsys)
    check_records(uncommented(text, "- ", "transforms", "info_keys", "n_step", "priority"), capsys)


@pytest.mark.parametrize(
    ("env_id", "preset", "capacity"),
    [
        ("ALE/Pong-v5", "atari", 1_000_000),
        pytest.param("dm_control/cartpole-balance-v0", "dmc", 200_000, marks=pytest.mark.gl),
    ],
)
def test_presets(env_id, preset, capacity, capsys):
    settings = started(env_id)
    assert (settings["env"]["preset"], settings["buffer"]["capacity"]) == (preset, capacity)
    text = Path("start.yaml").read_text()
    check_records(text, capsys)
    own = ("- ", "transforms", "info_keys", "terminal_on_life_loss", "action_repeat")
    check_records(uncommented(text, *own), capsys)


def test_an_atari_game_without_a_no_op(capsys):
    assert started("ALE/Backgammon-v5")["env"]["kwargs"] == {"noop_max": 0}


def test_control_tasks_give_their_state_where_nothing_renders(monkeypatch):
    from gymreplay.wrappers import _dmc

    choose_backend = _dmc.choose_backend

    def without_gl(needed):
        if needed:
            raise gr.InvalidInput("no GL")
        choose_backend(needed=False)

    monkeypatch.setattr(_dmc, "choose_backend", without_gl)
    settings = started("dm_control/cartpole-balance")["env"]
    assert settings["id"] == "dm_control/cartpole-balance-v0"
    assert settings["kwargs"] == {"pixels": False}


def test_the_default_file_runs_unchanged_beside_an_earlier_run():
    Path("runs/pendulum-v1").mkdir(parents=True)
    init("Pendulum")
    record("pendulum-v1.yaml")
    assert gr.read_config("pendulum-v1.yaml")["env"]["id"] == "Pendulum-v1"
    assert len(gr.load("runs/pendulum-v1-2")) == 10_000


def test_large_frames_get_a_small_buffer():
    # A frame is 921,600 bytes, so 4 GB hold 4,340 of them.
    settings = started(OURS("Large"))
    assert (settings["buffer"]["capacity"], settings["run"]["steps"]) == (2_000, 2_000)


def test_action_masks_are_kept():
    assert started("Taxi-v4")["record"]["obs_info_keys"] == ["action_mask"]


@pytest.mark.parametrize("env_id", ["no", "1e3"])
def test_an_id_that_looks_like_a_value_stays_text(env_id):
    assert started(env_id)["env"]["id"] == env_id


def test_odd_keys_stay_text():
    started(OURS("OddKeys"))
    text = Path("start.yaml").read_text(encoding="utf-8")
    assert list(yaml.safe_load(text)) == ["env", "wrappers", "buffer", "policy", "run", "output"]
    Path("stacked.yaml").write_text(uncommented(text, "frame_stack"), encoding="utf-8")
    [wrapper] = gr.read_config("stacked.yaml")["wrappers"]
    assert sorted(wrapper["frame_stack"]["keys"]) == sorted(starter_envs.ODD_KEYS)


def test_printing_gives_only_the_config_and_writes_nothing(capsys):
    init(OURS("Image"), "-")
    printed = capsys.readouterr().out
    assert gr.read_config(yaml.safe_load(printed))["env"]["id"] == OURS("Image")
    assert "$schema" not in printed
    assert list(Path().iterdir()) == []


def test_the_schema_line_resolves_from_the_config(capsys):
    init("CartPole-v1", "my configs/First Try.yaml")
    assert "gymreplay record 'my configs/First Try.yaml'" in capsys.readouterr().out
    config = Path("my configs/First Try.yaml")
    link = re.match(r"# yaml-language-server: \$schema=(\S+)\n", config.read_text())[1]
    schema()
    assert (config.parent / link).read_text() == capsys.readouterr().out
    assert gr.read_config(config)["output"] == "runs/first-try"


def test_a_module_beside_the_config_is_found():
    Path("lab").mkdir()
    Path("lab/starter_lab.py").write_text(
        "import gymnasium\n"
        "gymnasium.register('StarterLab-v0', 'gymnasium.envs.classic_control:CartPoleEnv')"
    )
    init("starter_lab:StarterLab-v0", "lab/lab.yaml")
    assert gr.read_config("lab/lab.yaml")["env"]["id"] == "starter_lab:StarterLab-v0"


def test_nothing_is_overwritten(capsys):
    mine = Path("cartpole-v1.yaml")
    mine.write_text("mine")
    SCHEMA.write_text("older")
    Path("link.yaml").symlink_to("nowhere")
    for output in (None, "cartpole-v1.yaml", "link.yaml"):
        with pytest.raises(gr.ConfigError, match="already exists"):
            init("CartPole-v1", output)
    init("CartPole-v1", "other.yaml")
    assert "gymreplay schema > gymreplay.schema.json" in capsys.readouterr().err
    assert (mine.read_text(), SCHEMA.read_text()) == ("mine", "older")
    assert not Path("nowhere").exists()


@pytest.mark.parametrize(
    ("env_id", "output", "message"),
    [
        ("cartpole", None, "did you mean CartPole-v1?"),
        ("Pendulm-v1", None, "did you mean Pendulum-v1?"),
        ("ALE/Pnog-v5", None, "did you mean ALE/Pong-v5?"),
        ("Zzzz-v0", None, "module:Name-v0 imports"),
        ("CartPole-v7", None, "`v1`"),
        ("a b\nc: d", None, "neither a module"),
        ("", None, "is empty"),
        ("nowhere:Env-v0", None, "needs the module nowhere"),
        (OURS("Missing"), None, "not_installed_anywhere"),
        ("CartPole-v1", ".", "is a folder"),
        ("CartPole-v1", "gymreplay.schema.json", "the schema's name"),
        ("CartPole-v1", f"{__file__}/a.yaml", "cannot be written"),
    ],
)
def test_refusals_write_nothing(env_id, output, message):
    with pytest.raises(gr.ConfigError, match=re.escape(message)):
        init(env_id, output)
    assert list(Path().iterdir()) == []


def test_arguments_reach_the_env_and_the_config(capsys):
    odd = "note=a: b # c", "word='no'", "rate=1e-6", "grid.rows=[1, 2.5, x, null]", "on=true"
    init(OURS("Needy"), "start.yaml", ["size=5", "env.kwargs.fault=null", *odd])
    assert gr.read_config("start.yaml")["env"]["kwargs"] == {
        "size": 5,
        "fault": None,
        "note": "a: b # c",
        "word": "no",
        "rate": 1e-6,
        "grid": {"rows": [1, 2.5, "x", None]},
        "on": True,
    }
    text = Path("start.yaml").read_text()
    assert "Observations: float32 (5,)" in text
    for variant in variants(text):
        check_records(variant, capsys)


def test_arguments_of_the_atari_preset_and_of_the_game():
    pytest.importorskip("ale_py")
    init("ALE/Pong-v5", "start.yaml", ["size=32", "difficulty=1", "terminal_on_life_loss=true"])
    text = Path("start.yaml").read_text()
    assert "Observations: uint8 (4, 32, 32)" in text
    assert text.count("terminal_on_life_loss") == 1
    assert gr.read_config("start.yaml")["env"]["kwargs"]["difficulty"] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], f"run: gymreplay init {OURS('Needy')} size=VALUE fault=VALUE$"),
        (["size=2"], f"run: gymreplay init {OURS('Needy')} size=2 fault=VALUE$"),
        (["size=2", "fault=reward"], "cannot be recorded: .*reward"),
        (["size=2", "fault=second_reset"], r"cannot be recorded: .*\(3,\)"),
        (["size"], "'size' is not an argument for the env; write key=value"),
        (["run.steps=5"], "run.steps is a setting, not an argument for the env"),
    ],
)
def test_an_env_that_record_would_refuse_gets_no_config(arguments, message):
    with pytest.raises(gr.ConfigError, match=message):
        init(OURS("Needy"), None, arguments)
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(
    ("module", "source", "fix"),
    [
        ("starter_idle", "", "it registers no env, so call gymnasium.register in a module"),
        ("starter_lazy", "def register_all(): pass", "so call starter_lazy.register_all() in"),
        (
            "starter_near",
            "register('Mini/Breakout-v2', Env)",
            "mean starter_near:Mini/Breakout-v2?",
        ),
        ("starter_far", "register('Zzz-v0', Env)", "it has Zzz-v0"),
    ],
)
@pytest.mark.parametrize("call", [init, lambda env_id: gr.from_config({"env": env_id})])
def test_an_id_that_its_module_does_not_register(module, source, fix, call):
    Path(f"{module}.py").write_text(
        f"import gymnasium as gym\nregister = gym.register\nclass Env(gym.Env): pass\n{source}"
    )
    with pytest.raises(gr.ConfigError, match=f"importing {module} does not register") as refusal:
        call(f"{module}:Tiny/Breakout-v1")
    assert fix in str(refusal.value)


def test_configs_are_listed(capsys):
    configs()
    rows = {line.split()[0]: line for line in capsys.readouterr().out.splitlines() if line}
    assert {"absorbing", "cartpole", "episodes", "pong", "unrolls", "walker"} < set(rows)
    assert re.match(r"walker +dm_control/walker-walk-v0 +sequences +PlaNet's", rows["walker"])


def test_a_printed_config_is_the_shipped_one(capsys):
    configs("unrolls")
    Path("copy.yaml").write_text(capsys.readouterr().out)
    assert gr.read_config("copy.yaml") == gr.read_config("unrolls")
    with pytest.raises(gr.ConfigError, match="did you mean pong"):
        configs("pongg")
