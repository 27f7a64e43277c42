"""A config's `buffer`. A view's arguments come from its dataclass, so they are listed once."""

import dataclasses
import typing
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Union

from pydantic import Discriminator, Field, Tag, create_model, field_validator

from gymreplay import Episodes, Sequences, Transitions, Unrolls
from gymreplay._config.descriptions import meaning
from gymreplay._config.limits import MAX_CALLS
from gymreplay._config.sections import Call, Count, Section, Seed

VIEWS: dict[str, type[Any]] = {
    "transitions": Transitions,
    "sequences": Sequences,
    "episodes": Episodes,
    "unrolls": Unrolls,
}


class BufferSettings(Section):
    """The arguments of ReplayBuffer. Each kind has a subclass that adds those of its view."""

    key = "buffer"
    shorthand = "kind"

    kind: str = Field(
        default="transitions",
        description="The view: what a sampled item is. Its arguments stand beside it.",
    )
    capacity: Count | None = Field(
        default=1_000_000,
        description="Steps held in memory; null for no limit. The output dataset keeps every step.",
    )
    device: str = Field(
        default="cpu", description="Where batches arrive: a torch device such as cuda:0, or auto."
    )
    dtype: str | None = Field(
        default="float32", description="The type of a batch's floating fields; null for as stored."
    )
    transforms: list[Call] = Field(
        default_factory=list,
        max_length=MAX_CALLS,
        description="Applied to batches, in order. What is stored does not change.",
    )
    priority: bool | dict[str, Any] | None = Field(
        default=None,
        description="Prioritised sampling: true, or its arguments, as in {alpha: 0.6, beta: 0.4}.",
    )
    max_episodes: Count | None = Field(
        default=None, description="Also hold no more than this many finished episodes."
    )
    compress: bool | Literal["auto"] = Field(
        default="auto",
        description="Lossless compression of images in memory. auto uses it where sampling is no "
        "slower; true adds zstd; false keeps raw frames.",
    )
    storage: Literal["ram", "device", "disk"] = Field(
        default="ram",
        description="Where steps are held: in ram, on the batches' device, or in memory-mapped "
        "files on disk.",
    )
    seed: Seed | None = Field(default=None, description="Seeds sampling; by default run.seed.")
    flush_seconds: float = Field(
        default=5.0, description="How long a step may wait before it is written to the output."
    )

    @field_validator("device", "dtype")
    @classmethod
    def _in_any_case(cls, word: str | None) -> str | None:
        return word and word.strip().lower()

    @classmethod
    def unknown(cls, key: str) -> str:
        kinds = [kind for kind in VIEWS if key in view_arguments(kind)]
        if not kinds:
            return super().unknown(key)
        kind = cls.model_fields["kind"].default
        return f"is not a setting of kind {kind}; remove it, or set kind: {' or '.join(kinds)}"


def view_arguments(kind: str) -> list[str]:
    return [field.name for field in dataclasses.fields(VIEWS[kind]) if field.init]


def kind_of(buffer: Any) -> str:
    """The kind that a buffer section asks for, before or after it has been checked."""
    if isinstance(buffer, BufferSettings):
        return buffer.kind
    kind = buffer.get("kind") if isinstance(buffer, Mapping) else buffer
    return "transitions" if kind is None else str(kind).strip().lower()


def _fields_of(dataclass: type[Any]) -> dict[str, Any]:
    hints = typing.get_type_hints(dataclass)
    return {
        field.name: (
            hints[field.name],
            Field(
                ... if field.default is dataclasses.MISSING else field.default,
                description=meaning(dataclass, field.name),
            ),
        )
        for field in dataclasses.fields(dataclass)
        if field.init
    }


def _buffer_of_kind(kind: str) -> Any:
    fields: dict[str, Any] = {"kind": (Literal[kind], kind), **_fields_of(VIEWS[kind])}
    model = create_model(
        f"{kind.title()}Buffer",
        __base__=BufferSettings,
        __doc__=f"A buffer that is sampled as {kind}.",
        **fields,
    )
    globals()[model.__name__] = model  # where pickle looks, when a config goes to a worker
    return Annotated[model, Tag(kind)]


if typing.TYPE_CHECKING:
    AnyBuffer = BufferSettings
else:
    AnyBuffer = Annotated[
        Union[tuple(_buffer_of_kind(kind) for kind in VIEWS)],  # noqa: UP007
        Discriminator(kind_of),
    ]
