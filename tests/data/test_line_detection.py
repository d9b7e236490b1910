"""Which line format the first lines show, which slots the first rows show, and the limit of slots."""

import re
import tracemalloc
from collections import defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from psgpu import InputError, JobConfig
from psgpu.config.paddle import data_feed
from psgpu.config.paddle.data_feed import parse_feed
from psgpu.data.detect.file_format import format_name, line_format
from psgpu.data.detect.lines.token_survey import survey
from psgpu.data.first_samples import SAMPLED_ROWS
from psgpu.data.paths import find_files
from psgpu.schema import MAX_SLOTS
from tests.data import plain_reading
from tests.data.fuzzing import damaged, guarded
from tests.data.reading import data_source, read

CRITEO = ["1", *["3"] * 12, "", *["0a1b2c3d"] * 25, ""]
WITH_TABS = "\t".join(CRITEO) + "\n"
WITH_COMMAS = ",".join(CRITEO) + "\n"


def files_of(directory, *contents):
    paths = [directory / f"f{number}" for number in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return find_files([str(path) for path in paths])


def detected(directory, *contents, earlier=None, **options):
    config = JobConfig(train="t", output="o", **options)
    return format_name(config, files_of(directory, *contents), earlier, has_ins_id=False)


@pytest.mark.parametrize(
    ("contents", "expected"),
    [
        (["# day one\n" * 200 + "1 3:1\n"], "libsvm"),
        (["0\n", "", "1 4:1 5:1\n"], "libsvm"),
        (["1 3:1 7:nan\n0 4:1 7:0.2\n"], "libsvm"),
        (["1 3:1 7:x\n0 4:1\n0 5:1\n"], "libsvm"),
        (["4 3:1\n1 4:1\n"], "libsvm"),
        (["1:1 2:5\nclick:1 2:5\n"], "slot-value"),
        (["1 0:4:1 1:9:0.5\n"], "libffm"),
        (["user_id:token\tlabel:float\nu1\t1\n"], "csv"),
        (["user_id:token\tlabel:float\n"], "csv"),
        (["user_id:token label:float\nu1 1\n"], "csv"),
        (["label\ttime\n" + "1\t12:30\n" * 3], "csv"),
        (["#label\ttime\n" + "1\t12:30\n" * 3], "csv"),
        (["Exported 12:30\nlabel,a\n1,b\n"], "csv"),
        (["label | a\n1 | b\n0 | c\n"], "csv"),
        (["label,a\n1,b\n", b"\0\0\0"], "csv"),
        ([b"\x80\x04 a:1\n"], "csv"),
        ([b"\x93\xa1 \xfe:\x80\n"], "csv"),
        ([b"\x00\x01 a:1\n"], "csv"),
        ([WITH_COMMAS], "criteo"),
        ([WITH_COMMAS.replace(",3,", ",NA,", 1) + WITH_COMMAS], "criteo"),
        (["label" + ",x" * 39 + "\n" + WITH_COMMAS * 2], "csv"),
        ([WITH_TABS[:40] + "\n" + WITH_TABS * 2], "criteo"),
        ([",".join(map(str, range(40))) + "\n" + WITH_COMMAS * 2], "csv"),
        ([",".join(["1"] * 39 + ["label"]) + "\n" + WITH_COMMAS * 2], "csv"),
        ([",".join(["1"] + ["0.25"] * 39)], "csv"),
    ],
)
def test_the_format_is_judged_from_several_lines(tmp_path, contents, expected):
    assert detected(tmp_path, *contents) == expected


@pytest.mark.parametrize(
    ("text", "earlier", "expected"),
    [
        ("3:1\n4:1 5:1\n", "libsvm", "libsvm"),
        ("# nothing\n1\n", "libffm", "libffm"),
        ("1 3:1\n", "libsvm-positions", "libsvm-positions"),
        ("1 0:3:1\n", "libsvm", "libffm"),
        ("features\n3\n", "libsvm", "csv"),
        (WITH_COMMAS[2:], "criteo", "criteo"),
        (WITH_COMMAS[1:], "criteo", "criteo"),
        ("?" + WITH_TABS[1:], "criteo", "criteo"),
        ("? 0:3:1\n", "libffm", "libffm"),
        ("click: a:3\n", "slot-value", "slot-value"),
    ],
)
def test_the_checkpoint_decides_where_the_lines_cannot(tmp_path, text, earlier, expected):
    assert detected(tmp_path, text, earlier=earlier) == expected


@pytest.mark.parametrize("text", ["1 |u a |i c\n-1 |u b\n", "1 2.0 'tag|f a:0.5\n", "0 | a:1 b:2\n", "|u a |i c\n"])
def test_vowpal_wabbit_is_refused_by_name(tmp_path, text):
    with pytest.raises(InputError, match="Vowpal Wabbit"):
        detected(tmp_path, text)


@pytest.mark.parametrize(
    "option", [{"delimiter": ";"}, {"quote": "none"}, {"escape": "none"}, {"decimal": "comma"}, {"columns": "a,b"}]
)
def test_the_options_of_a_dialect_mean_a_table(tmp_path, option):
    assert detected(tmp_path, "1 3:1\n", **option) == detected(tmp_path, WITH_TABS, **option) == "csv"
    for format, text in {"libsvm": "1 3:1\n", "criteo": WITH_TABS}.items():
        with pytest.raises(InputError, match=f"--{next(iter(option))} is for text tables"):
            read(tmp_path, text, format=format, **option)


def test_positive_is_refused_for_lines(tmp_path):
    with pytest.raises(InputError, match="--positive is for tables"):
        read(tmp_path, "1 3:1\n", positive="1")


def test_criteo_with_commas_is_read_as_with_tabs(tmp_path):
    expected = read(tmp_path, WITH_TABS * 2, delimiter="\t")
    for options in ({}, {"format": "criteo"}, {"delimiter": ","}):
        found = read(tmp_path, WITH_COMMAS + "," * 39, WITH_TABS, **options)
        assert (found.keys, found.samples.values.tolist()) == (expected.keys, expected.samples.values.tolist())
    with pytest.raises(InputError, match="f0:1: the line has quotes"):
        read(tmp_path, WITH_COMMAS.replace("0a1b2c3d", '"0a1b2c3d"'))


def test_slots_come_from_the_sampled_rows_of_all_files(tmp_path):
    first = "click:1 a:5\n\n" * (SAMPLED_ROWS - 1)
    found = read(tmp_path, first, "click:0 b:5 x:0.5 x:1\nclick:0 c:5\n")
    assert (found.schema.sparse, found.schema.dense_dim, found.parser.unknown) == (("a", "b"), 2, {"c"})


def test_one_odd_line_sets_no_width_and_makes_no_slot_dense(tmp_path):
    good = "click:1 a:5 b:5 x:0.5 y:0\n" * 200
    found = read(tmp_path, f"click:1 x:1 x:2\n{good}click:1 b:5.5\nclick:1 y:0.5\n", max_bad_lines=2)
    assert [fault.line for fault in found.bad] == [1, 202]
    assert (found.schema.sparse, found.schema.dense) == (("a", "b"), ("x", "y"))


def test_floats_of_varying_width_are_left_out_unless_they_are_named(tmp_path, caplog):
    text = "".join(f"click:{row % 2} a:5{' v:0.5' * (row % 4)}\n" for row in range(40))
    assert read(tmp_path, text).schema.dense == ()
    assert "different lengths: v" in caplog.text
    with pytest.raises(InputError, match='slot "v" has . values'):
        read(tmp_path, text, dense="v")


@pytest.mark.parametrize("text", ["1 3:1 6:1\n", "1 3:1:1 6:1:1\n", "click:1 3:5 6:1\n"])
def test_a_dense_slot_that_the_rows_lack_is_named(tmp_path, caplog, text):
    read(tmp_path, text, dense="6,7")
    (warning,) = caplog.messages
    assert "dense slots are in none" in warning and warning.endswith(": 7")


@pytest.mark.parametrize("token", ["3:1", "0:3:1"])
def test_qid_is_marked_as_empty_unless_it_is_seen(tmp_path, token):
    for qid in ("", "qid:4"):
        slot = data_source(tmp_path, f"1 {qid} {token}\n").format.slots[-1]
        assert (slot.name, slot.empty) == ("qid", not qid)


@pytest.mark.parametrize("exclude", ["40,41", "4[01]", "40..41"])
@pytest.mark.parametrize("dense", [None, "42"])
def test_an_excluded_index_of_libsvm_is_neither_a_key_nor_a_number(tmp_path, exclude, dense):
    found = read(tmp_path, "1 3:1 40:1 41:0.85 42:0.5\n", exclude=exclude, dense=dense)
    assert (found.keys, found.schema.dense) == ([[3]], ("42",))


def test_globs_find_the_indexes_of_libsvm_whatever_their_values(tmp_path):
    assert read(tmp_path, "1 3:1 10:1 11:0.5\n", dense="1?").schema.dense == ("10", "11")


def test_data_to_predict_on_keeps_the_models_widths_and_an_empty_label(tmp_path, caplog):
    earlier = read(tmp_path, "click:1 a:5 x:0.5 x:1\n").schema
    config = JobConfig(train="t", output="o", dense="x", sparse="a", label="click")
    format = line_format("slot-value", config, None, files_of(tmp_path, "click: a:5 b:6\n"), False, earlier)
    assert [(slot.name, slot.width) for slot in format.slots] == [("a", 1), ("b", 1), ("click", 0), ("x", 2)]
    assert "none of the first 1 rows, and are 0 where absent: x" in caplog.text


@pytest.mark.parametrize(
    ("format", "token", "way_out"),
    [
        ("slot-value", "s{}:1", "--sparse"),
        ("libsvm", "{}:0.5", "--key-weights"),
        ("libffm", "{}:1:1", "--sparse"),
        ("libsvm-positions", "{}:1", "--format libsvm"),
    ],
)
def test_too_many_slots_are_refused_without_listing_them(tmp_path, format, token, way_out):
    read(tmp_path, "click:1 a:5\n")  # loads the kernel
    text = " ".join(map(token.format, range(200_000))).encode()
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=f"more than 10,000 .*{way_out}"):
            read(tmp_path, text, format=format)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 16 << 20  # a name and a count for each slot take twice that


def test_named_slots_are_read_from_among_too_many(tmp_path):
    line = " ".join(f"s{number}:{number}" for number in range(2 * MAX_SLOTS)) + " x:0.5 x:1 click:1\n"
    found = read(tmp_path, line, sparse="s7,s19999", dense="x")
    assert (found.keys, found.samples.values.tolist()) == ([[7, 19999]], [[1, 1, 1, 0.5, 1]])


def test_a_feed_with_too_many_slots_is_refused_before_it_is_parsed(monkeypatch):
    def feed(count, prefix=""):
        slots = "".join(f'{prefix}slots {{ name: "s{number}" type: "uint64" }}\n' for number in range(count))
        return f'name: "feed" multi_slot_desc {{ {slots} slots {{ name: "click" type: "uint64" }} }}'

    assert len(parse_feed(feed(2 * MAX_SLOTS, prefix="# "), "feed", allow_command=False).slots) == 1
    monkeypatch.delattr(data_feed, "parse_message")
    with pytest.raises(InputError, match="more than 10,000 slots, the limit"):
        parse_feed(feed(MAX_SLOTS), "feed", allow_command=False)


def plain_survey(name, text):
    """Return for each slot whether each of its values is a float."""

    def is_float(value):
        try:
            return plain_reading.number(value) not in (0, 1)
        except ValueError:
            return False

    slots = defaultdict(list)
    for line in text.split(b"\n"):
        tokens = plain_reading.tokens_of(line)
        if name.startswith("lib"):
            tokens = [token for token in plain_reading.uncommented(tokens) if not token.startswith(b"qid:")]
        matches = filter(None, (re.fullmatch(rb"([^:]+):(.+)", token) for token in tokens))
        for position, (left, right) in enumerate((match.groups() for match in matches), 1):
            if name == "slot-value":
                slots[left].append(b"." in right)
            elif name == "feasign-slot":
                slots[right].append(b"." in left)
            elif name == "libsvm-positions":
                slots[b"%d" % position].append(is_float(right))
            elif name == "libffm" and b":" in right:
                slots[left].append(is_float(right.partition(b":")[2]))
            elif name == "libsvm" and is_float(right):
                slots[left].append(True)
    return {slot.decode(errors="replace"): floats for slot, floats in slots.items()}


@pytest.mark.parametrize("name", ["slot-value", "feasign-slot", "libsvm", "libsvm-positions", "libffm"])
@settings(max_examples=40)
@given(text=damaged(st.just(b"1 qid:2 3:1 4:0.5 4:2 # 6:0.5\n\n0 0:5:1 1:5:0.5 1.5:a a:0\n")))
def test_the_survey_counts_what_a_plain_reading_counts(tmp_path_factory, name, text):
    text = b"0" * 64 + b"\n" + text  # a zero byte before here means binary data
    found = guarded(survey, name, files_of(tmp_path_factory.getbasetemp(), text), False)
    expected = {slot: (len(floats), sum(floats)) for slot, floats in plain_survey(name, text).items()}
    assert {slot: (tally.values, tally.floats) for slot, tally in found.slots.items()} == expected
