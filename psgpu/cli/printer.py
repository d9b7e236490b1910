"""Results as aligned text, or as JSON."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich.cells import cell_len

from psgpu.analysis.value_text import value_text


def print_json(result: Any) -> None:
    print(json.dumps(result, indent=1, allow_nan=False))


def print_pairs(values: Mapping[str, Any]) -> None:
    """Print each name beside its value, leaving out the values that are lists or dictionaries."""
    print_table([], [[name, value] for name, value in values.items() if not isinstance(value, dict | list)])


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """The first column is aligned left, and the others right. The header may be empty."""
    lines = [[value_text(value) for value in row] for row in (header, *rows) if row]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]  # 東 takes two places
    for line in lines:
        first_gap, *gaps = (" " * (width - cell_len(text)) for text, width in zip(line, widths, strict=True))
        aligned = [gap + text for gap, text in zip(gaps, line[1:], strict=True)]
        print(line[0] + first_gap, *aligned, sep="  ")
