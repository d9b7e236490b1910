"""Which columns become features, and what a user is told where that is a guess."""

import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xxhash

from psgpu import InputError, hash_keys
from psgpu.config.slot import LeftOut
from psgpu.data.first_samples import SAMPLED_ROWS
from tests.data.reading import data_source, parquet, read

ROWS = 300
INDEX = np.arange(ROWS)
AMOUNTS = np.random.default_rng(0).integers(1, 100, ROWS)
TIMES = 1_627_776_000 + np.sort(np.random.default_rng(1).integers(0, 2000, ROWS))


def base(rows=ROWS):
    rng = np.random.default_rng(2)
    return {"label": rng.integers(0, 2, rows), "city": rng.choice(list("abc"), rows)}


def csv(rows=ROWS, **columns):
    return pd.DataFrame(base(rows) | columns).to_csv(index=False)


def role_of(source, name):
    schema = source.columns.schema
    if name in schema.dense or name in schema.sparse:
        return "dense" if name in schema.dense else "sparse"
    return next(slot.left_out for slot in source.format.slots if slot.name == name)


def with_cell(values, cell, every=ROWS):
    return np.where(INDEX % every == 5, cell, np.asarray(values).astype(str))


@pytest.mark.parametrize(
    ("name", "values", "role", "warning"),
    [
        ("x", with_cell(AMOUNTS, "?"), "dense", "holds '?', which is not a finite number. Such cells count as missing"),
        ("x", with_cell(AMOUNTS / 4, "inf", every=6), "dense", "holds 'inf'"),
        ("x", with_cell(AMOUNTS / 4, "#DIV/0!", every=6), "dense", "holds '#DIV/0!'"),
        ("x", with_cell(AMOUNTS / 4, "free", every=6), "dense", "holds 'free'"),
        ("x", [f"${amount % 3}" for amount in AMOUNTS], "dense", None),
        ("x", [f"{amount / 4} kg" for amount in AMOUNTS], "sparse", "look like amounts, and are sparse for a cell"),
        ("x", np.where(INDEX % 5, AMOUNTS / 4, [f"n{i % 9}" for i in INDEX]), "sparse", "no number: x ('n0')"),
        ("x", [0.0] * ROWS, "sparse", "one value or none in the first rows, so their roles are blind guesses: x"),
        ("x", AMOUNTS, "dense", "whole numbers are taken for amounts: x"),
        ("x", with_cell(AMOUNTS, "123456789"), "dense", "taken for amounts"),
        ("x", AMOUNTS + 10**12 * 7, "sparse", None),
        ("x", [f"{amount},{amount % 7}" for amount in AMOUNTS], "dense", "If one holds lists, give --lists"),
        ("x", [f"a|{amount}" for amount in AMOUNTS], "sparse", "look like lists"),
        ("x", with_cell(["Paris", "Oslo"] * 150, "paris"), "sparse", "differ only in case"),
        ("x", ["Zu\u0308rich", "Oslo"] * 150, "sparse", "accents as separate characters"),
        ("userid", AMOUNTS, "sparse", None),
        ("x:token", AMOUNTS, "sparse", None),
        ("x:float", AMOUNTS % 5, "dense", "taken for amounts"),
        ("item_id", [f"{amount:e}" for amount in AMOUNTS], "sparse", None),
        ("item_id", AMOUNTS * 1e17, LeftOut.INEXACT, "lost the last digits of their ids: item_id"),
        ("timestamp", TIMES, LeftOut.TIMES, None),
        ("candidate", TIMES, "sparse", "may be times since 1970"),
        ("x", pd.to_datetime(INDEX % 100, unit="D"), "sparse", None),
        ("x", np.array(["36", "38", "40", "42.5", "S", "M"])[INDEX % 6], "sparse", "no number: x"),
        ("x", with_cell(["\U0001f600", "\u2665"] * 150, "1.5"), "sparse", None),
        ("x", ["iOS 13.2", "Win 10", "Home | Shop"] * 100, "sparse", None),
        ("seen_at", TIMES * 1e9, LeftOut.TIMES, None),
        ("x", pd.to_datetime(TIMES, unit="s"), LeftOut.TIMES, None),
        ("x", pd.to_datetime(TIMES, unit="s").normalize() + pd.to_timedelta(INDEX % 7, "D"), "sparse", None),
        ("x", [f"r{row}" for row in INDEX], LeftOut.UNIQUE, None),
        ("Unnamed: 0", INDEX % 150, LeftOut.INDEX, None),
        ("__index_level_0__", INDEX % 150, LeftOut.INDEX, None),
        ("x", [[0.5] * (1 + row % 2) for row in INDEX], LeftOut.RAGGED, "different lengths: x"),
        ("x", [[[1, 2], [3]]] * ROWS, LeftOut.NESTED, "neither values nor lists of values: x"),
        ("x", [{"a": 1}] * ROWS, LeftOut.NESTED, "neither values nor lists of values: x"),
    ],
)
def test_a_column_has_one_role_in_csv_and_parquet_and_a_doubt_is_told(tmp_path, caplog, name, values, role, warning):
    frame = pd.DataFrame(base() | {name: values})
    for data in (frame.to_csv(index=False), parquet(**{column: pa.array(frame[column]) for column in frame})):
        caplog.clear()
        assert role_of(data_source(tmp_path, data), name) == role
        assert warning in caplog.text if warning else not caplog.text


@pytest.mark.parametrize("rows", [150, 500, 1000, 3000])
def test_amounts_whose_decimal_mark_is_unknown_are_still_amounts(tmp_path, caplog, rows):
    prices = [f"{price:,}" for price in np.random.default_rng(0).integers(1000, 90_000, rows)]
    assert role_of(data_source(tmp_path, csv(rows, x=prices)), "x") == "dense" and "--decimal" in caplog.text


def test_a_file_without_rows_has_no_say(tmp_path, caplog):
    files = ["label,c\n", "label,c,x\n1,a,b\n", parquet(label=pa.array([], pa.int8()))]
    assert read(tmp_path, *files).schema.sparse == ("c", "x") and not caplog.text


def test_roles_come_from_the_first_rows_of_all_files(tmp_path):
    frame = pd.DataFrame(base() | {"price": np.where(INDEX < 60, np.nan, AMOUNTS / 4), "user": INDEX % 70})
    frame["user"] = "u" + frame.user.astype(str)
    parts = data_source(tmp_path, frame[:60].to_parquet(), frame[60:].to_csv(index=False)).columns.schema
    assert (parts.dense, parts.sparse) == (("price",), ("city", "user"))


def test_cells_are_split_before_they_are_judged(tmp_path):
    histories = ["^".join(map(str, row)) for row in np.random.default_rng(0).integers(1, 40, (ROWS, 8))]
    for options in ({"list_separator": "^"}, {"lists": {"hist": "^"}}):
        assert role_of(data_source(tmp_path, csv(hist=histories), **options), "hist") == "sparse"
    for options in ({"list_separator": " ", "dense": "v"}, {"list_separator": " "}, {"lists": "v= ", "dense": "v"}):
        found = read(tmp_path, "label,c,v\n1,a,0.5 2\n0,a,\n", dense_transform="none", **options)
        assert found.samples.values[:, 3:].tolist() == [[0.5, 2], [0, 0]]


def test_a_repeated_header_is_a_bad_line_and_changes_no_role(tmp_path):
    found = read(tmp_path, "label,c,x\n1,a,0.5\n" * 3, max_bad_lines=2)
    assert found.schema.dense == ("x",) and [fault.line for fault in found.bad] == [3, 5]


def test_a_guess_causes_no_refusal_however_late_the_odd_cell_comes(tmp_path, caplog):
    rows = "1,7,0.5,[0.5 1.5]\n0,8,0.25,[2.5 1.5]\n" * (SAMPLED_ROWS // 2)
    files = ["label,item_id,x,v\n" + rows, "label,item_id,x,v\n1,1e+17,n/k,[1]\n"]
    found = read(tmp_path, *files)
    assert found.keys[-1] == [] and found.samples.values[-1, 3:].tolist() == [0, 0, 0]
    notes = " ".join(found.parser.notes.values())
    assert all(text in notes for text in ("'1e+17'", "'n/k'", "not a list of 2 numbers"))
    assert [fault.line for fault in read(tmp_path, *files, coerce="").bad] == [2]
    assert [fault.line for fault in read(tmp_path, *files, dense="x", sparse="item_id", coerce="x,item_id").bad] == []


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        (["label,c\n1,a\n", "label,c,x\n1,a,b\n"], "some file lacks them: x"),
        (["label,c,x\n1,a,b\n", "label,c\n1,a\n"], "some file lacks them: x"),
        (["label,c,x,X\n1,a,b,c\n"], "several columns of their name: x"),
    ],
)
def test_a_column_that_some_file_cannot_give_is_named_and_refused_only_if_asked_for(tmp_path, caplog, files, reason):
    assert read(tmp_path, *files).schema.sparse == ("c",) and reason in caplog.text
    with pytest.raises(InputError, match='no column "x"|2 columns are named "x"'):
        data_source(tmp_path, *files, sparse="c,x")


def test_exclude_takes_names_and_globs_in_any_format(tmp_path):
    schema = read(tmp_path, "label,a,b1,b2\n1,x,y,0.5\n", exclude="b*").schema
    assert (schema.dense, schema.sparse) == ((), ("a",))
    assert read(tmp_path, "click:1 a:1 b:2\n", exclude="b", sparse="*").schema.sparse == ("a",)
    for options, message in (({}, 'no slot for "c"'), ({"sparse": "a"}, '--exclude names "a"')):
        with pytest.raises(InputError, match=message):
            read(tmp_path, "label,a,b\n1,x,y\n", exclude="a" if options else "c", **options)


def test_a_nested_column_that_is_asked_for_is_refused_by_name(tmp_path):
    data = parquet(label=[1], c=["a"], x=[[[0.1, 0.2], [0.3, 0.4]]])
    for options in ({"dense": "x"}, {"sparse": "x"}):
        with pytest.raises(InputError, match=r"column \"?x.*list<"):
            read(tmp_path, data, **options)


IDS = [7, 0, None]


@pytest.mark.parametrize(
    "stored",
    [
        "label,item_id\n1,7\n1,0\n1,\\N\n",
        "label,item_id\n1,7.000000e+00\n1,0.000000e+00\n1,nan\n",
        "label;item_id\n1;7,0\n1;0,0\n1;NULL\n",
        parquet(label=[1] * 3, item_id=[7.0, 0.0, np.nan]),
        parquet(label=[1] * 3, item_id=pa.array([Decimal(7), Decimal(0), None], pa.decimal128(38, 18))),
        *(parquet(label=[1] * 3, item_id=pa.array(IDS, kind)) for kind in (pa.int8(), pa.uint32(), pa.float32())),
        *(parquet(label=[1] * 3, item_id=pa.array(["7", "0", None], kind)) for kind in (pa.string_view(), pa.binary())),
        parquet(label=[1] * 3, item_id=pa.array([[7], [0], []], pa.large_list(pa.int16()))),
    ],
)
def test_ids_have_the_same_keys_in_every_type(tmp_path, stored):
    assert read(tmp_path, stored).keys == [*hash_keys("item_id", [7, 0]).reshape(2, 1).tolist(), []]
    assert read(tmp_path, stored, raw_keys="item_id").keys == [[7], [0], []]


@pytest.mark.parametrize("cell", ["1e+17", "1.23457E+11"])
def test_an_id_that_has_lost_digits_is_refused_in_text_too(tmp_path, cell):
    with pytest.raises(InputError, match="f0:2: .* lost its last digits"):
        read(tmp_path, f"label,x\n1,{cell}\n", sparse="x")


@pytest.mark.parametrize("kind", [pa.binary(), pa.large_binary(), pa.binary(8), pa.binary_view()], ids=str)
def test_binary_values_are_hashed_whole(tmp_path, kind):
    values = [number.to_bytes(8, "little") for number in (200, 456, 5)]
    seed = xxhash.xxh64_intdigest(b"x")
    found = read(tmp_path, parquet(label=[1, 0, 1], x=pa.array(values, kind)))
    assert found.keys == [[xxhash.xxh64_intdigest(value, seed)] for value in values]


def test_a_uuid_has_the_key_of_its_text(tmp_path):
    value = uuid.UUID(int=200 << 120)
    found = read(tmp_path, parquet(label=[1], x=pa.array([value.bytes], pa.uuid())))
    assert found.keys == [hash_keys("x", [str(value)]).tolist()]


@pytest.mark.parametrize(
    "values",
    [
        pd.to_datetime([1, 2], unit="D", utc=True),
        pd.to_datetime([1, 2], unit="h").time,
        pd.to_timedelta([1, 2], unit="s"),
        pd.PeriodIndex(["2024-01", "2024-02"], freq="M"),
    ],
)
def test_a_type_whose_text_differs_between_programs_is_named(tmp_path, caplog, values):
    read(tmp_path, pd.DataFrame({"label": [0, 1], "x": values}).to_parquet(), sparse="x")
    assert "give other keys than here: x" in caplog.text


@pytest.mark.parametrize(
    ("cell", "items"),
    [
        ("[1, 2]", [1, 2]),
        ("[ 1  2\n 3]", [1, 2, 3]),
        ("[1. 2.]", [1, 2]),
        ("[np.int64(1), None]", [1]),
        ("['a, b', \"it's\", 'c\\\\d']", ["a, b", "it's", "c\\d"]),
        ('["\\u00e9",null]', ["é"]),
        ("[New York, Oslo]", ["New York", "Oslo"]),
    ],
)
def test_a_printed_list_gives_the_keys_of_its_items(tmp_path, cell, items):
    found = read(tmp_path, pd.DataFrame({"label": 1, "x": [cell, "[]", None]}).to_csv(index=False))
    assert found.keys == [hash_keys("x", items).tolist(), [], []]


@pytest.mark.parametrize(
    ("column", "warns"),
    [
        (lambda label, rng: label, True),
        (lambda label, rng: 1 - label, True),
        (lambda label, rng: label * rng.integers(0, 2, len(label)), True),
        (lambda label, rng: label * rng.random(len(label)), True),
        (lambda label, rng: rng.integers(0, 900, len(label)).astype(str).astype(object) + "u", False),
        (lambda label, rng: (label + rng.random(len(label)) * 8 > 4).astype(int), False),
    ],
)
def test_a_feature_that_gives_the_label_away_is_named(tmp_path, caplog, column, warns):
    data_source(tmp_path, csv(2000, x=column(base(2000)["label"], np.random.default_rng(3))))
    assert ('give the label "label" away' in caplog.text and ": x (" in caplog.text) == warns


def test_one_class_in_the_first_rows_and_a_lone_slot_for_deepfm_are_named(tmp_path, caplog):
    data_source(tmp_path, "label,c\nyes,a\nno,b\n", positive="ja", model="deepfm", dry_run=True)
    assert "one class only" in caplog.text and "Is --positive spelled" in caplog.text
    assert '"c" is the only one' in caplog.text
