"""The quick readers of requests and of a few rows, against the parser of training."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from psgpu import InputError, hash_keys
from psgpu.schema import DenseFeature, Feature, Schema, TableSchema, Target
from psgpu.scoring.inputs.frames import FrameParser
from psgpu.scoring.inputs.request_parser import RequestParser
from psgpu.scoring.inputs.tensors import NUMBER_TYPES, Header, Tensors, packed_texts

FEATURES = (
    Feature(name="word", table=0, key_mode="hashed", spelling="text"),
    Feature(name="code", table=0, key_mode="hashed", spelling="number"),
    Feature(name="raw", table=0, key_mode="raw"),
    Feature(name="split", table=0, key_mode="hashed", separator="-", printed_lists=True),
    Feature(name="seen", table=0, key_mode="raw", length=2, padding_key=0),
    Feature(name="x_bucket", table=0, key_mode="bucket"),
    Feature(name="word*seen", table=0, key_mode="cross", sources=("word", "seen")),
)
SCHEMA = Schema(
    features=FEATURES,
    dense_features=(DenseFeature(name="x", width=1), DenseFeature(name="pair", width=2)),
    targets=(Target(name="click"),),
    tables=(TableSchema(0, tuple(feature.name for feature in FEATURES if not feature.length), width=4, embed_w=0),),
    bucketized=("x",),
    dense_transform="log1p",
)
PLAIN = {"word": "a", "code": 7, "raw": 8, "split": "b", "seen": [1, 2, 3], "x": 0.5, "pair": [1.0, 2.0]}
ROWS = 3

ODD_TEXTS = [
    "",
    " ",
    " a ",
    "é",
    "TRUE",
    "260.0",
    "007",
    "-5",
    "1e3",
    "n/a",
    "nan",
    "inf",
    "1,5",
    "a-b",
    "[1, 2]",
    "$1",
]
TEXTS = st.sampled_from([*ODD_TEXTS, "2026-01-31 00:00:00", str(2**64 - 1), str(2**64)]) | st.text(max_size=6)
INTEGERS = st.integers(-3, 3) | st.integers(-(2**63), 2**63 - 1)
FLOATS = st.floats(-9, 9) | st.floats()


def outcome(parse, *arguments):
    """Return all that a model would get, or the error's text."""
    try:
        samples = parse(*arguments)
    except InputError as error:
        return str(error)
    if samples is None:
        return None
    return samples.values.tolist(), samples.sizes.tolist(), samples.keys.data.tolist(), samples.keys.offsets.tolist()


def tensor(name, datatype, values, shape=None):
    if datatype == "BYTES":
        content = packed_texts(text.encode() for text in values)
    else:
        with np.errstate(all="ignore"):
            content = np.array(values).astype(NUMBER_TYPES[datatype]).tobytes()
    return Header(name, datatype, (len(values),) if shape is None else shape), content


def plain_tensors():
    return {
        "word": [tensor("word", "BYTES", ["a", "b", ""])],
        "code": [tensor("code", "INT64", [7])],
        "raw": [tensor("raw", "UINT64", [8, 9, 0])],
        "split": [tensor("split", "BYTES", ["b"])],
        "seen": [tensor("seen", "INT32", [1, 0, 3], (1, 3))],
        "x": [tensor("x", "FP32", [0.5, -2, 0])],
        "pair": [tensor("pair", "FP64", [1, 2], (1, 2))],
    }


def request_of(columns):
    headers, contents = zip(*(own for tensors in columns.values() for own in tensors), strict=True)
    return Tensors(headers, contents)


@st.composite
def column_tensors(draw, name):
    """Of any type and form, and now and then with a fault."""
    datatype = draw(st.sampled_from(["BYTES", "BYTES", "INT32", "INT64", "UINT64", "FP32", "FP64", "INT8"]))
    cells = TEXTS if datatype == "BYTES" else FLOATS if datatype.startswith("FP") else INTEGERS
    rows = draw(st.sampled_from([1, ROWS]))
    form = draw(st.sampled_from(["single", "fixed", "lengths"]))
    lengths = [draw(st.integers(0, 3)) for _ in range(rows)] if form == "lengths" else [1 + (form == "fixed")] * rows
    values = [draw(cells) for _ in range(sum(lengths))]
    header, content = tensor(name, datatype, values, (rows, 2) if form == "fixed" else None)
    fault = draw(st.sampled_from([None] * 6 + ["short", "long", "lengths"]))
    content = {"short": content[:-1], "long": content + bytes(4)}.get(fault, content)
    if fault == "lengths":
        lengths[0] += draw(st.sampled_from([-4, 1, 2**31 - 4]))
    tensors = [(header._replace(nan_is_missing=draw(st.booleans())), content)]
    if form == "lengths":
        tensors.append(tensor(f"{name}.lengths", draw(st.sampled_from(["INT32", "INT64"])), lengths))
    return tensors


@pytest.fixture(scope="module")
def requests():
    return RequestParser(SCHEMA, most_rows=100)


@pytest.fixture(scope="module")
def frames():
    return FrameParser(SCHEMA)


@pytest.mark.parametrize("name", PLAIN)
def test_a_request_that_is_read_quickly_gives_what_the_table_parser_does(requests, name):
    were_quick = []

    @settings(max_examples=250)
    @given(column_tensors(name))
    def check(tensors):
        request = request_of(plain_tensors() | {name: tensors})
        quick = outcome(requests.parse_if_usual, request)
        expected = outcome(requests.parse_as_table, request)
        assert quick is None or quick == expected
        were_quick.append(isinstance(quick, tuple))

    check()
    assert 10 <= sum(were_quick) < len(were_quick)


def _one_part(frames, frame):
    (samples,) = frames.parse_as_table(frame)
    return samples


@pytest.mark.parametrize("make", [dict, pa.table, pd.DataFrame])
def test_a_few_rows_give_what_the_table_parser_does(frames, make):
    were_quick = []
    cells = st.sampled_from([TEXTS, INTEGERS, FLOATS, INTEGERS | FLOATS, st.booleans(), st.integers(0, 2**65)])
    columns = cells.flatmap(
        lambda cell: (
            st.lists(cell | st.none(), min_size=2, max_size=2)
            | st.lists(st.lists(cell | st.none(), max_size=3) | st.none(), min_size=2, max_size=2)
        )
    )

    @settings(max_examples=400)
    @given(st.sampled_from(list(PLAIN)), columns, st.integers(1, 2))
    def check(name, column, rows):
        try:
            frame = make({other: rows * [value] for other, value in PLAIN.items()} | {name: column[:rows]})
        except (pa.ArrowException, OverflowError):
            return
        quick = outcome(frames.parse_if_few, frame)
        assert quick is None or quick == outcome(_one_part, frames, frame)
        were_quick.append(quick is not None)

    check()
    assert 50 <= sum(were_quick) < len(were_quick)


def test_keys_that_a_request_multiplies_are_limited(requests):
    many = 50_000
    crossed = {
        "word": [tensor("word", "BYTES", ["a"] * 30_000, (1, 30_000))],
        "code": [tensor("code", "INT64", [1] * 99)],
    }
    split = {"split": [tensor("split", "BYTES", ["a-" * many])], "code": crossed["code"]}
    one_row = {name: [tensor(name, "INT64", [1])] for name in ("word", "raw", "x")}
    for columns in (crossed, split):
        with pytest.raises(InputError, match="values and keys in all, and the limit is 4,194,304"):
            requests.parse(request_of(plain_tensors() | one_row | columns))


def test_a_row_of_numbers_alone_keeps_its_large_integers():
    """pandas gives such a row as floats."""
    schema = replace(SCHEMA, features=FEATURES[2:3], dense_features=SCHEMA.dense_features[:1], bucketized=())
    (samples,) = FrameParser(schema).parse(pd.DataFrame({"raw": [2**53 + 1], "x": [0.5]}))
    assert samples.keys.data.tolist() == [2**53 + 1]


def test_a_numpy_text_with_a_nul_keeps_its_end(frames):
    for rows in (1, 40):
        frame = {name: rows * [value] for name, value in PLAIN.items()} | {"word": np.array(rows * ["a\0b"])}
        (samples,) = frames.parse(frame)
        assert samples.keys.data[0] == hash_keys("word", ["a\0b"])[0]
