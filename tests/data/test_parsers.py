import gzip
import random

import numpy as np
import pytest
import xxhash

from psgpu import InputError, JobConfig
from psgpu.config.paddle.data_feed import Slot
from psgpu.data.columns import choose_columns
from psgpu.data.detect.file_format import first_samples
from psgpu.data.detect.roles import infer_schema
from psgpu.data.formats.criteo import Criteo
from psgpu.data.formats.multislot import MultiSlot
from psgpu.data.key_hash import hash_texts
from psgpu.data.paths import find_files
from psgpu.data.text_blocks import MAX_LINE_BYTES, read_blocks
from psgpu.native.ragged import Ragged
from tests.making import EDGE_KEYS, table_config

SLOTS = (
    Slot("click", True),
    Slot("a", True),
    Slot("old", True, used=False),
    Slot("x", False, width=2),
    Slot("b", True),
)
PLAIN = MultiSlot("multislot", SLOTS)


def schema_of(format, **options):
    config = JobConfig(fleet_desc="f", train="t", output="o", **options)
    return infer_schema(config, format, [table_config()])


@pytest.fixture
def parse(tmp_path):
    def parse(data, format=PLAIN, **options):
        (tmp_path / "f").write_bytes(data if isinstance(data, bytes) else data.encode())
        columns = choose_columns(schema_of(format, **options), format.slots, options.get("ins_id"), ())
        return first_samples(format.parser(columns), find_files([str(tmp_path / "f")]))

    return parse


def rows(ragged):
    return [ragged[i : i + 1].data.tolist() for i in range(len(ragged))]


@pytest.mark.parametrize("seed", range(3))
def test_multislot_returns_what_was_written(parse, seed):
    rng, lines, bags, floats = random.Random(seed), [], [], []

    def number():
        value = rng.uniform(-1, 1) * 10.0 ** rng.randint(-44, 38)
        return rng.choice([repr(value), f"{value:.3E}", f"{value:+f}", f"{value:.50f}", ".5", "7.", "-0", "00012"])

    for i in range(900):
        bag = [
            [rng.choice([0, *EDGE_KEYS, *[rng.getrandbits(rng.randint(1, 64))] * 9]) for _ in range(rng.randrange(12))]
            for _ in "ab"
        ]
        floats.append([number(), number()])
        bags.append([[key for key in keys if key] for keys in bag])
        tokens = [
            1,
            f"id{i}",
            1,
            "é" * (i % 3 + 1),
            1,
            i % 2,
            len(bag[0]),
            *bag[0],
            2,
            "any",
            5,
            2,
            *floats[-1],
            len(bag[1]),
            *bag[1],
        ]
        lines.append("".join(f"{token}{rng.choice([' '] * 9 + ['  ', chr(9)])}" for token in tokens))
    samples = parse("\n".join(lines), MultiSlot("multislot", SLOTS, True, True))
    assert rows(samples.keys) == [a + b for a, b in bags]
    assert rows(samples.with_slots([1, 0]).keys) == [b + a for a, b in bags]
    assert samples.sizes.tolist() == [[len(a), len(b)] for a, b in bags]
    assert samples.values.tolist() == [
        [i % 2, 1, 1, *np.float32([float(x) for x in pair])] for i, pair in enumerate(floats)
    ]
    assert [bytes(row).decode() for row in rows(samples.ids)] == [f"id{i}" for i in range(900)]
    assert bytes(rows(samples.content)[1]).decode() == "éé"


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
    ("format", "line"), [(PLAIN, "1 1 2 15 6 0 2 1.5 2e3 1 7\n"), (Criteo(), "1" + "\t12" * 39 + "\n")]
)
def test_damaged_lines_parse_or_are_refused_but_never_crash(parse, format, line):
    rng, refused = random.Random(0), 0
    for _ in range(300):
        data = bytearray(line.encode() * 3)
        for _ in range(rng.randint(1, 4)):
            data[rng.randrange(len(data))] = rng.choice(b"\0\n\r\t 019-.e\xff")
        try:
            samples = parse(bytes(data[: rng.randint(len(data) - 9, len(data))]), format)
        except InputError:
            refused += 1
        else:
            assert samples.sizes.sum() == len(samples.keys.data) and np.isfinite(samples.values).all()
    assert 100 < refused < 300


def test_marks_line_ends_and_compression_change_nothing(parse):
    clean = "1 1 1 5 0 2 1 2 1 -1\n1 -1 0 0 2 3 4 1 8\n"
    members = gzip.compress(clean[:25].encode()) + gzip.compress(clean[25:].encode())
    for data in ("\ufeff" + clean.replace("\n", " \r\n\r\n"), clean.strip(), members):
        samples = parse(data)
        assert (rows(samples.keys), samples.values.tolist()) == (
            [[5, 2**64 - 1], [8]],
            [[1, 1, 1, 1, 2], [0, 1, 1, 3, 4]],
        )


def test_files_that_cannot_be_read_are_named(parse):
    whole = gzip.compress(b"1 0 1 5 0 2 1 2 1 7\n" * 500)
    cases = {whole[:-20]: "truncated", whole[:-3]: "truncated", b"\n \n": "no samples", b"": "no samples"}
    for data, message in (cases | {b"1" * 2 * MAX_LINE_BYTES: "f:1: .* longer than 16 MiB"}).items():
        with pytest.raises(InputError, match=message):
            parse(data)


@pytest.mark.parametrize("size", [1, 7, 64, 1000])
def test_blocks_hold_every_line_once(tmp_path, size):
    rng = random.Random(size)
    data = b"".join(b"x" * rng.randrange(90) + b"\n" for _ in range(40)) + b"end"
    (tmp_path / "a").write_bytes(data)
    (tmp_path / "b").write_bytes(gzip.compress(data))
    plain, packed = find_files([str(tmp_path)])
    ranges = [block for start in range(0, plain.size, size) for block in read_blocks(plain, start, start + size)]
    for blocks in (ranges, list(read_blocks(packed, 0, None, size))):
        assert b"".join(block.tobytes() for block in blocks) == data + b"\n"
        assert all(block[-1] == 10 for block in blocks if len(block))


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


def test_xxh64_matches_the_library_at_every_length():
    texts = [random.Random(size).randbytes(size) for size in range(130)]
    assert hash_texts(Ragged.of_texts(texts)).tolist() == [xxhash.xxh64_intdigest(text) for text in texts]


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
