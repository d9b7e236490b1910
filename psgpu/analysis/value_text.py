"""How a value of a result is written for people, in the terminal and in the report."""

from collections.abc import Mapping
from typing import Any

from psgpu.dump.shown_text import visible


def value_text(value: Any) -> str:
    if value is None:
        return "undefined"
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, int) and not isinstance(value, bool):
        return f"{value:,}"
    return visible(str(value))


def segment_name(segment: Mapping[str, Any]) -> str:
    """A segment's original value if that is known, and else its key. Quotes show where a blank one begins and ends."""
    name: str = segment["segment"] if segment["value"] is None else segment["value"]
    return name if name and name == name.strip() else f'"{name}"'
