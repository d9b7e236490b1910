"""CSV, TSV, Parquet and Arrow, as people save them."""

import csv
import gzip
import io
import random

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
import xxhash
from hypothesis import example, given, settings
from hypothesis import strategies as st

from psgpu import InputError, hash_keys
from psgpu.data.text_blocks import BLOCK_BYTES
from tests.data.reading import parquet, read

ROWS = [
    ["label", "price", "city", "item"],
    ["1", "1.5", "Zürich", "260"],
    ["0", "", 'a, "b"', "007"],
    ["1", "-20.25", "", "1938e765"],
]
ROLES = {"label": "label", "dense": "price", "sparse": "city,item"}


def key(column, text):
    return xxhash.xxh64_intdigest(text.encode(), xxhash.xxh64_intdigest(column.encode()))


def saved(rows=ROWS, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


def labelled(yes, no):
    spelling = {"label": "label", "1": yes, "0": no}
    return saved([[spelling[label], *others] for label, *others in ROWS])


def feather(**columns):
    sink = io.BytesIO()
    pyarrow.feather.write_feather(pa.table(columns), sink)
    return sink.getvalue()


TYPED = {"item": ["260.0", "007", "1938e765"], "label": [True, False, True], "price": [1.5, None, -20.25]}
TYPED["city"] = pa.array(["Zürich", 'a, "b"', None]).dictionary_encode()
VARIANTS = {
    "clean": [saved()],
    "mark, CRLF, no last newline": ["\ufeff" + saved(lineterminator="\r\n").strip()],
    "carriage returns": [saved(lineterminator="\r")],
    "blank lines and rows": ["\n" + saved(lineterminator="\n\n") + ",,,\n  \n"],
    "spaces": [saved(delimiter="\x01", quoting=csv.QUOTE_ALL).replace("\x01", ",  ")],
    "tabs": [saved(delimiter="\t")],
    "semicolons, decimal commas": [saved(delimiter=";").replace(".", ",").replace("260", "260,0")],
    "title": ["Clicks by label, 2026\nsep=,\n" + saved()],
    "header's case and spacing": [saved([[" Label", "PRICE ", "City", "item"], *ROWS[1:]])],
    "UTF-16": [saved().encode("utf-16")],
    "gzip": [gzip.compress(saved().encode())],
    "zstd": [pa.compress(saved().encode(), "zstd", asbytes=True)],
    "another order later": [saved(ROWS[:2]), saved(ROWS[:1]), "", saved([row[::-1] for row in (ROWS[0], *ROWS[2:])])],
    "-1": [labelled("+1", "-1")],
    "1.0": [labelled("1.0", "0.0")],
    "true": [labelled("TRUE", "false")],
    "NA": [saved().replace("0,,", "0,NA,")],
    "Parquet": [parquet(**TYPED)],
    "Arrow": [feather(**TYPED)],
}


def assert_clean(found):
    assert found.keys == [
        [key("city", "Zürich"), key("item", "260")],
        [key("city", 'a, "b"'), key("item", "007")],
        [key("item", "1938e765")],
    ]
    np.testing.assert_allclose(found.samples.values[:, [0, 3]], [[1, np.log(2.5)], [0, 0], [1, -np.log(21.25)]], 1e-6)


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_gives_the_clean_files_samples(tmp_path, name):
    assert_clean(read(tmp_path, *VARIANTS[name], **ROLES))


def test_another_encoding_is_named_and_then_read(tmp_path):
    with pytest.raises(InputError, match="f0:2: the text is not UTF-8. Give its --encoding"):
        read(tmp_path, saved().encode("cp1252"), **ROLES)
    assert_clean(read(tmp_path, saved().encode("cp1252"), **ROLES, encoding="cp1252"))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([saved() + "1,2,3\n"], "f0:5: the line has 3 cells, and the header has 4"),
        ([saved() + "\n1,x,a,b\n"], "f0:6: column \"price\" holds 'x', which is not a finite number"),
        ([saved() + ",1,a,b\n"], 'f0:5: slot "label" is the label and is missing'),
        ([saved() + '1,2,"a,b\n'], "f0:5: a quote opens here"),
        ([saved(ROWS[:1]) + '1,"1,234",a,b\n'], "holds '1,234', which is not one number until --decimal"),
        ([saved(delimiter=";").replace("1.5", "1,5")], "f0:4: .* not a number with a decimal comma"),
        ([saved(ROWS[1:])], 'no header line has the column "label"'),
        ([saved(), saved([row[:3] for row in ROWS])], 'f1: no column "item"'),
        ([saved([[*row, row[3]] for row in ROWS])], '2 columns are named "item"'),
        ([parquet(**TYPED)[:-9]], "truncated or damaged"),
        ([parquet(**TYPED | {"item": [1.0, 2.0**60, 3.0]})], "f0:2: .* lost its last digits"),
        ([saved(ROWS[:1])], "no samples"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, *files, **ROLES)


@settings(max_examples=4)
@given(st.lists(st.text('ab ,"\n;é', max_size=8).map(str.strip), min_size=20, max_size=40))
@example(["a\n" * 40 + "b"])  # so that blocks end within a cell
def test_any_cells_come_back_with_their_lines(tmp_path_factory, texts):
    filler = "x" * 60
    round_bytes = len(saved([1, text, filler] for text in texts))
    texts = texts * (BLOCK_BYTES // round_bytes + 2)  # more than one block
    content = saved([["label", "c", "filler"], *([1, text, filler] for text in texts)])
    found = read(tmp_path_factory.mktemp("cells"), content, sparse="c", dense="")
    assert found.keys == [[key("c", text)] if text else [] for text in texts]
    line_counts = [1 + text.count("\n") for text in texts]
    assert found.samples.origin.tolist() == np.cumsum([2, *line_counts[:-1]]).tolist()


def test_a_number_has_one_key_however_it_is_stored(tmp_path):
    numbers = [0, 260, -7, 10**8, 10**16 - 1, 2**53, -(2**63)]
    numbers += [random.Random(0).getrandbits(bits) for bits in range(1, 64)]
    expected = [key("c", str(number)) for number in numbers]
    for values in (numbers, np.array(numbers), pd.Series(numbers), [str(number) for number in numbers]):
        assert hash_keys(" C", values).tolist() == expected
    assert hash_keys("c", [260.0, "260.00", 2**64 - 1]).tolist() == [expected[1]] * 2 + [key("c", str(2**64 - 1))]
    assert hash_keys("C1", ["68fd1e64"]).tolist() == [2472570788664839776]
    columns = {"label": [0, 1], "c": [260.0, np.nan], "l": [[260, None, 5], None], "s": ["260| 5||", ""]}
    assert read(tmp_path, parquet(**columns), sparse="c,l,s", list_separator="|").keys == [
        [expected[1], *(key(name, text) for name in "ls" for text in ("260", "5"))],
        [],
    ]


def test_raw_keys_are_exact_and_hashing_uint64_warns(tmp_path, caplog):
    keys = [0, 2**53 + 1, 2**64 - 1]
    stored = parquet(label=[0, 1, 0], k=pa.array(keys, pa.uint64()))
    for data in (stored, "label,k\n0,0.0\n1,9007199254740993\n0,-1\n"):
        assert read(tmp_path, data, raw_keys="k").keys == [[value] for value in keys]
    assert not caplog.text
    read(tmp_path, stored)
    assert "uint64 columns are hashed: k" in caplog.text


def test_buckets_follow_the_logarithm(tmp_path):
    found = read(
        tmp_path, "label,x\n" + "".join(f"1,{x}\n" for x in (0, 1, 2, 1000, -3, "")), dense="x", bucketize=True
    )
    assert found.keys == [*([key("x_bucket", str(bucket))] for bucket in (0, 2, 3, 19, -4)), []]


def test_roles_are_inferred_alike_from_csv_and_parquet(tmp_path):
    rng = np.random.default_rng(0)
    columns = {
        "row": np.arange(500),
        "Label": rng.integers(0, 2, 500),
        "price": rng.random(500),
        "views": rng.integers(0, 900, 500),
        "user_id": rng.integers(0, 900, 500),
        "kind": rng.integers(0, 4, 500),
        "city": rng.choice(["a", "b"], 500),
    }
    from_parquet = read(tmp_path, parquet(**columns))
    from_csv = read(tmp_path, pd.DataFrame(columns).to_csv(index=False))
    assert from_parquet.schema.dense == ("price", "views")
    assert from_parquet.schema.sparse == ("user_id", "kind", "city")
    assert from_csv.schema == from_parquet.schema
    assert from_csv.keys == from_parquet.keys
    assert from_csv.samples.values.tolist() == from_parquet.samples.values.tolist()


def test_the_logarithm_is_float32s_at_every_size(tmp_path):
    values = np.float32(np.random.default_rng(0).choice([-1, 1], 9000) * np.geomspace(1e-30, 3e38, 9000))
    found = read(tmp_path, parquet(label=[0], x=[values], c=["a"]), dense="x", sparse="c").samples.values[0, 3:]
    np.testing.assert_allclose(found, np.sign(values) * np.log1p(np.abs(np.float64(values))), 7e-8)


def test_booleans_and_times_have_one_key_in_csv_and_parquet(tmp_path):
    times = pd.to_datetime(["2026-01-31 00:00:00.0", "2026-01-31 09:30:00.0", "2026-01-31 09:30:10.5"])
    frame = pd.DataFrame({"label": [0, 1, 0], "b": [True, False, True], "d": times.normalize(), "t": times})
    spelled = zip(
        ("true", "false", "true"), ("2026-01-31", "2026-01-31 09:30:00", "2026-01-31 09:30:10.5"), strict=True
    )
    expected = [[key("b", truth), key("d", "2026-01-31"), key("t", time)] for truth, time in spelled]
    for data in (frame.to_csv(index=False), frame.to_parquet(), frame.astype({"t": "datetime64[ms]"}).to_parquet()):
        assert read(tmp_path, data, sparse="b,d,t").keys == expected
