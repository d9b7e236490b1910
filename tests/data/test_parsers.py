"""MultiSlot and Criteo files, the choice of slots, and the order of files."""

import gzip

import numpy as np
import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

from psgpu import InputError
from psgpu.config.slot import Slot
from psgpu.data.first_samples import first_samples
from psgpu.data.formats.lines.criteo import Criteo
from psgpu.data.formats.lines.multislot import MultiSlot
from psgpu.data.paths import find_files
from psgpu.data.text_blocks import MAX_LINE_BYTES
from tests.data.fuzzing import columns_of, damaged, key_texts, number_texts, rows, schema_of

SLOTS = (
    Slot("click", True),
    Slot("a", True),
    Slot("old", True, used=False),
    Slot("x", False, width=2),
    Slot("b", True),
)
PLAIN = MultiSlot("multislot", SLOTS)


@pytest.fixture(scope="module")
def parse(tmp_path_factory):
    path = tmp_path_factory.mktemp("parsed") / "f"

    def parse(data, format=PLAIN):
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
        return first_samples(format.parser(columns_of(format)), find_files([str(path)]))

    return parse


def as_keys(texts):
    return [int(text) % 2**64 for text in texts if int(text) != 0]


key_lists = st.lists(key_texts, max_size=11)


@settings(max_examples=50)
@given(st.lists(st.tuples(key_lists, key_lists, number_texts, number_texts), min_size=1, max_size=8))
def test_multislot_returns_what_was_written(parse, written):
    lines = []
    for i, (a, b, x, y) in enumerate(written):
        slots = [[b"id%d" % i], ["é".encode() * (i + 1)], [b"%d" % (i % 2)], a, [b"any", b"5"], [x, y], b]
        lines.append(b" ".join(b" ".join([b"%d" % len(values), *values]) for values in slots))
    samples = parse(b"\n".join(lines), MultiSlot("multislot", SLOTS, has_id=True, has_content=True))

    bags = [(as_keys(a), as_keys(b)) for a, b, _, _ in written]
    assert rows(samples.keys) == [a + b for a, b in bags]
    assert rows(samples.with_slots([1, 0]).keys) == [b + a for a, b in bags]
    assert samples.sizes.tolist() == [[len(a), len(b)] for a, b in bags]
    for i, (_, _, x, y) in enumerate(written):
        assert samples.values[i].tolist() == [i % 2, 1, 1, *np.float32([float(x), float(y)])]
        assert samples.ids[i : i + 1].data.tobytes() == b"id%d" % i
        assert samples.content[i : i + 1].data.tobytes().decode() == "é" * (i + 1)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1 0 1 5 0 2 1 2 3 7", 'slot "b" announces 3 values but the line ends after 1'),
        ("1 0 1 5x 0 2 1 2 1 7", "slot \"a\" holds '5x', which is not a 64-bit key"),
        (f"1 0 1 {2**64} 0 2 1 2 1 7", "not a 64-bit key"),
        (f"1 0 1 {10**24} 0 2 1 2 1 7", "not a 64-bit key"),
        (f"1 0 1 {-(2**63) - 1} 0 2 1 2 1 7", "not a 64-bit key"),
        ("1 0 1 5 0 2 nan 2 1 7", "slot \"x\" holds 'nan'"),
        ("1 0 1 5 0 2 1e39 2 1 7", "not a finite float32"),
        ("1 0 1 5 0 2 1e 2 1 7", "not a finite float32"),
        ("1 0 1 5 0 1 1 1 7", 'slot "x" announces 1 values but must have 2'),
        ("1 0 1 5 0 2 1 2", 'the line ends before slot "b"'),
        ("1 0 1 5 0 2 1 2 1 7 8", "'8' follows the last slot"),
        ("1 0 70000 5", "the limit is 65535"),
        ("1 0 z 5", 'slot "a" must begin with a count'),
        ("1 2 1 5 0 2 1 2 1 7", 'slot "click" is the label and holds 2'),
    ],
)
def test_a_bad_line_is_named_with_file_line_and_slot(parse, line, message):
    with pytest.raises(InputError, match=r"/f:3: ") as caught:
        parse(f"1 0 1 5 0 2 1 2 1 7\n\n{line}\n")
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("format", "line"), [(PLAIN, b"1 1 2 15 6 0 2 1.5 2e3 1 7\n"), (Criteo(), b"1" + b"\t12" * 39 + b"\n")]
)
@given(data=st.data())
def test_a_damaged_file_parses_or_is_named(parse, format, line, data):
    try:
        samples = parse(data.draw(damaged(st.just(line * 3))), format)
    except InputError as error:
        assert "/f" in str(error)
    else:
        assert samples.sizes.sum() == len(samples.keys.data) and np.isfinite(samples.values).all()


def test_marks_line_ends_and_compression_change_nothing(parse):
    clean = "1 1 1 5 0 2 1 2 1 -1\n1 -1 0 0 2 3 4 1 8\n"
    members = gzip.compress(clean[:25].encode()) + gzip.compress(clean[25:].encode())
    for data in ("\ufeff" + clean.replace("\n", " \r\n\r\n"), clean.strip(), members):
        samples = parse(data)
        assert rows(samples.keys) == [[5, 2**64 - 1], [8]]
        assert samples.values.tolist() == [[1, 1, 1, 1, 2], [0, 1, 1, 3, 4]]


def test_files_that_cannot_be_read_are_named(parse):
    whole = gzip.compress(b"1 0 1 5 0 2 1 2 1 7\n" * 500)
    cases = [
        (whole[:-20], "truncated"),
        (whole[:-3], "truncated"),
        (b"\n \n", "no samples"),
        (b"", "no samples"),
        (b"1" * 2 * MAX_LINE_BYTES, "f:1: .* longer than 16 MiB"),
    ]
    for data, message in cases:
        with pytest.raises(InputError, match=message):
            parse(data)


def test_criteo_logs_integers_and_hashes_categories(parse):
    cells = ["1", "-3", "", *["7"] * 11, "68fd1e64", "", "260", "260.0", "007", "1938e765", "1.50", *[""] * 19]
    samples = parse("\t".join(cells) + "\r\n", Criteo())
    np.testing.assert_allclose(samples.values[0, :6], [1, 1, 1, -np.log(4), 0, np.log(8)], rtol=1e-6)
    named = {"c1": "68fd1e64", "c3": "260", "c4": "260", "c5": "007", "c6": "1938e765", "c7": "1.50"}
    expected = [
        xxhash.xxh64_intdigest(text.encode(), xxhash.xxh64_intdigest(name.encode())) for name, text in named.items()
    ]
    assert rows(samples.keys) == [expected] and samples.sizes[0, :3].tolist() == [1, 0, 1]
    assert expected[:2] == [2472570788664839776, 1776457076931492193]
    with pytest.raises(InputError, match='f:1: the line ends after slot "C25"'):
        parse("\t".join(cells[:-1]), Criteo())


def test_names_globs_and_ranges_choose_and_order_slots():
    schema = schema_of(Criteo(), sparse="C20..C22,C?,I1", dense="I1?", ins_id="C9")
    assert schema.sparse == ("C20", "C21", "C22", *(f"C{n}" for n in range(1, 9)), "I1")
    assert schema.dense == ("I10", "I11", "I12", "I13")
    assert schema_of(PLAIN).sparse == schema_of(PLAIN, sparse="*").sparse == ("a", "b")
    assert schema_of(PLAIN, sparse="old,click").sparse == ("old", "click")
    for options, message in (({"sparse": "x"}, "holds floats"), ({"label": "clik"}, 'Did you mean "click"')):
        with pytest.raises(InputError, match=message):
            schema_of(PLAIN, **options)


def test_files_come_in_argument_then_natural_order(tmp_path):
    for name in ("b/part-10", "b/part-9", "b/_SUCCESS", "b/.part-9.crc", "a/x"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert [file.name for file in find_files([f"{tmp_path}/b", f"{tmp_path}/a/*"])] == ["b/part-9", "b/part-10", "a/x"]
    with pytest.raises(InputError, match="given twice"):
        find_files([f"{tmp_path}/a", f"{tmp_path}/a/x"])
    with pytest.raises(InputError, match="no such file"):
        find_files([f"{tmp_path}/c*"])
