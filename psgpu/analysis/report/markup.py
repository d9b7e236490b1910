"""The parts of HTML that the report is made of. Every text that goes in is escaped; what comes out is `Html`."""

import html
from collections.abc import Iterable, Sequence
from typing import Any

from psgpu.analysis.value_text import value_text
from psgpu.dump.shown_text import shortened, visible

_LONGEST_NAME = 72
_PLAIN_FLOATS = (1e-3, 1e7)  # the sizes that four decimals suit


class Html(str):
    """Text that is markup already."""


def join(parts: Iterable[Html]) -> Html:
    return Html("\n".join(parts))


def element(tag: str, *content: Any, **attributes: str) -> Html:
    """`class_` is the attribute "class". Content that is not `Html` is written as text."""
    written = "".join(f' {name.rstrip("_")}="{html.escape(value)}"' for name, value in attributes.items())
    inside = "".join(part if isinstance(part, Html) else html.escape(text_of(part)) for part in content)
    return Html(f"<{tag}{written}>{inside}</{tag}>")


def text_of(value: Any) -> str:
    if not isinstance(value, float):
        return value_text(value)
    least, most = _PLAIN_FLOATS
    if value == 0 or least <= abs(value) < most:
        return f"{value:,.4f}"
    return f"{value:.5f}" if least / 10 <= abs(value) < least else f"{value:.1e}"


def users_text(text: str) -> Html:
    """A name or a value from the data. One that is written from right to left does not reorder its neighbours."""
    return element("bdi", shortened(visible(text), _LONGEST_NAME))


def note(*content: Any) -> Html:
    return element("p", *content, class_="note")


def code(text: str) -> Html:
    return element("code", text)


def table(header: Sequence[Any], rows: Iterable[Sequence[Any]], kind: str = "") -> Html:
    """A table that scrolls sideways if it is wider than the window. `kind` is its class in the style sheet."""
    head = element("tr", *(element("th", cell) for cell in header))
    body = [element("tr", *(element("td", cell) for cell in row)) for row in rows]
    return element("div", element("table", head, join(body), class_=kind), class_="scroll")


def chart_grid(charts: Iterable[str]) -> Html:
    """The charts are SVG elements, in which matplotlib has escaped all text."""
    return element("div", *map(Html, charts), class_="charts")
