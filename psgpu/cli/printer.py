"""Results as aligned text, or as JSON."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from psgpu.analysis.value_text import value_text


def print_json(result: Any) -> None:
    print(json.dumps(result, indent=1, allow_nan=False))


def print_pairs(values: Mapping[str, Any]) -> None:
    """Print each name beside its value, leaving out the values that are lists or dictionaries."""
    print_table([], [[name, value] for name, value in values.items() if not isinstance(value, dict | list)])


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """The first column is aligned left, and the others right. The header may be empty."""
    lines = [[_cell_text(value) for value in row] for row in (header, *rows) if row]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for first, *others in lines:
        aligned = [text.rjust(width) for text, width in zip(others, widths[1:], strict=True)]
        print(first.ljust(widths[0]), *aligned, sep="  ")


def _cell_text(value: Any) -> str:
    """Control characters are escaped, so that data cannot steer the terminal."""
    text = value_text(value)
    return text if text.isprintable() else ascii(text)
