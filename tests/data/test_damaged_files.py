"""Damaged and absurd data files are read, or refused in one line."""

import io
import random
import struct

import pyarrow as pa
import pytest

from psgpu import InputError, hash_keys
from tests.data.reading import parquet, read

TABLE = pa.table({"label": [0, 1] * 6, "city": ["a", "b", "c"] * 4, "tags": [[1], [2, 3]] * 6})


def arrow(table):
    sink = io.BytesIO()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write(table)
    return sink.getvalue()


def not_utf8(text):
    return pa.array([text] * 12).view(pa.string())


@pytest.mark.parametrize("kind", ["arrow", "parquet"])
def test_a_file_with_any_wrong_byte_is_read_or_refused_in_one_line(tmp_path, kind):
    whole = arrow(TABLE) if kind == "arrow" else parquet(**TABLE.to_pydict())
    draw = random.Random(0)
    refused = 0
    for place in draw.sample(range(len(whole)), 150):
        try:
            read(tmp_path, whole[:place] + draw.randbytes(1) + whole[place + 1 :])
        except InputError as error:
            assert "\n" not in str(error)
            refused += 1
    assert refused > 25


def test_offsets_may_be_padded_to_any_length(tmp_path):
    whole = arrow(TABLE.select(["label", "city"]))
    place_and_size = struct.pack("<qq", 96, 52)  # of the 13 offsets, after the labels
    assert whole.count(place_and_size) == 1
    found = read(tmp_path, whole.replace(place_and_size, struct.pack("<qq", 96, 55)))
    assert found.keys[:3] == [[key] for key in hash_keys("city", ["a", "b", "c"]).tolist()]


def test_a_columns_metadata_need_not_be_text(tmp_path):
    field = TABLE.schema.field("city").with_metadata({b"ARROW:extension:name": b"\xc0"})
    assert len(read(tmp_path, arrow(TABLE.cast(TABLE.schema.set(1, field)))).keys) == 12


@pytest.mark.parametrize(
    ("column", "option", "message"),
    [
        (not_utf8(b"\xc0a"), "label", r"holds b'\\xc0a'"),
        (pa.array([2**31 - 1] * 12, pa.date32()), "label", "holds a value of type date32"),
    ],
    ids=["text", "date"],
)
def test_a_cell_that_python_cannot_hold_is_named(tmp_path, column, option, message):
    with pytest.raises(InputError, match=f'column "odd" .*{message}'):
        read(tmp_path, parquet(**TABLE.to_pydict(), odd=column), **{option: "odd"})


@pytest.mark.parametrize("line", ["click:1 city:7 {}:3", "1:click 7:city 3:{}", "1 3:1 {}:0.5", "1 0:4:1 {}:9:1"])
def test_a_slot_with_thousands_of_digits_is_refused(tmp_path, line):
    with pytest.raises(InputError, match="f0") as caught:
        read(tmp_path, line.format("9" * 5000) + "\n")
    assert len(str(caught.value)) < 1000
