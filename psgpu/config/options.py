"""One declaration per option, which makes it a Python argument, a flag and a key of a TOML file."""

import dataclasses
import enum
import math
import numbers
import os
import re
import types
import typing
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Literal, Self

from psgpu.errors import InputError, nearest

Field = dataclasses.Field[Any]

_UNIT_BYTES = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}
UNDECODED_BYTE = re.compile("[\ud800-\udfff]")  # as Python keeps it in an argument
_DEEPEST_NESTING = 32
_MOST_BITS = 1000  # a float holds that


class Inherit(enum.Flag):
    """The occasions on which a job takes an option that was not given from the checkpoint that it comes from."""

    NEVER = 0
    WITHOUT_DESCRIPTOR = enum.auto()  # the job has no fleet descriptor of its own
    WITH_SAME_FORMAT = enum.auto()  # its data has the format that the checkpoint was trained on
    WITH_DENSE = enum.auto()  # it takes the dense weights
    WITH_SAME_MODEL = enum.auto()  # it takes them into the same model class
    FOR_TRAINING = enum.auto()  # it takes them to train on
    FOR_PREDICTION = enum.auto()
    ON_RESUME = enum.auto()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Declaration:
    help: str
    metavar: str | None = None  # PATH, FILE and DIR mark a path, which is never split at commas
    minimum: float | None = None
    maximum: float | None = None
    bare: str | None = None  # the value of the flag when it stands alone
    repeatable: bool = False  # each use of the flag adds items
    separator: str = "="  # between a name and its value, in a mapping
    inherit: Inherit = Inherit.NEVER
    fixed: bool = False  # it decides what a job computes or writes, so a resumed job must keep it


def option(default: Any = dataclasses.MISSING, **declared: Any) -> Any:
    """Declare an option as a field of a section. The keywords are the fields of `Declaration`."""
    metadata = {"declaration": Declaration(**declared)}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=dict, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def optional(section: "type[Options]", name: str) -> Any:
    """Declare a section's required option again, with None as its default."""
    (field,) = (field for field in dataclasses.fields(section) if field.name == name)
    return dataclasses.field(default=None, metadata=field.metadata)


def declaration_of(field: Field) -> Declaration:
    declaration: Declaration = field.metadata["declaration"]
    return declaration


def default_of(field: Field) -> Any:
    """Return the option's default, or `dataclasses.MISSING` if it is required."""
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def type_of(field: Field) -> Any:
    """Return the option's type, without `| None`."""
    optional = typing.get_origin(field.type) in (typing.Union, types.UnionType)
    return typing.get_args(field.type)[0] if optional else field.type


def is_path(field: Field) -> bool:
    return declaration_of(field).metavar in ("PATH", "FILE", "DIR")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def size_bytes(name: str, size: str | None, allow_zero: bool = True) -> int | None:
    """Return the bytes in an option's value such as 512M, or None if it has none."""
    if size is None:
        return None
    match = re.fullmatch(r"(?P<amount>\d{1,20}\.?\d*) ?(?P<unit>[KMGT]?)I?B?", size.upper())
    if not match or (float(match["amount"]) == 0 and not allow_zero):
        raise InputError(f'{flag(name)} is "{size}"; write a size such as 512M or 40G')
    return int(float(match["amount"]) * _UNIT_BYTES[match["unit"]])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Converts each value to its declared type and checks its range. Subclasses name their `section`."""

    section: ClassVar[str]

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            left_open = value is None and field.default is None
            if not left_open:
                object.__setattr__(self, field.name, self._converted(value, field))

    def _converted(self, value: Any, field: Field) -> Any:
        return converted(value, field)

    @classmethod
    def sections(cls) -> dict[str, list[Field]]:
        fields = {field.name: field for field in dataclasses.fields(cls)}
        sections = {}
        for base in cls.__mro__:
            if issubclass(base, Options) and "section" in vars(base):
                sections[base.section] = [fields[name] for name in base.__annotations__ if name in fields]
        return sections

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> Self:
        for field in dataclasses.fields(cls):
            if default_of(field) is dataclasses.MISSING and field.name not in values:
                raise InputError(f"{flag(field.name)} is required")
        return cls(**values)


class GivenOptions(Options):
    """Options that remember which of them were given, as a given one wins even if it equals its default.

    None counts as not given. A copy by `dataclasses.replace` or `asdict` passes every option, chosen or not.
    So if all are passed, only those that differ from their defaults count as given.
    """

    __slots__ = ("_passed",)  # it is neither a field nor in `vars()`, both of which hold the options and nothing else
    _passed: frozenset[str]

    def __new__(cls, *_: Any, **values: Any) -> Self:
        options = super().__new__(cls)
        is_copy = all(field.name in values for field in dataclasses.fields(cls))
        options._remember(() if is_copy else values)
        return options

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_passed": self._passed}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            object.__setattr__(self, name, value)

    def check(self) -> None:
        """Raise if some options do not go together."""

    def given_names(self) -> set[str]:
        passed = {field.name for field in dataclasses.fields(self) if field.name in self._passed}
        return {name for name in passed if getattr(self, name) is not None} | self.changed_names()

    def changed_names(self) -> set[str]:
        """Return the names of the options that differ from their defaults."""
        return {field.name for field in dataclasses.fields(self) if getattr(self, field.name) != default_of(field)}

    def with_values(self, values: Mapping[str, Any]) -> Self:
        """Like `dataclasses.replace`, but what was given stays given, and so are these values."""
        options = dataclasses.replace(self, **values)
        options._remember(self.given_names().union(values))
        return options

    def with_fallbacks(self, values: Mapping[str, Any]) -> Self:
        """Return a copy that takes from `values` the options that were not given."""
        given = self.given_names()
        return self.with_values({name: values[name] for name in values.keys() - given if values[name] is not None})

    def names_inherited(self, occasions: Inherit) -> list[str]:
        """Return the names of the options that are inherited on one of these occasions."""
        return [field.name for field in dataclasses.fields(self) if declaration_of(field).inherit & occasions]

    def inheriting(self, stored: Mapping[str, Any], occasions: Inherit) -> Self:
        """Return a copy that falls back on the stored values of those options."""
        return self.with_fallbacks({name: stored.get(name) for name in self.names_inherited(occasions)})

    def _remember(self, passed: Iterable[str]) -> None:
        object.__setattr__(self, "_passed", frozenset(passed))  # the class is frozen


def converted(value: Any, field: Field) -> Any:
    """Return the value as the option's type. It may come as the text of a flag."""
    _check_sane(value, field, depth=0)
    return _convert(value, type_of(field), field)


def _check_sane(value: Any, field: Field, depth: int) -> None:
    """Refuse what could not even be quoted, stored or handed to the system."""
    if depth > _DEEPEST_NESTING:
        raise InputError(f"{flag(field.name)} is nested more than {_DEEPEST_NESTING} deep")
    if isinstance(value, int) and value.bit_length() > _MOST_BITS:
        raise InputError(f"{flag(field.name)} has a number with too many digits")
    if is_path(field) and isinstance(value, str) and "\0" in value:
        raise _wrong(field, value, "a path without a zero byte")
    if not is_path(field) and isinstance(value, str) and UNDECODED_BYTE.search(value):
        raise _wrong(field, value, "valid UTF-8")
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            _check_sane(item, field, depth + 1)


def _convert(value: Any, wanted: Any, field: Field) -> Any:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if value is True and declaration_of(field).bare:
        value = declaration_of(field).bare

    container = typing.get_origin(wanted)
    if container is tuple:
        item_type = typing.get_args(wanted)[0]
        return tuple(_convert(item, item_type, field) for item in _items(value, field))
    if container is dict and typing.get_args(wanted)[1] is not Any:
        value_type = typing.get_args(wanted)[1]
        return {name: _convert(item, value_type, field) for name, item in _entries(value, value_type, field).items()}
    if container is dict:
        if not isinstance(value, Mapping):
            raise _wrong(field, value, "a mapping of names to values")
        return dict(value)
    if container is Literal:
        choices = typing.get_args(wanted)
        if value not in choices:
            raise _wrong(field, value, f"one of {', '.join(choices)}", hint=nearest(str(value), choices))
        return value
    if wanted is bool:
        if not isinstance(value, bool):
            raise _wrong(field, value, "true or false")
        return value
    if wanted is str:
        if declaration_of(field).metavar == "SIZE" and type(value) is int:  # a number of bytes
            return str(value)
        if declaration_of(field).metavar == "NAME,..." and isinstance(value, list | tuple):
            value = ",".join(map(str, value))
        if not isinstance(value, str) or not value:
            raise _wrong(field, value, "a text that is not empty")
        return value
    return _number(value, wanted, field)


def _items(value: Any, field: Field) -> Iterable[Any]:
    if isinstance(value, str):
        if is_path(field):
            return [value]
        return [item.strip() for item in value.split(",") if item.strip()]
    if hasattr(value, "columns"):
        raise InputError(f"{flag(field.name)} takes names, not a table")
    return value if isinstance(value, Iterable) else [value]


def _entries(value: Any, value_type: Any, field: Field) -> dict[str, Any]:
    """Return a mapping's entries. It may come as a text such as `a=1,b=2`, or as several of those."""
    if isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        texts = value if isinstance(value, list | tuple) else [value]
        pairs = [pair for text in texts for pair in _split_entries(text, field)]
    if value_type is str:  # a value such as 0, or the name of a numbered slot
        pairs = [(name, str(item) if type(item) is int else item) for name, item in pairs]
    entries: dict[str, Any] = {}
    for name, item in pairs:
        if entries.setdefault(str(name), item) != item:
            raise InputError(f'{flag(field.name)} gives "{name}" both {entries[str(name)]!r} and {item!r}')
    return entries


def _split_entries(text: Any, field: Field) -> list[tuple[str, str]]:
    """Return the names and values in a text such as `a=1,b=2`. A comma that no entry follows is part of a value."""
    declaration = declaration_of(field)
    if not isinstance(text, str) or declaration.separator not in text[1:]:
        raise _wrong(field, text, f"written as {declaration.metavar}")
    separator = re.escape(declaration.separator)
    end_of_value = rf",(?=[^,]+{separator})|\Z"
    entries = re.findall(rf"(.+?){separator}(.*?)(?:{end_of_value})", text, re.DOTALL)
    return [(name.strip(), value) for name, value in entries]


def _number(value: Any, wanted: Any, field: Field) -> Any:
    expected = "a whole number" if wanted is int else "a number"
    accepted = numbers.Integral if wanted is int else numbers.Real
    if isinstance(value, bool) or not isinstance(value, (str, accepted)):
        raise _wrong(field, value, expected)
    try:
        number = wanted(value)
    except ValueError:
        raise _wrong(field, value, expected) from None

    declaration = declaration_of(field)
    if isinstance(number, float) and not math.isfinite(number):
        raise _wrong(field, number, "finite")
    if declaration.minimum is not None and number < declaration.minimum:
        raise _wrong(field, number, f"at least {declaration.minimum}")
    if declaration.maximum is not None and number > declaration.maximum:
        raise _wrong(field, number, f"at most {declaration.maximum}")
    return number


def _wrong(field: Field, value: Any, expected: str, hint: str = "") -> InputError:
    return InputError(f"{flag(field.name)} is {value!r}; it must be {expected}.{hint}")
