"""Past each limit a config is refused, within a cap on memory and on processor time."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import gymreplay as gr
from gymreplay._config import yaml_reader

ENV = "env: CartPole-v1\n"
VALUES, DEPTH, NUMBER = "over 50,000 values", "nest more than 32", "a number can have 64 digits"


def doubling(form):
    """Forty levels, each of which holds the one before it twice."""
    levels = (f"x-{n}: &a{n} " + form.format(f"*a{n - 1}, *a{n - 1}") for n in range(1, 40))
    return "\n".join(["x-0: &a0 {}", *levels])


def shared_lists():
    """What yaml.safe_load makes of such a file."""
    lists = []
    for _ in range(20):
        lists = [lists] * 9
    return {"env": "CartPole-v1", "agent": {"lists": lists}}


def containing_itself():
    config = {"env": "CartPole-v1"}
    config["agent"] = {"all": (config,)}
    return config


def past_the_limits():
    """By name: what the error must say, the config, and any overrides."""
    long_text = f"x-a: &a {'a' * 100_000}\nagent: {{a: [{'*a,' * 50}]}}"
    return {
        "size": ("256 KiB", ENV + "#" * 300_000),
        "a file without end": ("256 KiB", Path("/dev/zero")),
        "brackets": (DEPTH, "env: " + "[" * 200_000),
        "dashes": (DEPTH, "- " * 100_000),
        "an alias in itself": (DEPTH, "env: &loop {kwargs: *loop}"),
        "a merge of itself": (DEPTH, "env: &loop {<<: *loop}"),
        "aliases": (VALUES, doubling("[{}]")),
        "merges": (VALUES, doubling("{{<<: [{}]}}")),
        "aliases of a long text": ("over 1,000,000 characters", ENV + long_text),
        "digits": (NUMBER, ENV + "agent: {n: " + "9" * 100_000 + "}"),
        "exponent": (NUMBER, ENV + "agent: {n: 1e309}"),
        "quoted digits": ("must be a whole number", ENV + f"run: {{steps: '{'9' * 100_000}'}}"),
        "version": ("no version of YAML", "%YAML 1." + "1" * 5_000 + "\n---\n" + ENV),
        "shared parts of a dict": (VALUES, shared_lists()),
        "a dict in itself": (DEPTH, containing_itself()),
        "a huge int in a dict": (NUMBER, {"env": "A-v0", "run": {"steps": 1 << 10**8}}),
        "many overrides": ("at most 1,000", ENV, *["run.seed=1"] * 1_001),
        "a long override": ("256 KiB", ENV, "agent.a=" + "a" * 300_000),
        "a deep override": (DEPTH, ENV, "agent" + ".a" * 20 + "=" + "[" * 20 + "]" * 20),
        "digits in an override": (NUMBER, ENV, "run.steps=" + "9" * 65),
        "envs": ("at most 65536", ENV, "env.num_envs=1e9"),
        "workers": ("at most 10000", ENV, "run.workers=1e6", "run.engine=ray"),
        "local workers": ("4,097 processes", ENV, "run.workers=4097"),
        "async envs": ("5,000 processes", ENV, "env.num_envs=5k", "env.vectorization=async"),
        "envs of all workers": ("70,000 envs", ENV, "env.num_envs=1k", "run.workers=70"),
        "wrappers": ("at most 100 entries", ENV + f"wrappers: [{'frame_stack,' * 101}]"),
        "transforms": ("at most 100 entries", ENV, f"buffer.transforms=[{'scale,' * 101}]"),
    }


def print_refusals():
    import resource

    gr.read_config("cartpole")  # the caps are on top of what the imports take
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    seconds = int(sum(resource.getrusage(resource.RUSAGE_SELF)[:2]))
    resource.setrlimit(resource.RLIMIT_AS, (mapped + (128 << 20),) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (seconds + 15,) * 2)
    refusals = {}
    for name, (_, source, *overrides) in past_the_limits().items():
        if isinstance(source, str):
            Path("big.yaml").write_text(source)
        try:
            gr.read_config("big.yaml" if isinstance(source, str) else source, *overrides)
        except gr.ConfigError as error:
            refusals[name] = str(error)
    print(json.dumps(refusals))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on memory")
def test_past_each_limit(tmp_path):
    child = subprocess.run([sys.executable, __file__], cwd=tmp_path, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    refusals = json.loads(child.stdout)
    for name, (wanted, *_) in past_the_limits().items():
        assert wanted in refusals.get(name, "accepted"), name
        assert len(refusals[name]) < 200, name


def test_a_long_list_is_not_parsed_to_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(yaml_reader, "MAX_VALUES", 10)
    (tmp_path / "long.yaml").write_text("- 1\n" * 20 + "- [")
    with pytest.raises(gr.ConfigError, match="long.yaml:10: .* values"):
        gr.read_config(tmp_path / "long.yaml")


def test_at_the_limits():
    config = gr.read_config(
        {"env": {"id": "A-v0", "num_envs": 16}, "wrappers": ["frame_stack"] * 100},
        "run.workers=4096",
        "agent.n=" + "9" * 64,
        *["agent.x=1e308"] * 998,
    )
    assert config["agent"] == {"n": 10**64 - 1, "x": 1e308}
    assert gr.read_config("pong", "run.workers=10k", "run.engine=ray")["run"]["workers"] == 10_000


if __name__ == "__main__":
    print_refusals()
