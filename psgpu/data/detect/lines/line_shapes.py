"""Which format the first lines of a text look like."""

import contextlib
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Literal

from psgpu.config.sections import FormatName
from psgpu.data.detect.lines.first_lines import BinaryData
from psgpu.data.formats.lines import criteo, fields, pairs
from psgpu.errors import InputError
from psgpu.system.decoding import is_utf8

# "numbers" and "texts" are pairs with those on both sides, which do not say which side is the slot.
_Shape = Literal["libffm", "libsvm", "slot-value", "feasign-slot", "numbers", "texts"]
_NAMED_SHAPES: tuple[FormatName, ...] = ("libffm", "libsvm", "slot-value", "feasign-slot")
_WITH_COMMENTS = ("libsvm", *fields.NAMES)

_JUDGED_LINES = 100
_JUDGED_BYTES = 1 << 21  # no further line is read after so many
_MOST_LINES = 20_000  # with the comments and the labels that stand alone
_JUDGED_TOKENS = 500  # of a line
_HEAD_BYTES = 1 << 16  # of a line

_PAIR = re.compile(rb"[^:,;]+:[^:,;]+")
_TRIPLE = re.compile(rb"[^:,;]+:-?\d+:[^:,;]+|qid:[^:,;]+")
_NUMBER = re.compile(rb"[-+\d.eE]+")
_NOT_FINITE = re.compile(rb"[-+]?(nan|inf|infinity)|na|n/a|null|none|\?", re.IGNORECASE)
_BINARY_LABEL = re.compile(rb"[-+]?[01](\.\d*)?")
_NUMBERS_OR_NOTHING = re.compile(rb"[\d\s.+-]*")
_FRACTION = re.compile(rb"\s*[-+]?\d*\.\d*[1-9]\d*\s*")
_COLUMN_NUMBER = re.compile(rb"\d{1,9}")
_MULTISLOT_COUNT = re.compile(rb"\d+ ")
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0e-\x19\x1b-\x1f]")  # not white space, nor the mark that ends DOS text
# A label, perhaps an importance, a base and a tag, and then a bar; or without a label, a namespace and a feature.
_VOWPAL_WABBIT = re.compile(rb"\s*[-+]?[\d.]+( +[-+\d.eE]+){0,2} +[^\s|,;]*\|[^|]*[^\s|]|\|\w+ +[^\s|]")


def format_of_lines(
    lines: Iterator[bytes], path: str, earlier: FormatName | None, has_id: bool, labels: Collection[bytes]
) -> FormatName:
    """Return a line format, or "csv" for all else. `path` is for messages, and `labels` are names that a header has.

    A table's rows may look like anything, so the first line that says something must not be a header. After that,
    most lines decide.
    """
    try:
        first = next(lines)[:_HEAD_BYTES]
    except BinaryData:
        return "csv"
    if first.lstrip().startswith((b'{"', b'[{"')):
        raise InputError(f"{path}: this is JSON, which is not read. Save it as Parquet or CSV.")
    if criteo_delimiter(first, earlier, labels):
        return "criteo"
    if _CONTROL_CHARACTER.search(first):
        return "csv"

    judged = _telling_lines(itertools.chain([first], lines), has_id)
    if not judged:
        return earlier if earlier in (*_WITH_COMMENTS, "multislot") else "csv"
    if _is_commented_header(first, judged[0]):
        return "csv"
    if _is_vowpal_wabbit(judged):
        raise InputError(
            f"{path}: these are Vowpal Wabbit's lines, which are not read. Save them as CSV or Parquet, with a column "
            "for each namespace. If this is a table without a header, give --delimiter and --columns."
        )
    if _is_criteo_after_a_bad_line(judged, earlier, labels):
        return "criteo"
    if earlier in pairs.NAMES:
        judged = [_without_empty_labels(line, labels) for line in judged]
    if name := _format_of_tokens(judged, path, earlier, has_id):
        return name
    if earlier == "multislot" and _MULTISLOT_COUNT.match(first):
        return "multislot"
    return "csv"


def criteo_delimiter(line: bytes, earlier: FormatName | None, labels: Collection[bytes]) -> str | None:
    """Return the tab or the comma if the line is one of Criteo's. Only for a model of such data may it lack a label."""
    cells = criteo_cells(line)
    has_label = len(cells) == len(criteo.SLOTS)
    if not has_label and not (earlier == "criteo" and len(cells) == len(criteo.UNLABELLED_SLOTS)):
        return None
    needs_good_label = has_label and earlier != "criteo"
    first_number = 1 if has_label and not needs_good_label else 0
    if not _NUMBERS_OR_NOTHING.fullmatch(b"".join(cells[first_number : len(criteo.INTEGER_SLOTS)])):
        return None
    if b"\t" in line:
        return "\t"

    categories = cells[-len(criteo.CATEGORY_SLOTS) :]
    if _is_header(cells, labels) or any(map(_FRACTION.fullmatch, categories)):  # many a table has forty numbers
        return None
    return "," if not needs_good_label or _BINARY_LABEL.fullmatch(cells[0].strip()) else None


def criteo_cells(line: bytes) -> list[bytes]:
    """Split the line as Criteo's parser does, into at most one cell too many."""
    return line.split(b"\t" if b"\t" in line else b",", len(criteo.SLOTS))


def _is_header(cells: Sequence[bytes], labels: Collection[bytes]) -> bool:
    """Whether cells that are mostly numbers name the label, or count up as the names that pandas gives to columns."""
    if any(cell.strip().lower() in labels for cell in cells):
        return True
    numbers = [int(cell) for cell in cells[1:-1] if _COLUMN_NUMBER.fullmatch(cell)]
    return len(numbers) == len(cells) - 2 and all(after == before + 1 for before, after in itertools.pairwise(numbers))


def _telling_lines(lines: Iterator[bytes], has_id: bool) -> list[bytes]:
    """Return the starts of the first lines that are neither a comment nor a label alone."""
    telling: list[bytes] = []
    size = 0
    with contextlib.suppress(BinaryData):  # the files of a table may be of several kinds
        for line in itertools.islice(lines, _MOST_LINES):
            head = line if len(line) <= _HEAD_BYTES else line[:_HEAD_BYTES].rpartition(b" ")[0]
            tokens = _tokens(head, has_id)
            is_comment = head.lstrip().startswith(b"#")
            is_label = len(tokens) == 1 and _NUMBER.fullmatch(tokens[0])
            if not is_comment and not is_label:
                telling.append(head)
            size += len(line)
            if len(telling) == _JUDGED_LINES or size > _JUDGED_BYTES:
                break
    return telling


def _tokens(line: bytes, has_id: bool) -> list[bytes]:
    tokens = line.split(maxsplit=_JUDGED_TOKENS)[:_JUDGED_TOKENS]
    tokens = tokens[1:] if has_id else tokens
    return list(itertools.takewhile(lambda token: not token.startswith(b"#"), tokens))


def _without_empty_labels(line: bytes, labels: Collection[bytes]) -> bytes:
    """Data to predict on may have `click:` in every line."""
    empty = {token for label in labels for token in (label + b":", b":" + label)}
    return b" ".join(token for token in line.split(b" ") if token.lower() not in empty)


def _is_commented_header(first: bytes, row: bytes) -> bool:
    """NumPy writes a header as a comment."""
    return first.startswith(b"#") and first.count(b"\t") == row.count(b"\t") > 0


def _is_vowpal_wabbit(lines: Sequence[bytes]) -> bool:
    matches = [bool(_VOWPAL_WABBIT.match(line)) and not line.rstrip().endswith(b"|") for line in lines]
    return matches[0] and _most(matches)


def _is_criteo_after_a_bad_line(lines: Sequence[bytes], earlier: FormatName | None, labels: Collection[bytes]) -> bool:
    """Most of a bad line's first cells are still numbers, unlike a header's or a title's."""
    cells = criteo_cells(lines[0])
    are_numbers = [bool(_NUMBERS_OR_NOTHING.fullmatch(cell)) for cell in cells[: len(criteo.INTEGER_SLOTS)]]
    if len(lines) < 2 or earlier not in (None, "criteo") or not _most(are_numbers) or _is_header(cells, labels):
        return False
    matches = [bool(criteo_delimiter(line, earlier, labels)) for line in lines[1:]]
    return matches[0] and _most(matches)


def _most(truths: Sequence[bool]) -> bool:
    """Whether at least half are true."""
    return 2 * sum(truths) >= len(truths)


def _format_of_tokens(lines: Sequence[bytes], path: str, earlier: FormatName | None, has_id: bool) -> FormatName | None:
    """Return the format of tokens with colons that the lines have, or None."""
    shapes = [_shape(_tokens(line, has_id)) for line in lines]
    most_have_one = _most([shape is not None for shape in shapes])
    counts = Counter(shapes)
    if earlier in (*pairs.NAMES, *fields.NAMES) and most_have_one:
        has_triples = counts["libffm"] > len(shapes) - counts[None] - counts["libffm"]
        if has_triples == (earlier == "libffm"):
            return earlier

    begins_with_label = shapes[0] in ("libsvm", "libffm")
    has_typed_header = shapes[0] == "texts" and shapes[1:2] != ["texts"] and b"\t" in lines[0]  # as RecBole writes
    if shapes[0] is None or has_typed_header or not (most_have_one or begins_with_label):
        return None
    usual = max(_NAMED_SHAPES, key=lambda name: sum(shape == name for shape in shapes))
    usual_count = sum(shape == usual for shape in shapes)
    if counts["texts"] > usual_count:
        if shapes[1:2] == [None] or not is_utf8(lines[0]):
            return None
        raise InputError(
            f"{path}: both sides of its colons hold text. Keys must be integers here; text values need CSV. "
            "If this is a table, give --format csv."
        )
    if usual_count:
        return usual
    example = _tokens(lines[0], has_id)[-1].decode(errors="replace")[:60]
    raise InputError(
        f"{path}: {example!r} could be slot:value or feasign:slot. Give --format slot-value, feasign-slot or libsvm."
    )


def _shape(tokens: Sequence[bytes]) -> _Shape | None:
    """Tell the formats of pairs apart by the side of the colon that has names, not numbers."""
    has_bare_token = bool(tokens) and b":" not in tokens[0]
    has_label = has_bare_token and bool(_NUMBER.fullmatch(tokens[0]) or _NOT_FINITE.fullmatch(tokens[0]))
    features = tokens[1:] if has_bare_token else tokens
    if not features:
        return None
    if not all(_PAIR.fullmatch(token) for token in features):
        is_libffm = (has_label or not has_bare_token) and all(_TRIPLE.fullmatch(token) for token in features)
        return "libffm" if is_libffm else None

    sides = [token.split(b":") for token in features if not token.startswith(b"qid:")]
    rights = [right for _, right in sides if not (has_label and _NOT_FINITE.fullmatch(right))]
    names_on_left = any(not _NUMBER.fullmatch(left) for left, _ in sides)
    names_on_right = any(not _NUMBER.fullmatch(right) for right in rights)
    if names_on_left and names_on_right:
        return "texts"
    if names_on_left:
        return "slot-value"
    if names_on_right:
        return "feasign-slot"
    return "libsvm" if _BINARY_LABEL.fullmatch(tokens[0]) else "numbers"
