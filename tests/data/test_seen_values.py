"""What a parser says that its keys stand for. The keys are compared with those of `hash_keys`, or with the formula."""

import datetime
import io
import re
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

from psgpu import hash_keys
from psgpu.data.reader import units
from psgpu.data.seen_values import MAX_VALUES
from psgpu.worker.job_state import Phase
from tests.data.reading import data_source, parquet

CROSSED = " \N{MULTIPLICATION SIGN} "


def noting_parser(source, slots):
    parser = source.format.parser(source.columns, source.options.max_bad_lines)
    parser.note_values_of(slots)
    return parser


def read_with_values(directory, content, slots, **options):
    """Return the noted values, and for each slot the texts of each sample's keys."""
    source = data_source(directory, content, **options)
    parser = noting_parser(source, slots)
    blocks = [parsed.samples for parsed in parser.read(source.files[Phase.TRAIN][0], 0, None)]
    values = parser.noted_values()
    rows = {slot: [] for slot in slots}
    for slot in slots:
        for block in blocks:
            keys = block.with_slots([source.columns.keys.index(slot)]).keys
            rows[slot] += [[values[slot][key] for key in keys[i : i + 1].data.tolist()] for i in range(len(keys))]
    return values, rows


def by_key(column, texts):
    return dict(zip(hash_keys(column, texts).tolist(), texts, strict=True))


def test_text_cells_are_given_as_written_without_their_surrounding_space(tmp_path):
    text = 'label,city,n\n1, Köln ,260.0\n0,,260\n1,"a, ""b""",NA\n0,Köln,007\n'
    values, rows = read_with_values(tmp_path, text, ["city", "n"], sparse="city,n")
    assert values["city"] == by_key("city", ["Köln", 'a, "b"'])
    assert rows == {"city": [["Köln"], [], ['a, "b"'], ["Köln"]], "n": [["260.0"], ["260.0"], [], ["007"]]}


ID = uuid.UUID(int=7)


@pytest.mark.parametrize(
    ("column", "texts"),
    [
        (pa.array([-5, None, 2**63 - 1]), [["-5"], [], [str(2**63 - 1)]]),
        (pa.array([2**64 - 1, 0, 0], pa.uint64()), [[str(2**64 - 1)], ["0"], ["0"]]),
        (pa.array([3, 4, None], pa.int8()), [["3"], ["4"], []]),
        (pa.array([2.0, 0.5, float("nan")]), [["2"], ["0.5"], []]),
        (pa.array([True, False, None]), [["true"], ["false"], []]),
        (pa.array(["b", None, "a"]).dictionary_encode(), [["b"], [], ["a"]]),
        (pa.array(["b", "", "a"], pa.large_string()), [["b"], [], ["a"]]),
        (pa.array([b"ab", b"\xff\x00", b""]), [["ab"], ["0xff00"], []]),
        (pa.array([datetime.date(2026, 1, 31)] * 2 + [None]), [["2026-01-31"], ["2026-01-31"], []]),
        (pa.array([ID.bytes, None, None], pa.uuid()), [[str(ID)], [], []]),
        (pa.array([[1, None, 2], None, [2, 3]]), [["1", "2"], [], ["2", "3"]]),
        (pa.array([["x", ""], [], ["y"]]), [["x"], [], ["y"]]),
    ],
    ids=lambda value: str(getattr(value, "type", "")),
)
def test_typed_columns(tmp_path, column, texts):
    _, rows = read_with_values(tmp_path, parquet(label=[1, 0, 1], c=column), ["c"], sparse="c")
    assert rows["c"] == texts


@pytest.mark.parametrize("kind", ["view", "run ends", "list of dictionary"])
def test_columns_that_only_arrow_files_have(tmp_path, kind):
    texts = pa.array(["b", "b", "a"])
    column = {
        "view": texts.cast(pa.string_view()),
        "run ends": pa.RunEndEncodedArray.from_arrays([2, 3], ["b", "a"]),
        "list of dictionary": pa.ListArray.from_arrays([0, 1, 2, 3], texts.dictionary_encode()),
    }[kind]
    table = pa.table({"label": [1, 0, 1], "c": column})
    file = io.BytesIO()
    with pa.ipc.new_file(file, table.schema) as writer:
        writer.write(table)
    _, rows = read_with_values(tmp_path, file.getvalue(), ["c"], sparse="c")
    assert rows["c"] == [["b"], ["b"], ["a"]]


def test_split_and_printed_lists_and_a_shared_key_space(tmp_path):
    text = "label,item,history,tags\n1,c,a|b|c,\"['x', 'y z']\"\n0,d,0|d,[]\n"
    options = {"lists": "history=|", "share": "history=item", "sequence": "history:2", "padding": "history=0"}
    values, rows = read_with_values(tmp_path, text, ["item", "history", "tags"], **options)
    assert values["item"] == by_key("item", ["c", "d"])
    assert values["history"] == by_key("item", ["b", "c", "d"])  # and neither what was cut off nor the padding
    assert rows["tags"] == [["x", "y z"], []]


def test_a_bad_line_leaves_no_value(tmp_path):
    text = "label,city\n1,Oslo\n7,Rome\n0,Bern,more\n0,Graz\n"
    values, _ = read_with_values(tmp_path, text, ["city"], max_bad_lines=2)
    assert values == {"city": by_key("city", ["Oslo", "Graz"])}


def test_long_values_are_cut_and_stay_apart(tmp_path):
    long = ["x" * 5000 + end for end in "ab"]
    values, _ = read_with_values(tmp_path, f"label,url\n1,{long[0]}\n0,{long[1]}\n", ["url"])
    assert values["url"] == {key: f"{'x' * 200}... (key {key})" for key in by_key("url", long)}


def test_hours_weekdays_and_crosses(tmp_path):
    text = "label,ts,tags,raw\n1,2026-01-31 09:30:00,a|b,7|8|9\n0,2026-02-02 23:00:00,c,\n1,,b|d,7\n"
    options = {"time": "ts", "list_separator": "|", "raw_keys": "raw", "cross": "tags*raw,ts_weekday*tags*ts_hour"}
    slots = ["ts_hour", "ts_weekday", "tags*raw", "ts_weekday*tags*ts_hour"]
    _, rows = read_with_values(tmp_path, text, slots, **options)
    assert rows["ts_hour"] == [["09:00-09:59"], ["23:00-23:59"], []]
    assert rows["ts_weekday"] == [["Saturday"], ["Monday"], []]
    assert rows["tags*raw"] == [
        [f"{tag}{CROSSED}{raw}" for tag in "ab" for raw in "789"],
        [],
        [f"b{CROSSED}7", f"d{CROSSED}7"],
    ]
    assert rows["ts_weekday*tags*ts_hour"][1] == [CROSSED.join(["Monday", "c", "23:00-23:59"])]


def test_a_cross_has_the_key_of_the_values_that_it_names(tmp_path):
    values, _ = read_with_values(tmp_path, "label,a,b\n1,p|q,r|s|t\n0,q,u\n", ["a*b"], list_separator="|", cross="a*b")
    assert len(values["a*b"]) == 7
    for key, text in values["a*b"].items():
        expected = xxhash.xxh64_intdigest(b"a*b")
        for column, value in zip("ab", text.split(CROSSED), strict=True):
            expected = xxhash.xxh64_intdigest(hash_keys(column, [value]).tobytes(), expected)
        assert key == expected


@pytest.mark.parametrize("quantiles", [None, 2, 8])
def test_each_number_lies_in_the_range_of_its_bucket(tmp_path, quantiles):
    numbers = [*range(-70, 70), 0.1, -0.1, 0.5, 1022, 1023, 1447, 1448, 2**20 - 2, 2**20 - 1, 1e30, -1e30]
    text = "label,price\n" + "".join(f"{i % 2},{number}\n" for i, number in enumerate(numbers))
    options = {"dense": "price", "bucketize": "price", "quantiles": quantiles}
    values, rows = read_with_values(tmp_path, text, ["price_bucket"], **options)
    assert len(set(values["price_bucket"].values())) == len(values["price_bucket"]) >= (quantiles or 25)
    for number, (bucket,) in zip(numbers, rows["price_bucket"], strict=True):
        opening, low, high, closing = re.fullmatch(r"([\[(])(\S+), (\S+)([\])])", bucket).groups()
        assert float(low) < number or (opening == "[" and float(low) == number), bucket
        assert number < float(high) or (closing == "]" and float(high) == number), bucket


CELLS = st.one_of(st.just(""), st.text("0123456789abcdef", min_size=8, max_size=8), st.text("xyzé ", max_size=12))


@settings(max_examples=15, derandomize=True, deadline=None)
@given(
    lines=st.lists(st.lists(CELLS, min_size=26, max_size=26), min_size=1, max_size=4), delimiter=st.sampled_from("\t,")
)
def test_criteo_cells(tmp_path_factory, lines, delimiter):
    text = "\nbad line\n".join(delimiter.join(["1", *["5"] * 13, *cells]) for cells in lines) + "\r\n"
    options = {"format": "criteo", "max_bad_lines": 9, "share": "C26=C1"}
    _, rows = read_with_values(tmp_path_factory.mktemp("criteo"), text, ["C1", "C9", "C26"], **options)
    for slot, texts in rows.items():
        cells = [line[int(slot[1:]) - 1].strip() for line in lines]
        assert texts == [[cell] if cell else [] for cell in cells]


def test_the_indexes_of_fields(tmp_path):
    text = f"1 a:4:1 b:0:1 a:-3:1\n# a comment\n0 b:{2**64 - 3}:1 a:5:0\n1 b:0:1 a:4:1 a:6:1\n"
    values, rows = read_with_values(tmp_path, text, ["a", "b"], format="libffm", sparse="a,b")
    assert rows == {"a": [["4", "-3"], [], ["4", "6"]], "b": [["0"], [str(2**64 - 3)], ["0"]]}
    assert values["a"] == by_key("a", ["4", "-3", "6"])


def test_positions_after_an_id(tmp_path):
    options = {"format": "libsvm-positions", "parse_ins_id": True, "sparse": "1,2"}
    _, rows = read_with_values(tmp_path, "a 1 4:1 9:1\nb 0 0:0 4:1\n", ["1", "2"], **options)
    assert rows == {"1": [["4"], []], "2": [["9"], ["4"]]}


def test_made_slots_of_data_that_has_keys(tmp_path):
    options = {"format": "slot-value", "dense": "x", "bucketize": "x", "cross": "city*x_bucket"}
    _, rows = read_with_values(tmp_path, "click:1 city:73 x:1.5\nclick:0 city:9 x:-3.0\n", ["city*x_bucket"], **options)
    assert rows["city*x_bucket"] == [[f"73{CROSSED}[1, 1.83)"], [f"9{CROSSED}(-4.66, -3]"]]


@pytest.mark.parametrize("count", [MAX_VALUES, 5 * MAX_VALUES])
def test_threads_keep_all_values_up_to_the_limit_and_no_more(tmp_path, count):
    users = [f"u{number}" for number in np.random.default_rng(0).permutation(5 * MAX_VALUES) % count]
    text = "label,user,rare\n" + "".join(f"1,{user},a\n" for user in users) + f"0,{users[0]},last\n"
    source = data_source(tmp_path, text, sparse="user,rare")
    (file,) = source.files[Phase.TRAIN]
    parser = noting_parser(source, ["user", "rare"])
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda unit: list(parser.read(file, unit.start, unit.stop)), units([file], source.format, 4)))
    values = parser.noted_values()
    assert len(values["user"]) == MAX_VALUES
    assert values["user"].items() <= by_key("user", users).items()
    assert values["rare"] == by_key("rare", ["a", "last"])
    assert ("user" in parser.noted_values()) == (count == MAX_VALUES)  # or every cached pass would hold them
