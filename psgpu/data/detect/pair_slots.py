"""The slots of a format of `a:b` tokens, from its first lines and from the options."""

import fnmatch
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from psgpu.config.job import JobOptions
from psgpu.config.paddle.data_feed import Slot
from psgpu.config.sections import FormatName
from psgpu.data.detect.names import spelled_out
from psgpu.data.formats.pairs import Pairs
from psgpu.data.paths import natural_order

_ZERO_OR_ONE = re.compile(r"[01](\.0*)?")


class _Survey(NamedTuple):
    """What the first lines show."""

    widths: Counter[str]  # for each slot, the most values that it has in one line
    with_floats: set[str]  # the slots with a value that cannot give a key
    has_bare_label: bool  # some line begins with a token that has no colon


def discover_pairs(name: FormatName, lines: Sequence[bytes], config: JobOptions) -> Pairs:
    """Return the format with the slots that these lines have and those that the options name."""
    survey = _survey(name, lines, config.parse_ins_id)
    dense = set(spelled_out(config.dense or ()))
    for pattern in config.dense or ():
        dense.update(fnmatch.filter(survey.widths, pattern))

    if name == "libsvm":
        if config.dense is None:
            dense = survey.with_floats - {"qid"}
        slots = _libsvm_slots(dense, survey.has_bare_label)
    else:
        sparse = set(spelled_out(config.sparse or ()))
        floats = (dense | survey.with_floats) - sparse
        slots = [
            Slot(slot, holds_keys=slot not in floats, width=survey.widths[slot])
            for slot in sorted({*survey.widths, *dense, *sparse}, key=natural_order)
        ]
    return Pairs(name, tuple(slots), has_id=config.parse_ins_id)


def _libsvm_slots(dense: set[str], has_label: bool) -> list[Slot]:
    slots = [Slot("features", holds_keys=True)]  # the parser puts the keys in the first slot
    if has_label:
        slots.append(Slot("label", holds_keys=False))
    slots += [Slot(index, holds_keys=False) for index in sorted(dense, key=natural_order)]
    slots.append(Slot("qid", holds_keys=True, used=False))
    return slots


def _survey(name: FormatName, lines: Sequence[bytes], has_id: bool) -> _Survey:
    widths = Counter[str]()
    with_floats: set[str] = set()
    has_bare_label = False
    for line in lines:
        tokens = _tokens(name, line, has_id)
        if tokens and ":" not in tokens[0]:
            has_bare_label = True
        pairs = [_slot_and_value(name, token) for token in tokens if ":" in token]
        widths |= Counter(slot for slot, _ in pairs)  # keeps the larger count
        with_floats.update(slot for slot, value in pairs if _is_float(name, value))
    return _Survey(widths, with_floats, has_bare_label)


def _tokens(name: FormatName, line: bytes, has_id: bool) -> list[str]:
    text = line.decode(errors="replace")
    if name == "libsvm":
        text, _, _ = text.partition("#")
    tokens = text.split()
    return tokens[1:] if has_id else tokens


def _slot_and_value(name: FormatName, token: str) -> tuple[str, str]:
    left, _, right = token.partition(":")
    return (right, left) if name == "feasign-slot" else (left, right)


def _is_float(name: FormatName, value: str) -> bool:
    if name == "libsvm":
        return not _ZERO_OR_ONE.fullmatch(value)
    return "." in value
