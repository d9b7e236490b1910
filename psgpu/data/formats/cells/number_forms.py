"""Numbers as people and spreadsheets write them, one cell at a time. The kernels have read the plain ones before."""

import re
from decimal import Decimal

from psgpu.data.dialect import Mark

MAX_EXACT_FLOAT64 = 2.0**53  # beyond this size a float has lost an integer's last digits
DECIMAL_COMMA_NUMBER = r"^\s*([-+]?\d*),(\d+([eE][-+]?\d+)?)\s*$"  # its groups are what lies on each side of the comma

_MAX_CHARACTERS = 100
_TO_ASCII = str.maketrans("\u2212\u2019\u00a0\u2009\u202f\uff0e\uff0c", "-'   .,")
_CURRENCY = "[$\u00a2-\u00a5\u20a0-\u20c0]"
_WRITTEN = re.compile(
    rf"""
    (?P<before> [-+]? \ ? {_CURRENCY}? \ ? -? )
    (?P<digits> [.,]? \d (?: [\d.,'\ ]* \d )? )
    (?P<exponent> [eE] [-+]? \d{{1,3}} )?
    (?P<after> \ ? (?: {_CURRENCY} | % )? -? )
    """,
    re.VERBOSE,
)
# Thousands come in groups of three, with one kind of separator. In India, all but the last group have two digits.
_WITH_POINT = re.compile(
    r"(?P<whole>\d*|[1-9]\d{0,2}([,' ])(\d{3}\2)*\d{3}|[1-9]\d?(,\d\d)+,\d{3})(\.(?P<fraction>\d+))?"
)
_WITH_COMMA = re.compile(r"(?P<whole>\d*|[1-9]\d{0,2}([.' ])(\d{3}\2)*\d{3})(,(?P<fraction>\d+))?")
# A program that prints a float with an exponent writes a point or a sign. 1938e765 and 12e45 are hexadecimal ids.
_PRINTED_FLOAT = re.compile(r"-?\d+(\.\d*[eE][-+]?|[eE][-+])\d{1,3}", re.ASCII)
_ROUNDED_BY_SPREADSHEET = re.compile(r"\d\.\d{5}E\+[1-9]\d")
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+([eE][-+]?\d{1,3})?", re.ASCII)


def readings(text: str) -> tuple[float | None, float | None]:
    """Return a cell's number if its decimal mark is a point, and if it is a comma. None means that it is none."""
    text = text.translate(_TO_ASCII).strip()
    is_in_brackets = text.startswith("(") and text.endswith(")")  # as accountants write a negative amount
    match = _WRITTEN.fullmatch(text[1:-1] if is_in_brackets else text) if len(text) <= _MAX_CHARACTERS else None
    if match is None:
        return None, None
    minus_signs = is_in_brackets + (match["before"] + match["after"]).count("-")
    if minus_signs > 1:
        return None, None
    divisor = (-1 if minus_signs else 1) * (100 if "%" in match["after"] else 1)

    def number(form: re.Pattern[str]) -> float | None:
        parts = form.fullmatch(match["digits"])
        if parts is None:
            return None
        whole = re.sub(r"\D", "", parts["whole"])
        return float(f"{whole}.{parts['fraction'] or 0}{match['exponent'] or ''}") / divisor

    return number(_WITH_POINT), number(_WITH_COMMA)


def read_number(text: str, mark: Mark) -> float | None:
    """Return the number in a cell such as $1,204.50, (3.5) or 12 %. None if there is none, or if it could be two."""
    with_point, with_comma = readings(text)
    if mark is Mark.POINT:
        return with_point
    if mark is Mark.COMMA:
        return with_comma
    if with_point is None or with_comma is None or with_point == with_comma:
        return with_comma if with_point is None else with_point
    if mark is Mark.UNKNOWN:
        return with_point if "." in text else None
    return with_comma if "," in text else None


def is_ambiguous(text: str) -> bool:
    """Whether a cell's number depends on the decimal mark, as that of 1,234 does."""
    with_point, with_comma = readings(text)
    return with_point is not None and with_comma is not None and with_point != with_comma


def has_unit(text: str) -> bool:
    """Whether a number has a currency or a percent sign."""
    return re.search(f"{_CURRENCY}|%", text) is not None


def spelled_in_full(text: str, mark: Mark) -> str | None:
    """Return a printed float without exponent and decimal comma, or None if it has lost digits. Other text stays."""
    if mark.is_comma and _DECIMAL_COMMA.fullmatch(text):
        text = text.replace(",", ".")
    if not _PRINTED_FLOAT.fullmatch(text):
        return text
    number = Decimal(text)
    if abs(number) > MAX_EXACT_FLOAT64 or _ROUNDED_BY_SPREADSHEET.fullmatch(text):
        return None
    return format(number.normalize(), "f")
