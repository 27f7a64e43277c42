"""Compiled calls give what eager ones do, in one graph that is compiled once."""

import pytest
import torch

import gymreplay as gr

SETTINGS = {
    "plain": {},
    "everything": {
        "view": gr.Transitions(3),
        "transforms": [gr.Stack(2), gr.ClipReward()],
        "priority": gr.Prioritized(),
    },
    "sequences": {"view": gr.Sequences(2, boundary="pad")},
}


def iteration(buffer, is_prioritised):
    def run(obs, next_obs, ended):
        reward, extras = next_obs[:, 0], {"value": obs[:, 1]}
        buffer.add_batch({"x": obs}, obs, reward, {"x": next_obs}, ended, ended, extras=extras)
        batch = buffer.sample(8)
        if is_prioritised:
            buffer.update_priorities(batch.key, batch.reward.abs())
        return batch.key, batch.obs["x"], batch.reward, batch.weight, batch.extras["value"]

    return run


@pytest.mark.slow
@pytest.mark.parametrize("name", SETTINGS)
def test_a_step_and_a_sample_compile_as_one_graph(name):
    torch.compiler.reset()
    buffers = [gr.DeviceBuffer(40, device="cpu", seed=0, **SETTINGS[name]) for _ in range(2)]
    eager, other = (iteration(buffer, name == "everything") for buffer in buffers)
    compiled = torch.compile(other, fullgraph=True, backend="aot_eager")
    generator = torch.Generator().manual_seed(0)
    obs = torch.rand(4, 3, generator=generator)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for time in range(30):
            next_obs = torch.rand(4, 3, generator=generator)
            values = obs, next_obs, next_obs[:, 2] < (0.2 if time else 1)
            torch.testing.assert_close((compiled if time else other)(*values), eager(*values))
            obs = next_obs
            for buffer in buffers if name == "everything" else ():
                buffer.beta = time / 30
