"""One random table, written by several programs, whole and in uneven files, always gives the same samples."""

import csv
import datetime
import io
import random

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet
from hypothesis import given, settings
from hypothesis import strategies as st

from psgpu.data.samples import Samples
from psgpu.scoring.inputs.frames import FrameParser
from tests.data.reading import read

WORDS = ["a", "Zürich", "New York", 'tv 32"', '"Best of', "x, y", "x;y", "x\ty", "two\nlines", "C:\\tmp", "it's", "NA"]
FIRST_DAY = datetime.datetime(2026, 1, 1)
# By a column's name: its type, and how one of its values is drawn.
KINDS = {
    "price": (pa.float64(), lambda rng: round(rng.uniform(-50, 5000), 2)),
    "rate": (pa.float64(), lambda rng: rng.randrange(1, 9) / 10 ** rng.randrange(1, 9)),
    "views": (pa.int64(), lambda rng: rng.randrange(5000)),
    "kind": (pa.int64(), lambda rng: rng.randrange(-1, 3)),
    "user_id": (pa.int64(), lambda rng: rng.choice([0, 7, 10**11 + 1, 10**15])),
    "zip": (pa.string(), lambda rng: rng.choice(["01234", "00501", "90210"])),
    "title": (pa.string(), lambda rng: rng.choice(WORDS)),
    "row": (pa.string(), lambda rng: f"r{rng.getrandbits(60):x}"),
    "mobile": (pa.bool_(), lambda rng: rng.random() < 0.5),
    "day": (pa.date32(), lambda rng: FIRST_DAY.date() + datetime.timedelta(rng.randrange(3))),
    "hour": (pa.timestamp("us"), lambda rng: FIRST_DAY + datetime.timedelta(hours=rng.randrange(3))),
    "seen": (pa.timestamp("ms"), lambda rng: FIRST_DAY + datetime.timedelta(milliseconds=rng.randrange(10**9))),
    "tags": (pa.list_(pa.int64()), lambda rng: rng.choices(range(9), k=rng.randrange(1, 4))),
    "genres": (pa.list_(pa.string()), lambda rng: rng.choices(["sci fi", "a, b", "it's"], k=rng.randrange(1, 3))),
    "vector": (pa.list_(pa.float64()), lambda rng: [rng.randrange(1, 99, 2) / 4 for _ in range(3)]),
}


def random_table(names, rows, seed):
    rng = random.Random(seed)
    columns = {"label": [rng.randrange(2) for _ in range(rows)], "city": rng.choices("ab", k=rows)}
    for name in names:
        kind, draw = KINDS[name]
        missing = rng.choice([0, 0, 0.3])
        # Each column has a value somewhere, as text cannot show the type of one that has none.
        values = [None if row and rng.random() < missing else draw(rng) for row in range(rows)]
        columns[name] = pa.array(rng.sample(values, rows), kind)
    return pa.table(columns)


def by_pandas(**dialect):
    return lambda table: table.to_pandas().to_csv(**{"index": False} | dialect)


def by_csv(**dialect):
    def write(table):
        text = io.StringIO()
        csv.writer(text, **dialect).writerows([table.column_names, *(row.values() for row in table.to_pylist())])
        return text.getvalue()

    return write


def by_arrow(write, **options):
    def written(table):
        data = io.BytesIO()
        write(table, data, **options)
        return data.getvalue()

    return written


def arrow_csv(table, sink, **options):
    """Arrow writes no lists to CSV, so users print them first."""
    for place, column in enumerate(table.columns):
        if pa.types.is_list(column.type):
            printed = pa.array([cell and str(cell) for cell in column.to_pylist()], pa.string())
            table = table.set_column(place, table.column_names[place], printed)
    pyarrow.csv.write_csv(table, sink, pyarrow.csv.WriteOptions(**options))


WRITERS = {
    "pandas": by_pandas(),
    "pandas, with its index": by_pandas(index=True),
    "pandas, tabs": by_pandas(sep="\t"),
    "pandas, for Europe": by_pandas(sep=";", decimal=",", lineterminator="\r\n"),
    "pandas, all quoted": by_pandas(quoting=csv.QUOTE_ALL),
    "pandas, Parquet": lambda table: table.to_pandas().to_parquet(),
    "csv": by_csv(),
    "csv, tabs": by_csv(dialect="excel-tab"),
    "csv, unix": by_csv(dialect="unix"),
    "csv, text quoted": by_csv(quoting=csv.QUOTE_NONNUMERIC, delimiter="|"),
    "Arrow, CSV": by_arrow(arrow_csv),
    "Arrow, tabs": by_arrow(arrow_csv, delimiter="\t"),
    "Arrow, Parquet": by_arrow(pyarrow.parquet.write_table, row_group_size=7),
    "Arrow, Feather": by_arrow(pyarrow.feather.write_feather),
}


@settings(max_examples=120)
@given(
    names=st.lists(st.sampled_from(list(KINDS)), unique=True, min_size=1, max_size=6),
    rows=st.sampled_from([1, 4, 30, 120]),
    seed=st.integers(0, 10**6),
    writers=st.lists(st.sampled_from(list(WRITERS)), min_size=1, max_size=3),
    data=st.data(),
)
def test_every_writer_and_every_split_gives_the_same_roles_keys_and_numbers(
    tmp_path_factory, names, rows, seed, writers, data
):
    directory = tmp_path_factory.mktemp("table")
    table = random_table(names, rows, seed)
    expected = read(directory, WRITERS["Arrow, Parquet"](table))
    cuts = [0, *sorted(data.draw(st.integers(0, rows)) for _ in writers[1:]), rows]
    files = [WRITERS[name](table[start:stop]) for name, start, stop in zip(writers, cuts, cuts[1:], strict=False)]
    found = read(directory, *files)
    assert found.schema == expected.schema
    assert found.keys == expected.keys and not found.bad and not found.parser.notes
    np.testing.assert_array_equal(found.samples.values, expected.samples.values)

    parser = FrameParser(expected.schema)
    in_memory = Samples.concatenate(list(parser.parse(table.to_pandas())))
    assert in_memory.keys.data.tolist() == expected.samples.keys.data.tolist()
    np.testing.assert_array_equal(in_memory.values[:, 3:], expected.samples.values[:, 3:])


@settings(max_examples=60)
@given(
    rows=st.sampled_from([4, 30, 120]),
    seed=st.integers(0, 10**6),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONE]),
    delimiter=st.sampled_from(",\t"),
)
def test_backslashes_in_place_of_doubled_quotes_lose_no_row(tmp_path_factory, rows, seed, quoting, delimiter):
    directory = tmp_path_factory.mktemp("escapes")
    table = random_table(["title", "price"], rows, seed)
    expected = read(directory, WRITERS["Arrow, Parquet"](table))
    text = by_csv(doublequote=False, escapechar="\\", quoting=quoting, delimiter=delimiter, lineterminator="\n")(table)
    assert read(directory, text, escape="\\").keys == expected.keys
    detected = read(directory, text)
    np.testing.assert_array_equal(detected.samples.values, expected.samples.values)
    if '\\"' in text:  # a doubled backslash alone may as well be two
        assert detected.keys == expected.keys
