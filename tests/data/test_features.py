"""The options that shape a feature's keys, against plain Python."""

import datetime
import io
import itertools
import json
import struct

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

from psgpu import InputError, hash_keys
from psgpu.data.columns import length_columns
from psgpu.data.derived.buckets import fit_edges
from tests.data.reading import data_source, read


def parquet(**columns):
    sink = io.BytesIO()
    pq.write_table(pa.table(columns), sink)
    return sink.getvalue()


def keys(column, values):
    return hash_keys(column, values).tolist() if len(values) else []


def rows_of(ragged):
    return [ragged.data[start:stop].tolist() for start, stop in itertools.pairwise(ragged.offsets)]


def slot(result, name):
    return result.samples.with_slots([result.schema.sparse.index(name)])


def keys_in(result, name):
    return rows_of(slot(result, name).keys)


def crossed(name, *parts):
    def key_of(combination):
        key = xxhash.xxh64_intdigest(name.encode())
        for part in combination:
            key = xxhash.xxh64_intdigest(struct.pack("<Q", part), key)
        return key

    return [key_of(combination) for combination in itertools.product(*parts)]


items = st.lists(st.tuples(st.integers(0, 5) | st.none(), st.sampled_from([-1.5, 0.0, 0.25, 3.0])), max_size=7)
printers = {
    "|": lambda values: "|".join("" if value is None else str(value) for value in values),
    ",": lambda values: str([str(value) if value is not None else "" for value in values]),
    " ": lambda values: " ".join("" if value is None else str(value) for value in values),
}


@settings(max_examples=60)
@given(
    rows=st.lists(st.tuples(st.integers(1, 5) | st.none(), items), min_size=1, max_size=8),
    length=st.integers(1, 4),
    separator=st.sampled_from([None, *printers]),
)
def test_a_history_is_its_last_values_without_padding_under_the_shared_name(tmp_path_factory, rows, length, separator):
    histories = [[value for value, _ in own] for _, own in rows]
    scores = [[score for _, score in own] for _, own in rows]
    table = {"label": [0] * len(rows), "item": pa.array([item for item, _ in rows], pa.int64())}
    options = {"share": "seen=item", "sequence": {"seen": length}, "padding": "seen=0", "key_weights": "seen=scores"}
    if separator:
        table |= {"seen": list(map(printers[separator], histories)), "scores": list(map(printers[separator], scores))}
        content = pa.table(table).to_pandas(integer_object_nulls=True).to_csv(index=False)
        options["lists"] = {"seen": separator}
    else:
        lists = {"seen": pa.array(histories, pa.list_(pa.int64())), "scores": pa.array(scores, pa.list_(pa.float32()))}
        content = parquet(**table, **lists)
    result = read(tmp_path_factory.mktemp("data"), content, cross="item*seen", **options)

    kept = [[(value, score) for value, score in own if value][-length:] for _, own in rows]
    seen = [keys("item", [value for value, _ in own]) for own in kept]
    item = [keys("item", [item] if item else []) for item, _ in rows]
    assert result.bad == []
    assert result.schema.sparse == ("item", "seen", "item*seen")
    assert result.schema.dense == ()
    assert keys_in(result, "item") == item
    assert keys_in(result, "seen") == seen
    assert keys_in(result, "item*seen") == [crossed("item*seen", *parts) for parts in zip(item, seen, strict=True)]
    assert rows_of(slot(result, "seen").weights) == [[score for _, score in own] for own in kept]
    assert set(slot(result, "item*seen").weights.data) <= {1}
    assert result.samples.values[:, length_columns(result.schema).start].tolist() == list(map(len, kept))


def test_a_separator_splits_only_its_own_column(tmp_path):
    result = read(tmp_path, "label,genres,title\n1,a | b|,x|y\n0,,z\n", lists="Genres=|")
    assert keys_in(result, "genres") == [keys("genres", ["a", "b"]), []]
    assert keys_in(result, "title") == [keys("title", ["x|y"]), keys("title", ["z"])]


@pytest.mark.parametrize("lists", ["seen=|,tags=,", "tags=,,seen=|", ["tags=,", "seen=|"]])
def test_a_comma_may_be_a_separator_among_several_entries(tmp_path, lists):
    result = read(tmp_path, 'label,seen,tags\n1,1|2,"a,b"\n', lists=lists)
    assert result.keys == [keys("seen", [1, 2]) + keys("tags", ["a", "b"])]


def test_arrays_as_numpy_pads_and_wraps_them(tmp_path):
    seen = np.arange(1, 41) ** 2
    scores = np.arange(40) / 4
    content = pd.DataFrame({"label": [1], "seen": [seen], "scores": [scores]}).to_csv(index=False)
    result = read(tmp_path, content, lists={"seen": " "}, key_weights="seen=scores")
    assert result.keys == [keys("seen", seen)]
    assert result.samples.weights.data.tolist() == scores.tolist()


@pytest.mark.parametrize("options", [{"slot_dim": "user=4"}, {"time": "ts"}, {"cross": "user*movie"}])
def test_an_option_leaves_the_roles_of_other_columns_alone(tmp_path, options):
    content = "click,user,movie,ts\n" + "".join(f"1,{row % 70},{row % 50},{1700000000 + row}\n" for row in range(100))
    schema = data_source(tmp_path, content, **options).columns.schema
    assert schema.sparse[:2] == ("user", "movie")
    assert schema.dense == ()


@pytest.mark.parametrize(
    ("options", "warns"),
    [
        ({"lists": "seen=;", "sequence": "seen:5"}, True),
        ({"pooling": "seen=mean"}, True),
        ({"lists": "seen=|", "sequence": "seen:5"}, False),
        ({"lists": "seen=|", "sequence": "seen:1"}, False),
    ],
)
def test_lists_that_are_not_split_get_a_warning(tmp_path, caplog, options, warns):
    data_source(tmp_path, TABLE, **options)
    assert ("never have more than one key: seen." in caplog.text) == warns


def test_lists_and_weights_in_a_file_with_decimal_commas(tmp_path):
    content = "label;x;tags;scores;pair\n1;0,5;a|b;0,25|2;1,2\n0;1,5;c;1,5;3,4\n0;2,5;c|d;0.125|1.5;\n1;0;c;1.500;\n"
    result = read(tmp_path, content, lists=["tags=|", "pair=,"], key_weights="tags=scores", max_bad_lines=1)
    assert rows_of(slot(result, "tags").weights) == [[0.25, 2], [1.5], [0.125, 1.5]]
    assert "holds '1.500', which is not a number with a decimal comma" in str(result.bad[0])
    assert keys_in(result, "pair") == [keys("pair", [1, 2]), keys("pair", [3, 4]), []]


def test_json_lists_in_a_csv_file_give_the_keys_of_real_lists(tmp_path):
    lists = [["a b", "c"], [], ["it's"]]
    content = pd.DataFrame({"label": 1, "tags": map(json.dumps, lists)}).to_csv(index=False)
    assert keys_in(read(tmp_path, content, lists="tags=,"), "tags") == [keys("tags", own) for own in lists]


def test_a_key_without_a_weight_is_a_bad_line(tmp_path):
    content = "label,tags,scores\n1,a|b,1|2\n1,a|b,1\n1,a|b,1|\n1,a,x\n1,a,1|2\n1,,\n"
    result = read(tmp_path, content, lists="tags=|", key_weights="tags=scores", max_bad_lines=9)
    assert [fault.line for fault in result.bad] == [3, 4, 5, 6]
    assert str(result.bad[0]) == 'column "scores" holds \'1\', which is not a finite number for each value of "tags"'
    assert rows_of(slot(result, "tags").weights) == [[1, 2], []]


def test_paddles_text_formats_give_sequences(tmp_path):
    result = read(tmp_path, "click:1 item:4 seen:5 seen:9 seen:0 seen:6 seen:7\n", sequence="seen:2", padding="seen=7")
    assert keys_in(result, "seen") == [[9, 6]]
    slots = "".join(f'slots {{ name: "{name}" type: "uint64" is_used: true }}' for name in ("click", "item", "seen"))
    (tmp_path / "feed").write_text(f"multi_slot_desc {{ {slots} }}")
    result = read(tmp_path, "1 1 1 4 4 5 9 6 0\n", data_feed=tmp_path / "feed", sequence="seen:2", share="seen=item")
    assert keys_in(result, "seen") == [[9, 6]]
    assert result.schema.tables[0].slots == ("item",)


def test_criteos_categories_can_share_keys(tmp_path):
    result = read(tmp_path, "\t".join(["1", *"0" * 13, *["68fd1e64"] * 26]) + "\n", share="C2..C25=C1")
    assert result.keys == [keys("C1", ["68fd1e64"]) * 25 + keys("C26", ["68fd1e64"])]


def test_a_cross_of_more_keys_than_a_slot_holds_is_a_bad_line(tmp_path):
    content = parquet(label=[0, 1], a=[list(range(256)), [1]], b=[list(range(256)), [2, 3]])
    result = read(tmp_path, content, cross="a*b", max_bad_lines=1)
    assert list(map(str, result.bad)) == ['the cross "a*b" has 65536 keys; the limit is 65535']
    assert keys_in(result, "a*b") == [crossed("a*b", keys("a", [1]), keys("b", [2, 3]))]


ZONE = datetime.timezone(datetime.timedelta(hours=-7, minutes=-30))
EPOCH = datetime.datetime(1970, 1, 1)
time_forms = {
    "timestamp": lambda times: pa.array(times, pa.timestamp("us")),
    "with a zone": lambda times: pa.array(
        [time and time.replace(tzinfo=ZONE) for time in times], pa.timestamp("us", ZONE)
    ),
    "text": lambda times: [str(time) if time else "NaT" for time in times],
    "text with a zone": lambda times: [time and time.replace(tzinfo=ZONE).isoformat() for time in times],
    "with slashes": lambda times: [time and f"{time.year}/{time.month}/{time.day} {time.hour}:05" for time in times],
    "seconds": lambda times: [time and (time - EPOCH) // datetime.timedelta(seconds=1) for time in times],
    "milliseconds": lambda times: [
        time and str((time - EPOCH) // datetime.timedelta(milliseconds=1)) for time in times
    ],
}
datetimes = st.datetimes(datetime.datetime(1974, 1, 1), datetime.datetime(2099, 12, 31))


@settings(max_examples=60)
@given(datetimes, st.lists(datetimes | st.none(), max_size=5), st.sampled_from(list(time_forms)))
def test_a_time_gives_its_hour_and_weekday_however_it_is_written(tmp_path_factory, first, others, form):
    times = [first, *others]
    result = read(
        tmp_path_factory.mktemp("data"), parquet(label=[1] * len(times), ts=time_forms[form](times)), time="ts"
    )
    assert result.schema.sparse == ("ts_hour", "ts_weekday")
    assert result.schema.dense == ()
    assert result.keys == [keys("ts_hour", [t.hour]) + keys("ts_weekday", [t.weekday()]) if t else [] for t in times]


@pytest.mark.parametrize("text", ["1/2/2026", "2026-02-30", "2026-13-01", "2026-01-31 9:30 PM", "20260131", "soon"])
def test_a_time_that_is_ambiguous_or_impossible_is_refused(tmp_path, text):
    with pytest.raises(InputError, match=f"f0:3: column \"ts\" holds '{text}', which is not a time such as"):
        read(tmp_path, f"label,ts\n1,2026-01-31\n0,{text}\n", time="ts")


@given(st.lists(st.integers(-3, 40).map(lambda x: max(x, 0) ** 2 / 4), max_size=200), st.integers(2, 12))
def test_quantile_buckets_are_never_empty_and_no_more_than_asked(values, buckets):
    edges = fit_edges(np.array([*values, np.nan], np.float32), buckets)
    assert len(edges) < buckets
    assert len(edges) >= min(len(set(values)), buckets) // 2 - 1
    if values:
        assert np.bincount(np.searchsorted(edges, values, side="right"), minlength=len(edges) + 1).min() > 0


def test_a_frequent_value_takes_one_bucket_and_leaves_the_others_to_the_rest():
    assert fit_edges(np.arange(100, dtype=np.float32), 4) == (25, 50, 75)
    assert fit_edges(np.array([0] * 1000 + list(range(1, 91)), np.float32), 4) == (1, 31, 61)


def test_two_dense_features_cannot_give_buckets_of_one_name(tmp_path):
    with pytest.raises(InputError, match='--bucketize: two features would have the name "v_0_bucket"'):
        read(tmp_path, parquet(label=[1], v=[[0.5, 1.5]], v_0=[2.5]), bucketize=True)


def test_quantiles_are_fitted_on_the_untransformed_values_of_all_files(tmp_path):
    files = [parquet(label=[1] * 3, price=prices) for prices in ([0.5, 1.5, None], [100.5, 200.5, None])]
    result = read(tmp_path, *files, bucketize=True, quantiles=2)
    assert result.schema.features[0].edges == (100.5,)
    assert result.keys == [keys("price_bucket", own) for own in ([0], [0], [], [1], [1], [])]


TABLE = "label,bought,item,seen,city,price,scores\n1,0,3,1|2,a,0.5,1|1\n"


def test_a_shared_feature_follows_its_owner_into_a_table_of_another_width(tmp_path):
    options = {"lists": "seen=|", "share": "seen=item", "sequence": "seen:5", "slot_dim": "Item=32,city=4"}
    schema = data_source(tmp_path, TABLE, sparse="item,seen,city,bought", dense="price", **options).columns.schema
    assert [(table.slots, table.width) for table in schema.tables] == [
        (("bought",), 9),
        (("city",), 5),
        (("item",), 33),
    ]
    assert schema.sequences[0].table == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"share": "sen=item"}, '--share: no slot for "sen". Did you mean "seen"?'),
        ({"share": "seen=itm"}, '--share: no slot for "itm"'),
        ({"share": "seen=seen"}, '"seen" cannot share its own keys'),
        ({"share": "seen=item,item=city"}, '"seen" cannot use the keys of "item", which uses those of "city"'),
        ({"share": "seen=item", "slot_dim": "seen=4"}, '"seen" is in table 1 .* and "item" in table 0'),
        ({"share": "bought=item", "raw_keys": "bought"}, '"bought" has raw keys and "item" has hashed ones'),
        ({"share": "seen=item,seen=city"}, "--share gives \"seen\" both 'item' and 'city'"),
        ({"sequence": "seen"}, "--sequence is 'seen'; it must be written as NAME:LENGTH"),
        ({"sequence": "seen:0"}, "--sequence is 0; it must be at least 1"),
        ({"sequence": "seen:5000"}, "it must be at most 4096"),
        ({"sequence": "seen:5"}, "\"seen\" is a sequence, and holds no lists.* --lists 'seen=\\|'"),
        ({"sequence": "label:5"}, '--sequence: slot "label" is not a sparse feature'),
        ({"sequence": "seen:5", "sparse": "item"}, '--sequence: slot "seen" is not a sparse feature'),
        ({"sequence": "seen:5", "pooling": "seen=mean"}, '"seen" is a --sequence, which is not pooled'),
        ({"pooling": "seen=max"}, "--pooling is 'max'; it must be one of sum, mean"),
        ({"padding": "item=x", "raw_keys": "item"}, '--padding: "x" for "item" is not a 64-bit key'),
        ({"key_weights": "seen=score"}, '--key-weights: no slot for "score"'),
        ({"key_weights": "seen=scores", "lists": "seen=|,scores=;"}, '"scores" is split like "seen"'),
        ({"cross": "city"}, '--cross is "city"; it must be two or more features'),
        ({"cross": "city*price"}, '--cross: slot "price" is not a sparse feature.* use price_bucket'),
        ({"lists": "seen=,city=|"}, "--lists is ''; it must be a text that is not empty"),
        ({"key_weights": "city=label"}, 'names the label, "label"'),
        ({"key_weights": "seen=scores"}, 'for each value of "seen", which no --lists splits'),
        ({"time": "when"}, '--time: no slot for "when"'),
        ({"quantiles": 4}, "--quantiles has no effect without --bucketize"),
        ({"slot_dim": "user=4"}, '--slot-dim: no slot for "user"'),
        ({"group": "user", "eval_fraction": 0.5}, '--group: no slot for "user"'),
    ],
)
def test_a_wrong_option_is_refused_by_name(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        data_source(tmp_path, TABLE, **options)


def test_options_that_need_columns_are_refused_for_lines_of_keys(tmp_path):
    with pytest.raises(InputError, match="--key-weights is for tables, and this is slot-value data"):
        data_source(tmp_path, "click:1 item:4 score:0.5\n", key_weights="item=score")
