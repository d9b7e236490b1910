"""The kernels of the line formats against a plain reading, with guard pages behind their text and their buffers."""

import random
from collections.abc import Callable
from typing import NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from psgpu.config.slot import Slot
from psgpu.data.columns import Columns
from psgpu.data.formats.lines.criteo import Criteo
from psgpu.data.formats.lines.fields import Fields
from psgpu.data.formats.lines.line_parser import LineFormat
from psgpu.data.formats.lines.multislot import MultiSlot
from psgpu.data.formats.lines.pairs import Pairs
from psgpu.data.paths import find_files
from psgpu.data.samples import MAX_KEYS_IN_SLOT
from psgpu.native.number_text import PADDING
from tests.data import plain_reading
from tests.data.fuzzing import (
    PIECES,
    by_line,
    categories,
    columns_of,
    damaged,
    ending_in_newline,
    guarded,
    key_texts,
    label_texts,
    noise,
    number_texts,
    words,
)
from tests.guard_page import guarded_allocations, guarded_text, text_behind_guard

SLOTS = (
    Slot("click", holds_keys=True),
    Slot("a", holds_keys=True),
    Slot("old", holds_keys=True, used=False),
    Slot("x", holds_keys=False, width=2),
    Slot("b", holds_keys=True),
)
LIBSVM_SLOTS = (
    Slot("features", holds_keys=True),
    Slot("label", holds_keys=False),
    Slot("7", holds_keys=False),
    Slot("qid", holds_keys=True, used=False),
)
FIELD_SLOTS = (
    Slot("1", holds_keys=True),
    Slot("2", holds_keys=False),
    Slot("3", holds_keys=True),
    Slot("4", holds_keys=False),
    Slot("label", holds_keys=False),
    Slot("qid", holds_keys=True, used=False),
)
ANY_NUMBER_OF_BAD_LINES = 10**6

key_lists = st.lists(key_texts, max_size=3)
ids = words.map(lambda word: b"id" + word)


@st.composite
def spaced(draw, tokens):
    separator = draw(st.sampled_from([b" ", b" ", b"  ", b"\t"]))
    return draw(st.sampled_from([b"", b" "])) + separator.join(tokens)


@st.composite
def multislot_lines(draw, format):
    slots = [[draw(ids)] for _ in format.prefixes()]
    slots += [[draw(label_texts)], draw(key_lists), draw(st.lists(words, max_size=2))]
    slots += [[draw(number_texts), draw(number_texts)], draw(key_lists)]
    return draw(spaced([token for values in slots for token in (b"%d" % len(values), *values)]))


@st.composite
def criteo_lines(draw, format):
    """Most cells are empty or repeat a value, as drawing forty for each line is slow."""
    cells = [draw(label_texts)]
    cells += [draw(number_texts), b"", b" 7 ", draw(number_texts)] * 3 + [b"-3"]
    cells += [draw(categories), b"", draw(categories), b" a ", draw(categories)] * 5 + [draw(categories)]
    return draw(st.sampled_from([b"\t", b","])).join(cells)


@st.composite
def pairs_lines(draw, format):
    pairs = [(b"click", draw(label_texts))]
    pairs += draw(st.lists(st.tuples(st.sampled_from([b"a", b"b", b"old", b"unlisted"]), key_texts), max_size=6))
    if draw(st.booleans()):
        pairs += [(b"x", draw(number_texts)), (b"x", draw(number_texts))]
    if format.name == "feasign-slot":
        pairs = [(value, slot) for slot, value in pairs]
    tokens = [b":".join(pair) for pair in draw(st.permutations(pairs))]
    return draw(spaced([draw(ids) for _ in format.prefixes()] + tokens))


@st.composite
def libsvm_lines(draw, format):
    indexes = draw(st.lists(key_texts.filter(lambda index: index != b"7"), max_size=4))
    tokens = [index + draw(st.sampled_from([b":1", b":1.0", b":0"])) for index in indexes]
    tokens += draw(st.sampled_from([[], [b"qid:3"]]))
    tokens += [b"7:" + text for text in draw(st.lists(number_texts, max_size=1))]
    comment = draw(st.sampled_from([[], [b"#", b"note"], [b"#5:1"]]))
    return draw(spaced([draw(ids) for _ in format.prefixes()] + [draw(label_texts), *tokens, *comment]))


@st.composite
def fields_lines(draw, format):
    keys = st.tuples(key_texts, st.sampled_from([b"1", b"1", b"1.0", b"0"])).map(b":".join)
    tokens = [draw(keys), b"9:" + draw(number_texts), draw(keys), draw(key_texts) + b":" + draw(number_texts)]
    if format.name == "libffm":
        tokens = [b"%d:%s" % pair for pair in enumerate(tokens, 1)] + [b"1:" + draw(keys), b"77:" + draw(keys)]
        tokens = draw(st.permutations(tokens))[draw(st.integers(0, 3)) :]
    qid = draw(st.sampled_from([[], [b"qid:3"]]))
    comment = draw(st.sampled_from([[], [b"#", b"note"], [b"#5:1"]]))
    return draw(spaced([draw(ids) for _ in format.prefixes()] + [draw(label_texts), *qid, *tokens, *comment]))


class Case(NamedTuple):
    format: LineFormat
    columns: Columns
    texts: st.SearchStrategy  # valid ones
    read_line: Callable


def case(format, lines, read_line, **options):
    ended = st.tuples(lines(format), st.sampled_from([b"\n", b"\n", b" \r\n", b"\n\n"])).map(b"".join)
    texts = st.lists(ended, min_size=1, max_size=3).map(b"".join)
    return Case(format, columns_of(format, dense_transform="none", **options), texts, read_line)


def multislot(**prefixes):
    return case(MultiSlot("multislot", SLOTS, **prefixes), multislot_lines, plain_reading.multislot_line)


def fields(name, has_id):
    format = Fields(name, FIELD_SLOTS, has_id=has_id, only_indexes={"2": 9})
    return case(format, fields_lines, plain_reading.fields_line, raw_keys="3")


CASES = {
    "multislot": multislot(),
    "multislot, id and content": multislot(has_id=True, has_content=True),
    "multislot, id and log key": multislot(has_id=True, has_logkey=True),
    "criteo": case(Criteo(), criteo_lines, plain_reading.criteo_line, ins_id="C3"),
    "slot-value": case(Pairs("slot-value", SLOTS), pairs_lines, plain_reading.pairs_line),
    "feasign-slot, id": case(Pairs("feasign-slot", SLOTS, has_id=True), pairs_lines, plain_reading.pairs_line),
    "libsvm": case(Pairs("libsvm", LIBSVM_SLOTS), libsvm_lines, plain_reading.pairs_line),
    "libffm": fields("libffm", has_id=False),
    "libsvm-positions, id": fields("libsvm-positions", has_id=True),
}


def parse(case, text, most_bad=ANY_NUMBER_OF_BAD_LINES):
    """Parse with a guard page before the text, and then with one behind it and behind each buffer."""
    case.format.parser(case.columns, most_bad).parse(text_behind_guard(text, PADDING))
    with guarded_allocations():  # a new parser, as the first keeps its buffers
        return case.format.parser(case.columns, most_bad).parse(guarded_text(text, PADDING))


def check(case, text):
    """Assert that the parser and the plain reading agree on every line, and return the numbers of the bad ones."""
    samples = {}
    bad = []
    for number, line in enumerate(text.split(b"\n")[:-1], 1):
        try:
            if sample := case.read_line(case.format, case.columns, line):
                samples[number] = plain_reading.finished(sample, case.columns)
        except ValueError:
            bad.append(number)
    parsed = parse(case, text)
    assert by_line(parsed.samples) == samples
    assert [fault.line for fault in parsed.bad] == bad
    assert parsed.lines == text.count(b"\n")
    return bad


@pytest.mark.parametrize("name", CASES)
@settings(max_examples=25)
@given(data=st.data())
def test_valid_lines_give_what_was_written(name, data):
    assert check(CASES[name], data.draw(CASES[name].texts)) == []


@pytest.mark.parametrize("name", CASES)
@settings(max_examples=60)
@given(data=st.data())
def test_a_damaged_line_is_read_plainly_or_named_as_bad(name, data):
    text = ending_in_newline(data.draw(damaged(CASES[name].texts)))
    bad = check(CASES[name], text)
    first_bad = parse(CASES[name], text, most_bad=0).bad[:1]
    assert [fault.line for fault in first_bad] == bad[:1]


@pytest.mark.parametrize("name", CASES)
@settings(max_examples=25)
@given(text=noise)
def test_arbitrary_bytes_are_read_plainly_or_named_as_bad(name, text):
    check(CASES[name], ending_in_newline(text))


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("multislot", b"1 0 0 0 2 0 0 0\n"),
        ("multislot", b"1 0 500" + b" 1" * 500 + b" 0 2 0 0 0\n"),
        ("criteo", b"0" + b"\t" * 39 + b"\n"),
        ("criteo", b"0" + b"\t" * 13 + b"\ta" * 26 + b"\n"),
        ("slot-value", b"click:0" + b" a:1" * 500 + b"\n"),
        ("libsvm", b"0\n"),
        ("libffm", b"0\n"),
        ("libffm", b"0" + b" 1:1:1" * 500 + b"\n"),
    ],
)
def test_the_shortest_samples_and_keys_fit_the_buffers(name, line):
    assert check(CASES[name], line * 50) == []
    assert check(CASES[name], line * 50 + b"x\n") == [51]


@pytest.mark.parametrize("name", ["multislot", "slot-value", "libffm"])
def test_a_slot_may_have_keys_up_to_the_limit(name):
    def line(count):
        if name == "multislot":
            return b"1 0 %d" % count + b" 5" * count + b" 0 2 0 0 0\n"
        if name == "libffm":
            return b"0" + b" 1:5:1" * count + b"\n"
        return b"click:0" + b" a:5" * count + b"\n"

    parsed = parse(CASES[name], line(MAX_KEYS_IN_SLOT) + line(MAX_KEYS_IN_SLOT + 1))
    assert parsed.samples.sizes.tolist() == [[MAX_KEYS_IN_SLOT, 0]]
    [fault] = parsed.bad
    assert fault.line == 2 and "limit" in str(fault) and "--max-bad-lines" in str(fault)


# Lines long enough for the readers of several numbers at once. Hypothesis is too slow to draw many of them.

RUN_SLOTS = (
    Slot("click", holds_keys=True),
    *(Slot(f"a{number}", holds_keys=True) for number in range(70)),
    Slot("x", holds_keys=False, width=8),
    Slot("old", holds_keys=True, used=False),
    Slot("y", holds_keys=False, width=67),
    *(Slot(f"b{number}", holds_keys=True) for number in range(9)),
)
RUNS = case(MultiSlot("multislot", RUN_SLOTS), multislot_lines, plain_reading.multislot_line)
ODD_KEYS = [b"0", b"000", b"-5", b"%d" % (2**64 - 1), b"0" * 30 + b"7", b" 12", b"\t3"]
ODD_NUMBERS = [b"1e3", b"+2", b"0.123456789", b"-.5", b"7.", b"-0", b" 4"]


def random_key(rng, odd_share):
    return rng.choice(ODD_KEYS) if rng.random() < odd_share else b"%d" % rng.getrandbits(rng.randint(1, 64))


def random_number(rng, odd_share):
    if rng.random() < odd_share:
        return rng.choice(ODD_NUMBERS)
    return b"%.*f" % (rng.randrange(5), rng.uniform(-1, 1) * 10 ** rng.randrange(3))


def line_with_runs(rng, odd_share):
    slots = [[rng.choice([b"0", b"1", b"-1"])]]
    for slot in RUN_SLOTS[1:]:
        if slot.holds_keys:
            count = rng.choice([0, 2, 8, 9, 64, 65]) if rng.random() < odd_share / 2 else 1
            slots.append([random_key(rng, odd_share) for _ in range(count)])
        else:
            slots.append([random_number(rng, odd_share) for _ in range(slot.width)])
    return b" ".join(token for values in slots for token in (b"%d" % len(values), *values))


# Several have eight bytes, like the ordinary ones, but are hashed in another spelling.
ODD_CATEGORIES = [b"12345.00", b" 1234567", b"1234567\r", b"  TRUE  ", b"a.b-c,d!", b"abcdefg", b"abcdefghi", b" "]


def criteo_line_of_words(rng, odd_share):
    def category():
        if rng.random() < odd_share:
            return rng.choice(ODD_CATEGORIES)
        return rng.choice([b"%08x" % rng.getrandbits(32), bytes(rng.choices(range(ord("/"), 256), k=8))])

    cells = [random_number(rng, odd_share) for _ in range(13)] + [category() for _ in range(26)]
    return b"\t".join([rng.choice([b"0", b"1", b"-1"])] + [cell if rng.random() < 0.8 else b"" for cell in cells])


def criteo_line_with_commas(rng, odd_share):
    return criteo_line_of_words(rng, odd_share).replace(b",", b";").replace(b"\t", b",")


def criteo_runs(**options):
    return case(Criteo(), criteo_lines, plain_reading.criteo_line, **options), criteo_line_of_words


LONG_LINES = {
    "multislot": (RUNS, line_with_runs),
    "criteo": criteo_runs(),
    "criteo, commas": (criteo_runs()[0], criteo_line_with_commas),
    "criteo, runs cut short": criteo_runs(ins_id="C10", dense=[f"I{number}" for number in (*range(3, 13), 2, 1)]),
}


def with_one_fault(rng, line):
    start = rng.randrange(len(line))
    return rng.choice([line[:start], line[:start] + rng.choice(PIECES) + line[start + rng.randrange(2) :]])


@pytest.mark.parametrize("name", LONG_LINES)
@pytest.mark.parametrize("odd_share", [0, 0.03, 0.3])
def test_long_lines_are_read_plainly_whether_or_not_their_values_are_ordinary(name, odd_share):
    case, draw_line = LONG_LINES[name]
    rng = random.Random(0)
    lines = [draw_line(rng, odd_share) + rng.choice([b"", b"", b" ", b"\r"]) for _ in range(120)]
    assert check(case, b"\n".join(lines[:40]) + b"\n") == []
    bad = check(case, b"".join(with_one_fault(rng, line) + b"\n" for line in lines))
    assert 40 < len(bad) < 140


@pytest.mark.parametrize(
    ("token", "text", "message"),
    [
        (2 + 2 * 9 + 1, b"12x", "slot \"a9\" holds '12x', which is not a 64-bit key"),
        (2 + 2 * 69 + 1, b"%d" % 2**64, f"slot \"a69\" holds '{2**64}', which is not a 64-bit key"),
        (2 + 2 * 5, b"1x", "slot \"a5\" must begin with a count, not '1x'"),
        (2 + 2 * 70 + 8, b"1.2.3", "slot \"x\" holds '1.2.3', which is not a finite float32"),
    ],
)
def test_a_fault_within_a_run_is_named_by_its_own_slot(token, text, message):
    line = line_with_runs(random.Random(0), odd_share=0)
    tokens = line.split()
    tokens[token] = text
    [fault] = parse(RUNS, line + b"\n" + b" ".join(tokens) + b"\n").bad
    assert fault.line == 2 and str(fault).startswith(message)


def test_an_empty_first_cell_is_read_without_looking_before_the_text():
    assert check(CASES["criteo"], b"\t1" * 39 + b"\n") == [1]


def test_samples_outlive_the_parsers_next_block(tmp_path):
    case = CASES["multislot, id and content"]
    parser = case.format.parser(case.columns)
    blocks = []
    for name, text in {"first": "1 a 1 b 1 1 1 5 0 2 3 4 1 6\n", "second": "1 c 1 d 1 0 1 7 0 2 1 2 1 8\n"}.items():
        (tmp_path / name).write_text(text)
        [file] = find_files([tmp_path / name])
        blocks += parser.read(file, 0, file.size)
    first = {"values": [1, 1, 1, 3, 4], "keys": [[5], [6]], "id": b"a", "content": b"b"}
    assert by_line(blocks[0].samples) == {1: first}


def test_unlisted_slots_are_noted_until_their_buffer_is_full():
    case = CASES["slot-value"]
    parser = case.format.parser(case.columns)
    text = b"".join(b"click:1 new%d:1 new0:1 a:5\n" % number for number in range(5000))
    assert len(guarded(parser.parse, guarded_text(text, PADDING)).samples) == 5000
    assert parser.unknown == {f"new{number}" for number in range(4096)}
