"""How any section of a config is read: its shorthand, its spellings, and its unknown keys."""

from typing import Annotated, Any, ClassVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_serializer,
    model_validator,
)
from pydantic_core import PydanticCustomError

from gymreplay._config.scalars import convert
from gymreplay._config.source_locations import suggest

Count = Annotated[int, Field(ge=1, le=2**62)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]


def refusal(complaint: str, *path: str | int) -> PydanticCustomError:
    """An error in our own words about a key below the one that is being checked."""
    return PydanticCustomError("refusal", "{complaint}", {"complaint": complaint, "path": path})


class Section(BaseModel):
    """A mapping of settings. Types are strict, once `convert` has read other spellings."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)
    key: ClassVar[str | None] = None  # where in a config it stands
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
        homes = [each.key for each in Section.__subclasses__() if key in each.model_fields]
        if any(homes) and hint.startswith("choose"):
            return f"is not a setting; it belongs under {' or '.join(filter(None, homes))}"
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
