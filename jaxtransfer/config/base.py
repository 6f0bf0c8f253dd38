"""The base class of all configs, and the field types that they have in common."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Self, get_args

import pydantic
from pydantic import BeforeValidator, Field, TypeAdapter, WrapValidator

from jaxtransfer.errors import InputError, make_unknown_name_error

MAX_STEPS = 2_000_000_000
"""Counters are 32-bit integers on the device."""


def _parse_count(value: Any) -> Any:
    """Accepts text such as `1e6`, and rejects booleans, which pydantic would convert to 0 or 1."""
    if isinstance(value, bool):
        raise ValueError("must be an integer")
    if isinstance(value, str):
        try:
            return float(value)
        except ValueError:
            raise ValueError("must be an integer, such as 200000 or 2e5") from None
    return value


Count = Annotated[int, Field(ge=0, le=MAX_STEPS), BeforeValidator(_parse_count)]
PositiveCount = Annotated[Count, Field(ge=1)]
Fraction = Annotated[float, Field(ge=0, le=1)]
NonNegativeFloat = Annotated[float, Field(ge=0)]
PositiveFloat = Annotated[float, Field(gt=0)]


def _parse_duration(value: Any, _: Any) -> int | str:
    if isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)?%", value):
        return value
    return TypeAdapter(Count).validate_python(value)


Duration = Annotated[int | str, WrapValidator(_parse_duration)]
"""Agent steps, or a fraction of the budget such as "10%"."""


def count_steps(fraction: str, budget_steps: int) -> int:
    """Returns the agent steps in a `fraction` of the budget.

    >>> count_steps("12.5%", 4000)
    500
    """
    return round(budget_steps * float(fraction.removesuffix("%")) / 100)


class BaseConfig(pydantic.BaseModel):
    """An immutable config section that rejects unknown keys.

    Each field's docstring is the help that `inspect` prints. Field names, their order and their
    defaults are stored formats, and determine model hashes.
    """

    model_config = pydantic.ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )

    @classmethod
    def parse(cls, table: Mapping[str, Any]) -> Self:
        """Validates the nested `table`, and raises its first error as a one-line `InputError`."""
        try:
            return cls.model_validate(table)
        except pydantic.ValidationError as error:
            details = error.errors()[0]
        raise cls._make_input_error(details)

    @classmethod
    def get_descriptions(cls) -> dict[str, str]:
        """Returns the help text of every field, by dotted key."""
        descriptions: dict[str, str] = {}
        for name, field in cls.model_fields.items():
            type_args = get_args(field.annotation)
            field_type = type_args[0] if type(None) in type_args else field.annotation
            if isinstance(field_type, type) and issubclass(field_type, BaseConfig):
                for key, description in field_type.get_descriptions().items():
                    descriptions[f"{name}.{key}"] = description
            else:
                descriptions[name] = " ".join((field.description or "").split())
        return descriptions

    def to_dict(self) -> dict[str, Any]:
        """Returns the config as a nested dictionary of JSON values."""
        return self.model_dump(mode="json")

    @classmethod
    def _make_input_error(cls, details: Mapping[str, Any]) -> InputError:
        """Converts one entry of `pydantic.ValidationError.errors()`."""
        key = ".".join(map(str, details["loc"]))
        if details["type"] == "extra_forbidden":
            hint = "`jaxtransfer inspect PRESET` lists the keys."
            return make_unknown_name_error("key", key, cls.get_descriptions(), hint)
        cause = details.get("ctx", {}).get("error")
        if isinstance(cause, InputError):
            return cause
        if details["type"] == "missing":
            return InputError(f"{key} is required.")
        reason = details["msg"].removeprefix("Value error, ").removeprefix("Input ")
        reason = re.sub(r"^(\w+ )?should ", "must ", reason)  # The wording of pydantic.
        if isinstance(details["input"], Mapping):
            return InputError(f"{key}: {reason}." if key else f"{reason}.")
        separator = " " if reason.startswith("must ") else ": "
        return InputError(f"{key}={details['input']!r}{separator}{reason}.")


def check_condition(condition: object, message: str) -> None:
    """Raises `ValueError(message)` if `condition` is false. For use in pydantic validators."""
    if not condition:
        raise ValueError(message)
