"""read_dump: what psgpu and Paddle write, and what is wrong with a damaged dump."""

import gzip

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from psgpu import InputError, read_dump
from psgpu.analysis.parameter_drift import profile_parameters
from psgpu.analysis.scores import read_scores
from psgpu.data.text_blocks import MAX_LINE_BYTES
from psgpu.dump import lines
from psgpu.dump.dump_reader import Dump
from psgpu.dump.dump_writer import parquet_sink
from psgpu.native.ragged import Ragged, offsets_of
from psgpu.system.storage import locate
from tests.dump.strategies import KEYS, float_matrices
from tests.making import EDGE_KEYS, write_log
from tests.running import train_here


@st.composite
def instances(draw):
    """Ids, floats [n, width] and bags of keys."""
    ids = draw(st.lists(st.text("(a:1,é )", max_size=8), min_size=1, max_size=6))
    floats = draw(float_matrices(rows=len(ids), least_width=2))
    bags = [draw(st.lists(KEYS, min_size=1, max_size=11)) for _ in ids]
    return ids, floats, bags


def as_written(value, format):
    if format == "parquet":
        return value
    if format == "text" or abs(value) >= 1e19:
        return float(f"{value:g}")
    return 0 if abs(value) < 1e-8 else float(f"{value:.9f}")


@pytest.mark.parametrize("format", ["text", "values", "parquet"])
@settings(max_examples=30)
@given(instances())
@example((["a:1", "", "(a"], np.float32([[np.nan, -np.inf, -0.0]] * 3), [EDGE_KEYS, [0], [1]]))
def test_what_is_written_is_read(tmp_path_factory, format, drawn):
    ids, floats, bags = drawn
    contents = ["first", *ids[1:]]  # a first content that looks like a field may be taken for one
    id_texts = Ragged.of_texts([text.encode() for text in ids])
    content_texts = Ragged.of_texts([text.encode() for text in contents])
    keys = Ragged(np.array([key for bag in bags for key in bag], np.uint64), offsets_of([len(bag) for bag in bags]))
    fields = {"a.b:c": floats, "7": keys, "p": floats[:, 1:2]}

    path = tmp_path_factory.mktemp("round-trip") / "d"
    if format == "parquet":
        with parquet_sink(locate(path)) as write:
            write(lines.field_table(id_texts, content_texts, fields))
    elif format == "text":
        path.write_bytes(lines.field_lines(id_texts, content_texts, fields).tobytes())
    else:
        path.write_bytes(lines.value_lines(len(ids), fields, decimals=9))
    found = read_dump(path, list(fields) if format == "values" else []).to_pydict()

    expected = np.array([[as_written(value, format) for value in row] for row in floats.tolist()])
    np.testing.assert_allclose(found["a.b:c"], expected, rtol=1e-15)
    np.testing.assert_allclose(found["p"], expected[:, 1], rtol=1e-15)
    assert found["7"] == (bags if max(map(len, bags)) > 1 else [key for (key,) in bags])
    if format != "values":
        assert (found["ins_id"], found["content"]) == (ids, contents)


def test_contents_that_look_like_fields_of_several_names_are_contents(tmp_path):
    (tmp_path / "d").write_text("a\tx:1:5\tlabel:1:1\nb\ty:1:5\tlabel:1:0\n")
    assert read_dump(tmp_path / "d").to_pydict() == {
        "ins_id": ["a", "b"],
        "content": ["x:1:5", "y:1:5"],
        "label": [1, 0],
    }


def test_a_wide_field_in_place_of_the_content_is_a_field(tmp_path):
    (tmp_path / "d").write_text(f"a\tv:10000:{','.join(['1'] * 10_000)}\n" * 2)
    assert read_dump(tmp_path / "d").to_pydict() == {"ins_id": ["a", "a"], "v": [[1] * 10_000] * 2}


def test_only_a_field_with_a_text_columns_name_is_renamed(tmp_path):
    (tmp_path / "0").write_text("a\t\tins_id:1:1\tx_field:1:2\n")
    (tmp_path / "1").write_text("b\t\tins_id:1:3\tx:1:4\n")
    expected = {"ins_id": ["a", "b"], "ins_id_field": [1, 3], "x_field": [2, None], "x": [None, 4]}
    assert read_dump(tmp_path).to_pydict() == expected


def test_the_trainers_three_formats_agree(fleet_desc, tmp_path):
    names = ["label", "prediction", "tags", "layers.0"]
    options = write_log(tmp_path, [90]).options | {"dump_fields": ",".join(names), "hidden": [3], "batch_size": 16}
    tables = {}
    for format in ("text", "parquet", "values"):
        train_here(**options, dump_format=format, pass_size=32, checkpoint_every=1, output=tmp_path / format)
        tables[format] = read_dump(tmp_path / format / "dump/train", names if format == "values" else []).to_pydict()
    text = tables.pop("text")
    for table in tables.values():
        np.testing.assert_allclose(table["layers.0"], text["layers.0"], rtol=1e-5, atol=1e-8)
        assert table["label"] == text["label"]
        assert [bag or [0] for bag in table["tags"]] == text["tags"]


@pytest.mark.parametrize(("content_a", "content_b"), [("\t", "\t"), ("\tx:1:2", "\t"), ("", "")])
@pytest.mark.parametrize(
    ("field_head", "separator", "parameter"),
    [("v:12:", ",", "(0,3,w)1,2"), ("v:12:", ":", "(3,w):1:2"), ("v:12", ",", "(3,w)1,2")],
)
def test_paddles_older_forms_read_alike(tmp_path, content_a, content_b, field_head, separator, parameter):
    values = list(range(10, 22))
    text = (
        f"{parameter}\n"
        f"a{content_a}\tlabel:1:1\t{field_head}{separator.join(map(str, values))}\r\n"
        "\n"
        f"b{content_b}\tlabel:1:0\ti:1:unsupported type\n"
    )
    (tmp_path / "0").write_bytes(gzip.compress(text.encode()))
    (tmp_path / "1").touch()
    found = read_dump(tmp_path).to_pydict()
    expected = {"ins_id": ["a", "b"], "label": [1, 0], "v": [values, None], "i": [None, None]}
    assert {name: found[name] for name in expected} == expected
    (point,) = profile_parameters(Dump(tmp_path))["w"]
    assert point == {"batch": 3, "size": 2, "norm": 5**0.5, "drift": 0, "not_finite": 0}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("x\t\tlabel:1:1\tprediction:1:0.5x", "'0.5x', which is not a number"),
        ("x\t\tlabel:1:1\tprediction:2:0.5", "other than the 2 values"),
        ("x\t\tlabel:1:1\tprediction:1:nan", '"prediction" is nan'),
        ("x\t\tlabel:1:1\tprediction:1:1.5", "from 0 to 1"),
        ("x\t\tlabel:1:1", 'no field "prediction"'),
        ("x\t\tlabel:1:1\tjunk", "'junk' is not name:count:values"),
        ("junk", "is not name:count:values"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    (tmp_path / "d").write_text("x\t\tlabel:1:0\tprediction:1:0.25\n" * 100_000 + line + "\n")
    with pytest.raises(InputError, match=f"d:100001: .*{message}"):
        read_scores(Dump(tmp_path / "d"), "label", "prediction")


def test_a_line_that_is_too_long_is_named(tmp_path, caplog):
    (tmp_path / "d").write_bytes(b"x\t\tlabel:1:0\n" * 2 + b"x" * (MAX_LINE_BYTES + 1))
    with pytest.raises(InputError, match="d:3: the line is longer than"):
        read_dump(tmp_path / "d")
    assert not caplog.records


@pytest.mark.parametrize(
    "nested",
    [
        pa.array([{"a": 1}, {"a": 2}]),
        pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int64())),
        pa.array([[{"a": 1}], []]),
        pa.array([[[1, 2], [3]], [[4]]]),
    ],
    ids=["struct", "map", "list of structs", "list of lists"],
)
def test_a_nested_column_of_a_parquet_dump_is_passed_over(tmp_path, nested):
    pq.write_table(pa.table({"label": [0, 1], "extra": nested, "prediction": [0.25, 0.5]}), tmp_path / "d.parquet")
    assert read_dump(tmp_path / "d.parquet").to_pydict() == {"label": [0, 1], "prediction": [0.25, 0.5]}
