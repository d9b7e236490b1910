"""One declaration per option, which makes it a Python argument, a flag and a key of a TOML file."""

import dataclasses
import math
import numbers
import os
import types
import typing
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Literal

from psgpu.errors import InputError, nearest


def option(
    default: Any = dataclasses.MISSING,
    *,
    help: str,
    metavar: str | None = None,
    minimum: float | None = None,
    maximum: float | None = None,
    bare: str | None = None,
) -> Any:
    """Declare an option. `bare` is the value of its flag alone.

    The metavar PATH, FILE or DIR marks a path, which is never split at commas.
    """
    metadata = {"help": help, "metavar": metavar, "minimum": minimum, "maximum": maximum, "bare": bare}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=dict, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def is_path(field: dataclasses.Field[Any]) -> bool:
    return field.metadata["metavar"] in ("PATH", "FILE", "DIR")


def kind(field: dataclasses.Field[Any]) -> Any:
    """The option's type, without `| None`."""
    optional = typing.get_origin(field.type) in (typing.Union, types.UnionType)
    return typing.get_args(field.type)[0] if optional else field.type


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Converts each value to its declared type and checks its range. Subclasses name their `section`."""

    section: ClassVar[str]

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is not None or field.default is not None:
                object.__setattr__(self, field.name, _convert(value, kind(field), field))

    @classmethod
    def sections(cls) -> dict[str, list[dataclasses.Field[Any]]]:
        fields = {field.name: field for field in dataclasses.fields(cls)}
        return {
            base.section: [fields[name] for name in base.__annotations__ if name in fields]
            for base in cls.__mro__
            if "section" in vars(base) and issubclass(base, Options)
        }

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> typing.Self:
        for field in dataclasses.fields(cls):
            required = field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING
            if required and field.name not in values:
                raise InputError(f"{flag(field.name)} is required")
        return cls(**values)


def _convert(value: Any, wanted: Any, field: dataclasses.Field[Any]) -> Any:
    def refuse(expected: str, hint: str = "") -> InputError:
        return InputError(f"{flag(field.name)} is {value!r}; it must be {expected}.{hint}")

    origin, arguments = typing.get_origin(wanted), typing.get_args(wanted)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if value is True and field.metadata["bare"]:
        value = field.metadata["bare"]
    if origin is tuple:
        items = value
        if isinstance(value, str) and not is_path(field):
            items = [item.strip() for item in value.split(",") if item.strip()]
        elif hasattr(value, "columns"):
            raise InputError(f"{flag(field.name)} takes names, not a table. Save the table as Parquet first.")
        elif isinstance(value, str) or not isinstance(value, Iterable):
            items = [value]
        return tuple(_convert(item, arguments[0], field) for item in items)
    if origin is dict:
        if not isinstance(value, Mapping):
            raise refuse("a mapping of names to values")
        return dict(value)
    if origin is Literal:
        if value not in arguments:
            raise refuse(f"one of {', '.join(arguments)}", nearest(str(value), arguments))
        return value
    if wanted in (bool, str):
        if not isinstance(value, wanted) or value == "":
            raise refuse("true or false" if wanted is bool else "a text that is not empty")
        return value

    expected = "a whole number" if wanted is int else "a number"
    if isinstance(value, bool) or not isinstance(value, (str, numbers.Integral if wanted is int else numbers.Real)):
        raise refuse(expected)
    try:
        value = wanted(value)
    except ValueError:
        raise refuse(expected) from None
    low, high = field.metadata["minimum"], field.metadata["maximum"]
    if isinstance(value, float) and not math.isfinite(value):
        raise refuse("finite")
    if low is not None and value < low:
        raise refuse(f"at least {low}")
    if high is not None and value > high:
        raise refuse(f"at most {high}")
    return value
