"""The config reader's fuzz harness, on its seeds and on seeded damage to them."""

import os
import random

import fuzz_config

import gymreplay as gr

PIECES = b" |: |- |[|]|{|}|,|'|\"|&|*|!|<<|? |#|~|.|=|\\|1e9|*a|\t|\n|\r|\0|\xff".split(b"|")


def test_the_seeds_are_sound_configs(tmp_path):
    for seed in fuzz_config.seeds():
        content, *overrides = seed.split(fuzz_config.OVERRIDE)
        (tmp_path / "seed.yaml").write_bytes(content)
        assert gr.read_config(tmp_path / "seed.yaml", *map(os.fsdecode, overrides))["env"]["id"]
        fuzz_config.check(seed)


def test_damaged_seeds_give_settings_or_an_error_with_a_place():
    rng, seeds = random.Random(0), fuzz_config.seeds()
    for _ in range(200):
        data = bytearray(rng.choice(seeds))
        for _ in range(rng.randint(1, 2)):
            start = rng.randrange(len(data))
            data[start : start + rng.randrange(6)] = rng.choice(PIECES)
        fuzz_config.check(bytes(data))
