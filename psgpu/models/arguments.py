"""Checks of the built-in models' arguments. `--model-arg` can give them any value."""

from collections.abc import Iterable
from numbers import Integral, Real

from psgpu.errors import InputError


def checked_count(name: str, value: object, least: int = 1) -> int:
    count = _whole_number(value)
    if count is None or count < least:
        raise InputError(f"--model-arg {name}: found {value!r}; give a whole number of at least {least}")
    return count


def checked_sizes(name: str, value: object, may_be_empty: bool = True, least: int = 1) -> list[int]:
    """Return the sizes of layers, which are given as one number, as a list, or as text such as 64,32."""
    sizes: list[object]
    if isinstance(value, str):
        sizes = [int(word) if word.strip().isdecimal() else word for word in value.split(",")]
    else:
        sizes = list(value) if isinstance(value, Iterable) else [value]
    valid = [size for size in map(_whole_number, sizes) if size is not None and size >= least]
    if len(valid) < len(sizes) or not (valid or may_be_empty):
        raise InputError(
            f"--model-arg {name}: found {value!r}; give sizes of layers, each at least {least}, such as 64,32"
        )
    return valid


def checked_switch(name: str, value: object) -> bool:
    if value not in (False, True, None):
        raise InputError(f"--model-arg {name}: found {value!r}; give true or false")
    return bool(value)


def check_layer_options(dropout: object, batch_norm: object) -> None:
    is_rate = isinstance(dropout, Real) and 0 <= float(dropout) <= 1
    if dropout is not None and not is_rate:
        raise InputError(f"--model-arg dropout: found {dropout!r}; give a rate from 0 to 1")
    checked_switch("batch_norm", batch_norm)


def _whole_number(value: object) -> int | None:
    """NumPy's integers count, and true and false do not."""
    return int(value) if isinstance(value, Integral) and not isinstance(value, bool) else None
