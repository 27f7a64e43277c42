"""What `Record` and `RecordVector` share."""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Generic

import gymnasium as gym

from gymreplay._buffer.destination import Recordable, destination_of
from gymreplay._errors import GymReplayError
from gymreplay._schema import Provenance, Source
from gymreplay._store.layout import Space
from gymreplay._transforms import Stack
from gymreplay._transforms.chain import Transforms
from gymreplay.wrappers._detection import Layer, with_declared_stack
from gymreplay.wrappers._gymnasium_compat import in_a_worker
from gymreplay.wrappers._infos import ExtraNames
from gymreplay.wrappers._provenance import env_names, with_id
from gymreplay.wrappers._stored_form import StoredForm
from gymreplay.wrappers._wrapper_chain import DeclaredSpaces, EnvOrVector, unwrap

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    # The default keeps a bare `Record` a valid annotation. `typing` has it from Python 3.13.
    Buffer = TypeVar("Buffer", bound=Recordable, default=Any)
else:
    from typing import TypeVar

    Buffer = TypeVar("Buffer", bound=Recordable)

LEFT_OUT = (
    "a call to the env failed or was interrupted, so the rest of the running episode cannot be "
    "stored exactly and is left out; recording resumes with the next episode, or after reset()"
)


class ResetNeeded(GymReplayError, gym.error.ResetNeeded):
    """`step` was called before `reset`, or after an episode's end."""


class Recorder(Generic[Buffer]):
    """The link between an env and a buffer. Subclasses track episodes and write the steps."""

    _caller_level = 3  # The `stacklevel` in `_attach` of the line that made the recorder.

    def _attach(
        self,
        env: EnvOrVector,
        spaces: tuple[Space, Space],
        buffer: Buffer,
        extras: ExtraNames,
        layers: Sequence[Layer],
        stacked: int | Stack | None,
        provenance: Provenance,
    ) -> Transforms:
        """Register the env with the buffer. Returns the transforms that must be undone."""
        seen_space, action_space = spaces
        layers, provenance = with_declared_stack(layers, seen_space, stacked), with_id(provenance)
        destination = destination_of(buffer)
        if in_a_worker() and destination.is_in_memory_only:
            warnings.warn(
                "this recorder is in a vector env's worker process, so its steps never reach the "
                "parent's buffer; put RecordVector around the vector env, or with "
                "Stable-Baselines3 use gymreplay.sb3.ReplayBuffer",
                stacklevel=self._caller_level,
            )
        if any(vars(inner).get("buffer") is buffer for inner in unwrap(env)[0]):
            twice = "this env already records into this buffer, so each step will be stored twice"
            warnings.warn(
                f"{twice}; from_config's env needs no Record of yours",
                stacklevel=self._caller_level,
            )
        stored_space = layers[-1].inner_space if layers else seen_space
        found = tuple(layer.transform for layer in reversed(layers))
        source = Source(seen_space, stored_space, action_space, found, provenance)
        to_undo = destination.attach(source)
        if stacked and not to_undo:
            warnings.warn(
                f"stacked={stacked!r} has no effect, since this buffer already stores observations "
                "whole; give the recorder a new buffer, with no observation_space",
                stacklevel=self._caller_level,
            )
        self.buffer, self._extras, self._env_names = buffer, extras, env_names(provenance)
        # None if observations are stored as the agent sees them.
        self._stored = (
            StoredForm(to_undo, stored_space, provenance["num_envs"]) if to_undo else None
        )
        self._spaces = DeclaredSpaces(env, is_vector=provenance["num_envs"] is not None)
        self._is_closed = False
        return to_undo
