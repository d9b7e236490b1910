"""Results as aligned text, or as JSON."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from psgpu.analysis.metrics import shown


def print_json(result: Any) -> None:
    print(json.dumps(result, indent=1, allow_nan=False))


def print_pairs(values: Mapping[str, Any]) -> None:
    print_table([], [[name, value] for name, value in values.items() if not isinstance(value, dict | list)])


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """The first column stands left, and the others right. Control characters in the data are escaped."""
    cells = [
        [text if text.isprintable() else ascii(text) for text in map(shown, row)] for row in (header, *rows) if row
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for first, *others in cells:
        print(
            first.ljust(widths[0]),
            *(text.rjust(width) for text, width in zip(others, widths[1:], strict=True)),
            sep="  ",
        )
