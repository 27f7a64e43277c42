"""The pretend GPU refuses and waits where a real one does. Other tests trust its counts."""

import numpy as np
import pytest
import torch
from support.pretend_device import pretend, watch

WAITS = {
    "item": lambda x: x[0].item(),
    "if": lambda x: bool(x.any()),
    "cpu": lambda x: x.cpu(),
    "to": lambda x: x.to("cpu"),
    "tolist": lambda x: x.tolist(),
    "numpy": lambda x: x.numpy(force=True),
    "equal": lambda x: torch.equal(x, x),
    "nonzero": lambda x: x.nonzero(),
    "where": lambda x: torch.where(x > 1),
    "unique": lambda x: x.unique(),
    "bincount": lambda x: x.bincount(),
    "repeat_interleave": lambda x: x.repeat_interleave(x),
    "masked_select": lambda x: x.masked_select(x > 1),
    "reading by mask": lambda x: x[None][:, x > 1],
    "writing by mask": lambda x: x.__setitem__(x > 1, x[:2].clone()),
    "a number written by index": lambda x: x.__setitem__(x.clone(), 1),
    "a scalar index": lambda x: x[x[1]],
    "a slice's end": lambda x: x[: x[1]],
    "a size": lambda x: torch.zeros(x[1], device=x.device),
    "a list as index": lambda x: x[[0, 1]],
    "a host index": lambda x: x[torch.arange(2)],
    "tensor": lambda x: torch.tensor(1.0, device=x.device),
    "as_tensor": lambda x: torch.as_tensor(np.ones(2, np.float32), device=x.device),
    "new_tensor": lambda x: x.new_tensor([1]),
    "upload": lambda x: torch.ones(2).to(x.device),
    "unpinned upload": lambda x: torch.ones(2).to(x.device, non_blocking=True),
    "copy_": lambda x: x.copy_(torch.arange(4)),
}
NO_WAITS = {
    "arithmetic": lambda x: (1 - x * 2).float().cumsum(0).max(0).values + torch.ones(()),
    "where": lambda x: torch.where(x > 1, x, 0),
    "gather": lambda x: x[x].index_select(0, x),
    "fill by mask": lambda x: (x.__setitem__(x > 1, 0), x)[1],
    "sized repeat": lambda x: x.repeat_interleave(x, output_size=6),
    "factories": lambda x: torch.full((), 2, device=x.device) + torch.zeros_like(x),
    "cast": lambda x: torch.as_tensor(x, dtype=torch.int32).to(x),
    "pinned upload": lambda x: torch.ones(2).pin_memory().to(x.device, non_blocking=True),
}


@pytest.mark.parametrize("name", WAITS)
def test_waits_are_found(name):
    with pretend() as device, watch() as seen:
        WAITS[name](torch.arange(4, device=device))
    assert seen.waits
    assert "test_pretend_device.py" in seen.waits[0]


@pytest.mark.parametrize("name", NO_WAITS)
def test_other_work_stays_on_the_device(name):
    with pretend() as device, watch() as seen:
        assert NO_WAITS[name](torch.arange(4, device=device)).device == device
    assert seen.waits == []
    assert len(seen.uploads) == (name == "pinned upload")


def test_refusals(device):
    values = torch.arange(4, device=device)
    with pytest.raises(TypeError, match="numpy"):
        np.asarray(values)
    with pytest.raises(RuntimeError, match="same device"):
        values + torch.arange(4)
    with pytest.raises(RuntimeError, match="indices"):
        torch.arange(4)[values]
    if device.type == "mps":
        with pytest.raises(TypeError, match="float64"):
            values.double()
