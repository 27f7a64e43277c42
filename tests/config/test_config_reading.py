"""Each way of writing a config gives the clean file's settings, or an error with file and line."""

import json

import pytest

import gymreplay as gr
from gymreplay._config.config import load_config, shipped_configs

CLEAN = """\
env:
  id: CartPole-v1
buffer:
  kind: sequences
  capacity: 1000000
  length: 8
  time_major: true
run:
  steps: 20000
output: runs/café 1
"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(content, *overrides):
        data = content if isinstance(content, bytes) else content.encode()
        (tmp_path / "my.yaml").write_bytes(data)
        return load_config("my.yaml", overrides)

    return read


def error_of(read, *arguments):
    with pytest.raises(gr.ConfigError) as caught:
        read(*arguments)
    return str(caught.value)


SAME = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be without a mark": CLEAN.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "tabs after colons": CLEAN.replace(": ", ":\t"),
    "tabs at line ends": CLEAN.replace("\n", "\t# note\n\t\n"),
    "document marks": f"---\n{CLEAN}...\n",
    "letter case": CLEAN.replace("sequences", "Sequences").replace("true", "YES"),
    "quoted": CLEAN.replace("8", '"8"').replace("true", "'true'"),
    "leading zero": CLEAN.replace("8", "008"),
    "20k": CLEAN.replace("20000", "20k"),
    "empty sections": CLEAN + "wrappers:\npolicy:\nrecord: {}\n",
    "lone id": CLEAN.replace("env:\n  id:", "env:"),
    "merge keys": "x-a: &a {length: 8, capacity: 5}\nx-b: &b {length: 3}\n"
    + CLEAN.replace("  length: 8", "  <<: [*a, *b]"),
    **{
        capacity: CLEAN.replace("1000000", capacity)
        for capacity in ("1e6", "1.0e+6", "1_000_000", "1M", "'1e6'", "1000k", "1,000,000")
    },
}


@pytest.mark.parametrize("name", SAME)
def test_spellings_of_the_same_config(read, name):
    settings = read(SAME[name]).settings
    buffer = settings.buffer
    assert (buffer.kind, buffer.length, buffer.time_major) == ("sequences", 8, True)
    assert (type(buffer.capacity), buffer.capacity) == (int, 1_000_000)
    assert (settings.env.id, settings.run.steps) == ("CartPole-v1", 20_000)
    assert settings.output == "runs/café 1"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("capacity", "capacty", "5: buffer.capacty is not a setting; did you mean capacity?"),
        ("1000000", "1.5", "5: buffer.capacity must be a whole number"),
        ("1000000", "true", "5: buffer.capacity must be a whole number"),
        ("1000000", "1,000", "5: buffer.capacity must be a whole number"),
        ("1000000", "1m", "5: buffer.capacity must be a whole number"),
        ("1000000", "0", "5: buffer.capacity must be at least 1, not '0'"),
        ("1000000", "1e99", "5: buffer.capacity must be a whole number"),
        ("1000000", "1e30", "5: buffer.capacity must be at most"),
        ("sequences", "sequence", "4: buffer.kind cannot be 'sequence'; did you mean sequences?"),
        ("length: 8", "length:", "6: buffer.length has no value"),
        ("  length: 8\n", "", "3: buffer.length is missing"),
        ("length: 8", "unroll: 8", "6: buffer.unroll is not a setting of kind sequences"),
        ("time_major: true", "length: 9", "7: buffer.length is set twice (first on line 6)"),
        ("  length", "\tlength", "6: this line is indented with a tab"),
        ("  length", "    length", "6: mapping values are not allowed here; check the indent"),
        ("length: ", "length:\u00a0", "6: this line has U+00A0 (no-break space)"),
        ("  steps", "steps", "9: steps is not a setting; it belongs under run"),
        ("20000", "5\n  episodes: 5", "10: run.episodes does not go with run.steps"),
        ("20000", "!!python/object/apply:os.getcwd []", "9: the tag !!python/object/apply:os"),
        ("20000", "*nothing", "9: found undefined alias"),
        ("20000", "1\x07", "9: remove the character U+0007"),
        ("20000", "1\r\r\x07", "11: remove the character U+0007"),
        ("  steps", "\u3000steps", "9: this line has U+3000 (ideographic space)"),
        ("café 1", "a\u00a0# note", "10: this line has U+00A0 (no-break space)"),
        ("café 1", "a\u200b", "10: this line has U+200B (zero width space)"),
        ("runs/café 1", "\u201cruns/a\u201d", "10: curly quotes"),
        ("20000", "\u22121", "9: this number starts with a typeset dash"),
        ("runs/café 1", r'"C:\new"', "10: output has the control character '\\n'; a path with"),
        ("runs/café 1", r'"C:\data"', "10: found unknown escape character 'd'; put text that has"),
        ("runs/café 1", r'"\U99999999"', "10: this is no Unicode character"),
        ("runs/café 1", r'"\ud800"', "10: this is no Unicode character"),
        (
            "kind: sequences\n  capacity: 1000000\n  length: 8\n  time_major: true",
            "kind:",
            "4: buffer.kind has no value; it must be one of transitions, sequences",
        ),
        ("time_major: true", "compress: maybe", "7: buffer.compress must be true, false or auto"),
        ("time_major: true", "priority: 5", "7: buffer.priority must be true, false or its arg"),
        ("time_major: true", "priority: {eps: 1, eps: 2}", "7: buffer.priority.eps is set twice"),
        ("steps: 20000", "resources: {cpu: 1, CPU: 2}", "9: run.resources.CPU sets CPU a second"),
        ("steps: 20000", "resources: {1: 2}", "9: run.resources.1 is not a name"),
        ("run:", "seed: 1\nrun:", "8: seed is not a setting; it belongs under buffer or run"),
        (
            "run:",
            "wrappers:\n  - frame_stack:\n    size: 4\nrun:",
            "9: wrappers.0 must be one name",
        ),
    ],
)
def test_mistakes_name_the_line_and_the_key(read, old, new, message):
    assert error_of(read, CLEAN.replace(old, new)).startswith(f"my.yaml:{message}")


def test_files_that_are_no_config(read, tmp_path):
    assert error_of(read, "") == "my.yaml: env is missing; add it"
    assert "must be a mapping of settings" in error_of(read, "- 1\n- 2\n")
    assert error_of(read, CLEAN.encode("latin-1")).startswith("my.yaml:10: this is not UTF-8")
    assert error_of(read, CLEAN.encode("utf-16")[:-1]).startswith("my.yaml:10: this is not UTF-16")
    assert "did you mean pong?" in error_of(load_config, "pongg")
    assert "is a folder" in error_of(load_config, tmp_path)


def test_free_arguments_get_the_types_that_people_mean(read):
    written = "{eps: 1e-6, limit: 5e3, g: 9.0, map: 4x4, wind: no, at: 1:30, n: '7', x: None}"
    kwargs = read(f"env: {{id: Any-v0, kwargs: {written}}}").settings.env.kwargs
    assert [(type(value), value) for value in kwargs.values()] == [
        (float, 0.000001),
        (int, 5000),
        (float, 9.0),
        (str, "4x4"),
        (bool, False),
        (str, "1:30"),
        (str, "7"),
        (type(None), None),
    ]


def test_resources_are_read_as_other_numbers_are(read):
    run = read("env: A-v0\nrun: {resources: {cpu: '4', Gpu: .5, memory: 4G, tpu: 1}}").settings.run
    assert run.resources == {"CPU": 4, "GPU": 0.5, "memory": 4e9, "tpu": 1}


def test_json_with_an_escaped_emoji(read):
    assert read(json.dumps({"env": "A-v0", "output": "runs/🤖"})).settings.output == "runs/🤖"


def test_output_paths(read, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert read(CLEAN, "output=~/my runs").output == tmp_path / "my runs"
    assert str(read(CLEAN, "output=runs/a #1: b=c").output) == "runs/a #1: b=c"
    assert str(read("env: Any-v0\noutput: 007").output) == "007"
    assert read(CLEAN, "output=null").output is None


def test_overrides(read):
    settings = read(
        CLEAN + "wrappers: [frame_stack]",
        "buffer.capacity=5e3",
        "env.kwargs.sizes=[1, 2]",
        "wrappers.0.frame_stack.size=3",
        "run.episodes=7",
    ).settings
    assert (settings.buffer.capacity, settings.buffer.length) == (5000, 8)
    assert settings.env.kwargs == {"sizes": [1, 2]}
    assert settings.wrappers[0].arguments == {"size": 3}
    assert (settings.run.steps, settings.run.episodes) == (None, 7)


def test_overrides_reach_into_short_forms_and_numbered_keys(read):
    text = "env: A-v0\nbuffer: {priority: true}\nagent: {rates: {10: 1}}"
    settings = read(text, "buffer.priority.alpha=0.5", "agent.rates.10=2").settings
    assert (settings.buffer.priority, settings.agent) == ({"alpha": 0.5}, {"rates": {10: 2}})


def test_another_kind_drops_only_the_old_views_arguments(read):
    buffer = read(CLEAN, "buffer.kind=episodes").settings.buffer
    assert (buffer.kind, buffer.time_major, buffer.capacity) == ("episodes", True, 1_000_000)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["run.stepz=5"], "run.stepz is not a setting; did you mean steps?"),
        (["bufer.capacity=5"], "bufer is not a setting; did you mean buffer?"),
        (["run.steps"], "'run.steps' is not key.path=value"),
        ([["run.steps=5"]], "each must be an argument of its own"),
        (["run.steps=many"], "run.steps must be a whole number"),
        (["run.steps.more=1"], "run.steps is a single value"),
        (["wrappers=[a", "x=1"], "while parsing a flow sequence"),
        (["wrappers=[]", "wrappers.0.a=1"], "wrappers is a list of 0"),
    ],
)
def test_a_bad_override_is_not_blamed_on_the_file(read, overrides, message):
    assert error_of(read, CLEAN, *overrides).startswith(f"override: {message}")


def test_a_dict_is_left_as_it_was():
    given = {"env": {"id": "CartPole-v1"}, "buffer": {"capacity": 1e6}}
    assert load_config(given, ["buffer.n_step=2"]).settings.buffer.capacity == 1_000_000
    assert given == {"env": {"id": "CartPole-v1"}, "buffer": {"capacity": 1e6}}


@pytest.mark.parametrize("name", shipped_configs())
def test_the_resolved_config_is_itself_a_config(read, name):
    config = load_config(name)
    assert read(json.dumps(config.resolved())).settings == config.settings
