"""Errors that are found on the device. Reading one back would wait, so it is raised later."""

import enum

import torch
from torch import Tensor

from gymreplay._errors import InvalidInput


class Fault(enum.Enum):
    VALUE = (
        "a step had a value that its space's dtype cannot hold, and was left out; give values "
        "that fit, or declare a wider dtype"
    )
    FACTOR = (
        "a step's `weight` or `priority` extra was negative or not finite, and the step was left "
        "out; give anything else another name"
    )
    PRIORITY = (
        "a priority was negative, NaN or too large, and was left out; pass the absolute error, "
        "and check the loss for NaN"
    )
    KEY = (
        "a key given to update_priorities started no item of the buffer's own view, and was left "
        "out; pass the `key` of a batch that `sample(n)` returned"
    )
    NO_ITEMS = (
        "a sample found too few items, and the missing ones were given weight 0; raise the "
        "capacity, or sample a shorter view"
    )
    STACK = (
        "an observation's older frames were not those of the steps before it, so the rest of its "
        "episode was left out; record with stacked=False"
    )
    FINAL_OBS = (
        "an episode ended, but the info had no final observation, so its last step was left out; "
        'turn that on in the simulator, or record with final_obs="missing"'
    )
    NO_RESET = (
        "an env was stepped after its episode had ended, with autoreset disabled, and those steps "
        "were left out; reset it first, or give the recorder the right autoreset_mode"
    )


_BITS = {fault: 1 << place for place, fault in enumerate(Fault)}


class Faults:
    def __init__(self, device: torch.device) -> None:
        self._bits = torch.zeros((), dtype=torch.int64, device=device)

    def note(self, fault: Fault, where: Tensor) -> None:
        """Remember the fault if any element of `where` is true."""
        self._bits |= where.any() * _BITS[fault]

    def raise_any(self) -> None:
        """Waits for the device. Each fault is raised once."""
        if bits := int(self._bits):
            self._bits.zero_()
            found = [fault.value for fault, bit in _BITS.items() if bits & bit]
            raise InvalidInput("since the last check, " + ". Also, ".join(found))
