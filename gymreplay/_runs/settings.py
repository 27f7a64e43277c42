"""What a config may say. A view's arguments come from its dataclass, so they are listed once."""

import dataclasses
import typing
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Union

from pydantic import (
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationInfo,
    create_model,
    field_validator,
    model_serializer,
    model_validator,
)
from pydantic_core import PydanticCustomError

from gymreplay import Episodes, Sequences, Transitions, Unrolls
from gymreplay._runs.places import suggest
from gymreplay._runs.scalars import convert

VIEWS: dict[str, type[Any]] = {
    "transitions": Transitions,
    "sequences": Sequences,
    "episodes": Episodes,
    "unrolls": Unrolls,
}

Count = Annotated[int, Field(ge=1, le=2**62)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]


def refusal(complaint: str, *path: str | int) -> PydanticCustomError:
    """An error in our own words about a key below the one that is being checked."""
    return PydanticCustomError("refusal", "{complaint}", {"complaint": complaint, "path": path})


class Section(BaseModel):
    """A mapping of settings. Types are strict, once `convert` has read other spellings."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)
    shorthand: ClassVar[str | None] = None  # the setting that a lone word stands for

    @model_validator(mode="before")
    @classmethod
    def _read_section(cls, data: Any) -> Any:
        data = cls.spelled_out(data)
        for key in data if isinstance(data, dict) else ():
            if key not in cls.model_fields:
                raise refusal(cls.unknown(str(key)), key)
        return data

    @field_validator("*", mode="before")
    @classmethod
    def _read_value(cls, value: Any, info: ValidationInfo) -> Any:
        field = cls.model_fields[str(info.field_name)]
        if field.default_factory in (list, dict) and value is None:
            return field.get_default(call_default_factory=True)
        if field.default_factory is list and not isinstance(value, list):
            return list(value) if isinstance(value, tuple) else [value]
        return convert(value, field.annotation)

    @classmethod
    def spelled_out(cls, data: Any) -> Any:
        """The long form of an empty or shortened section."""
        if isinstance(data, str) and cls.shorthand:
            return {cls.shorthand: data}
        return {} if data is None else data

    @classmethod
    def unknown(cls, key: str) -> str:
        hint = suggest(key, cls.model_fields)
        for name, section in SECTIONS.items():
            if key in section.model_fields and hint.startswith("choose"):
                return f"is not a setting; it belongs under {name}"
        return f"is not a setting; {hint}"


class Call(BaseModel):
    """A wrapper or a transform: `name`, `name: {arguments}` or `name: first argument`."""

    model_config = ConfigDict(frozen=True)

    name: str
    arguments: Any = None

    @model_validator(mode="before")
    @classmethod
    def _read_entry(cls, entry: Any) -> Any:
        if isinstance(entry, str):
            return {"name": entry}
        if not isinstance(entry, dict) or len(entry) != 1:
            raise refusal("must be one name, with its arguments below it: `- name: {key: value}`")
        [(name, arguments)] = entry.items()
        return {"name": str(name), "arguments": arguments}

    @model_serializer
    def _write_entry(self) -> Any:
        return self.name if self.arguments is None else {self.name: self.arguments}


class EnvSettings(Section):
    """The environment, before the wrappers."""

    shorthand = "id"

    id: str
    preset: Literal["atari", "dmc", "none"] | None = None
    num_envs: Annotated[int, Field(ge=1, le=65_536)] = 1
    vectorization: Literal["sync", "async"] | None = None
    kwargs: dict[str, Any] = Field(default_factory=dict)


class RecordSettings(Section):
    """The arguments of Record and RecordVector."""

    info_keys: list[str] = Field(default_factory=list)
    obs_info_keys: list[str] = Field(default_factory=list)
    stacked: Count | None = None


class BufferSettings(Section):
    """The arguments of ReplayBuffer. Each kind has a subclass that adds those of its view."""

    shorthand = "kind"

    kind: str = "transitions"
    capacity: Count | None = 1_000_000
    device: str = "cpu"
    dtype: str | None = "float32"
    transforms: list[Call] = Field(default_factory=list)
    priority: bool | dict[str, Any] | None = None
    max_episodes: Count | None = None
    compress: bool | Literal["auto"] = "auto"
    storage: Literal["ram", "device", "disk"] = "ram"
    seed: Seed | None = None
    flush_seconds: float = 5.0

    @classmethod
    def unknown(cls, key: str) -> str:
        kinds = [kind for kind in VIEWS if key in view_arguments(kind)]
        if not kinds:
            return super().unknown(key)
        kind = cls.model_fields["kind"].default
        return f"is not a setting of kind {kind}; remove it, or set kind: {' or '.join(kinds)}"


class PolicySettings(Section):
    """Who acts: a `function` of the observation, or a `factory` that makes one."""

    shorthand = "function"

    function: str | None = None
    factory: str | None = None
    kwargs: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _one_source(self) -> "PolicySettings":
        if self.function and self.factory:
            raise refusal("takes a function or a factory, not both")
        if self.kwargs and not self.factory:
            raise refusal("are for a factory; name one in policy.factory", "kwargs")
        return self


class RunSettings(Section):
    """How much `gymreplay record` records."""

    steps: Count | None = None
    episodes: Count | None = None
    seed: Seed = 0

    @model_validator(mode="after")
    def _one_goal(self) -> "RunSettings":
        if self.steps and self.episodes:
            raise refusal("takes steps or episodes, not both")
        return self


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
            ... if field.default is dataclasses.MISSING else field.default,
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
    return Annotated[model, Tag(kind)]


if typing.TYPE_CHECKING:
    AnyBuffer = BufferSettings
else:
    AnyBuffer = Annotated[
        Union[tuple(_buffer_of_kind(kind) for kind in VIEWS)],  # noqa: UP007
        Discriminator(kind_of),
    ]


class Settings(Section):
    """A whole config."""

    model_config = ConfigDict(validate_default=True)

    env: EnvSettings
    wrappers: list[Call] = Field(default_factory=list)
    record: RecordSettings = Field(default_factory=dict)  # type: ignore[assignment]
    buffer: AnyBuffer = Field(default_factory=dict)  # type: ignore[assignment]
    policy: PolicySettings = Field(default_factory=dict)  # type: ignore[assignment]
    run: RunSettings = Field(default_factory=dict)  # type: ignore[assignment]
    agent: dict[str, Any] = Field(default_factory=dict)  # The user's own, for `gr.read_config`.
    output: Annotated[str, Field(min_length=1)] | None = None


SECTIONS: dict[str, type[Section]] = {
    "env": EnvSettings,
    "buffer": BufferSettings,
    "run": RunSettings,
    "record": RecordSettings,
    "policy": PolicySettings,
}
