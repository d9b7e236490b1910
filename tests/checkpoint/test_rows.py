"""Row files: what comes back from them, and what damage does."""

import numpy as np
import pyarrow as pa
import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

from psgpu import InputError
from psgpu.checkpoint.records import FileRecord
from psgpu.checkpoint.rows.row_files import read_key_file, read_row_file, write_key_file, write_row_file
from psgpu.config.table_config import RULES
from psgpu.system.storage import locate
from psgpu.table.layout import Layout, StoredRows
from psgpu.table.sparse_table import Table
from tests.checkpoint.inputs import mutated, stored_rows
from tests.guard_page import guarded_allocations
from tests.making import table_config

CASES = [
    *({"rule": rule} for rule in RULES),
    {"rule": "adam", "embed_rule": "naive", "dim": 3, "accessor": "CtrDoubleAccessor"},
    {"rule": "adagrad", "dim": 19, "accessor": "DownpourSparseValueAccessor"},
    {"dim": 0},
    {"score": "show_scale: false zero_init: false nonclk_coeff: 0.3"},
]
layouts = st.sampled_from([Layout.of(table_config(**case)) for case in CASES])


def filled(**case):
    """A table after some pushes, in which some rows have embedx and some do not."""
    table = Table(table_config(threshold=1, **case), seed=1)
    rng = np.random.default_rng(0)
    for _ in range(3):
        keys = rng.integers(2**63, 2**63 + 300, 200, np.uint64)
        counts = rng.random((200, 3), np.float32)
        grads = rng.random((200, table.config.width), np.float32)
        table.push(keys, counts, grads)
    return table


def as_bytes(batches):
    return [b"".join(getattr(batch, name).tobytes() for batch in batches) for name in StoredRows._fields]


class SmallFile:
    """A valid row file of two batches, whose bytes a test may replace."""

    def __init__(self, directory):
        table = filled()
        self.path = directory / "rows"
        self.layout = table.layout
        self.record = write_row_file(
            locate(self.path), self.layout, [table.scan(0, 3).rows, table.scan(len(table) - 3, 3).rows]
        ).file
        self.data = self.path.read_bytes()

    def read(self, data, record):
        self.path.write_bytes(data)
        return list(read_row_file(locate(self.path.parent), record, self.layout))


@pytest.fixture(scope="module")
def small_file(tmp_path_factory):
    return SmallFile(tmp_path_factory.mktemp("rows"))


def record_of(data):
    return FileRecord(name="rows", size=len(data), xxh3=xxhash.xxh3_64_hexdigest(data))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_rows_come_back_to_the_bit(tmp_path, case):
    table = filled(**case)
    rows = table.scan(0, 1000).rows
    written = write_row_file(
        locate(tmp_path / "rows"), table.layout, [table.scan(0, 100).rows, table.scan(100, 1000).rows]
    )
    copy = Table(table.config, seed=1)
    for batch in read_row_file(locate(tmp_path), written.file, table.layout):
        copy.restore(batch)
    assert as_bytes([copy.scan(0, 1000).rows]) == as_bytes([rows])
    columns = pa.ipc.open_stream(tmp_path / "rows").read_all().to_pydict()
    assert written.keys == len(table)
    assert columns["key"] == rows.keys.tolist()
    assert len([embedx for embedx in columns["embedx"] if embedx]) == table.store.keys_with_embedx


@settings(max_examples=50)
@given(layouts, st.data())
def test_any_batches_of_rows_and_keys_come_back(small_file, layout, data):
    batches = data.draw(st.lists(stored_rows(layout), max_size=3))
    directory = locate(small_file.path.parent)
    rows_file = write_row_file(directory / "any", layout, batches).file
    keys_file = write_key_file(directory / "keys", [batch.keys for batch in batches]).file
    with guarded_allocations():
        rows = list(read_row_file(directory, rows_file, layout))
    assert as_bytes(rows) == as_bytes(batches)
    keys = [key for batch in read_key_file(directory, keys_file) for key in batch.tolist()]
    assert keys == [key for batch in batches for key in batch.keys.tolist()]


@pytest.mark.parametrize("case", [{}, {"rule": "adam", "dim": 3, "accessor": "CtrDoubleAccessor"}], ids=str)
def test_nan_or_inf_in_any_field_is_refused(tmp_path, case):
    table = filled(**case)
    layout = table.layout
    fields = [*range(layout.slot + 1), *range(layout.weights, layout.end)]
    for word in fields:
        batch = table.scan(0, 1000).rows
        row = batch.rows[:, layout.has_embedx].argmax()
        if word < layout.slot:
            layout.counts(batch.rows)[row, word // layout.count_words] = np.nan
        else:
            batch.rows[row, word] = -np.inf
        file = write_row_file(locate(tmp_path / "rows"), layout, [batch]).file
        with pytest.raises(InputError, match="rows: damaged: a row holds NaN or Inf"):
            list(read_row_file(locate(tmp_path), file, layout))


def test_any_damage_names_the_file(tmp_path):
    table = filled()
    path = tmp_path / "rows"
    file = write_row_file(locate(path), table.layout, [table.scan(0, 1000).rows]).file
    whole = path.read_bytes()
    places = [*range(0, 1500, 7), len(whole) - 99]  # the schema, the batch's header and a value
    flipped = [whole[:place] + bytes([whole[place] ^ 0x55]) + whole[place + 1 :] for place in places]
    for data in [whole[:-1], *flipped]:
        path.write_bytes(data)
        with pytest.raises(InputError, match=f"{path}: damaged"):
            list(read_row_file(locate(tmp_path), file, table.layout))


@settings(max_examples=200)
@given(st.data())
def test_a_mutated_file_is_refused(small_file, data):
    changed = data.draw(mutated(small_file.data))
    changed = changed[: len(small_file.data)].ljust(len(small_file.data), b"\0")  # or its size would give it away
    if changed != small_file.data:
        with pytest.raises(InputError, match=f"{small_file.path}: damaged"), guarded_allocations():
            small_file.read(changed, small_file.record)


@settings(max_examples=200)
@given(st.data())
def test_any_bytes_under_a_right_checksum_give_what_arrow_reads_or_are_refused(small_file, data):
    changed = data.draw(mutated(small_file.data) | st.binary())
    try:
        with guarded_allocations():
            batches = small_file.read(changed, record_of(changed))
    except InputError as error:
        assert str(error).startswith(f"{small_file.path}: ")
        return
    columns = pa.ipc.open_stream(changed).read_all()
    assert [key for batch in batches for key in batch.keys.tolist()] == columns["key"].to_pylist()
    if batches:
        rows = np.concatenate([batch.rows for batch in batches])
        assert np.isfinite(rows).all()
        assert rows[:, 0].tolist() == columns["show"].to_pylist()
        embedx = rows[
            rows[:, small_file.layout.has_embedx] == 1, small_file.layout.embedx : small_file.layout.embed_state
        ]
        assert embedx.ravel().tolist() == [number for row in columns["embedx"].to_pylist() for number in row]


def test_a_column_of_another_type_is_refused(small_file):
    table = pa.ipc.open_stream(small_file.data).read_all()
    table = table.set_column(table.column_names.index("show"), "show", table["show"].cast(pa.float64()))
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    data = sink.getvalue().to_pybytes()
    with pytest.raises(InputError, match='rows: damaged: column "show" is of type double, not float'):
        small_file.read(data, record_of(data))
