"""Columns whose repeated values are hashed only once give the keys that hashing each cell gives."""

import io
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from psgpu import InputError
from psgpu.config.slot import Slot
from psgpu.data.formats.cells.cell_arrays import keys_of
from psgpu.data.formats.cells.cell_kernels import GOOD
from psgpu.data.formats.cells.dictionary_keys import DictionaryKeys
from psgpu.data.formats.tables.binary_tables import BATCH_ROWS, read_binary
from psgpu.data.formats.tables.table_block import TableBlock
from psgpu.data.formats.tables.tabular import Tabular
from psgpu.data.paths import find_files
from psgpu.data.samples import Samples
from psgpu.schema import Feature
from tests.data import plain_reading
from tests.data.fuzzing import columns_of, guarded, rows

FORMAT = Tabular("parquet", (Slot("label", holds_keys=False, width=1), Slot("c", holds_keys=True, width=1)))
FEATURE = Feature(name="c", table=0, key_mode="hashed")
TEXTS = ["a", " a ", "", " ", None, "260.0", "TRUE", "Zürich", "68fd1e64"]


def plain_keys(cells):
    keys = [plain_reading.cell_key("c", b"" if cell is None else str(cell).encode(), raw=False) for cell in cells]
    return [[] if key is None else [key] for key in keys]


def listed(found):
    return [[int(key)] if state == GOOD else [] for key, state in zip(found.values, found.states, strict=True)]


def parquet(column, **options):
    data = io.BytesIO()
    table = pa.table({"label": np.ones(len(column)), "C": column})
    pyarrow.parquet.write_table(table, data, compression="none", **options)
    return data.getvalue()


def read_groups(tmp_path, data):
    """Each row's keys, the blocks' sizes, and whether the first block's column came as a dictionary."""
    (tmp_path / "f").write_bytes(data)
    [file] = find_files([tmp_path / "f"])
    parser = FORMAT.parser(columns_of(FORMAT))
    blocks = [parsed.samples for group in range(file.row_groups) for parsed in parser.read(file, group, group + 1)]
    first, *_ = read_binary(file, 0, ["c"], as_dictionaries=["c"])
    is_dictionary = pa.types.is_dictionary(first.table[0].type)
    return rows(Samples.concatenate(blocks).keys), [len(block) for block in blocks], is_dictionary


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), pa.binary()], ids=str)
@pytest.mark.parametrize("checksum", [False, True])
def test_repetitive_texts_are_read_as_a_dictionary(tmp_path, kind, checksum):
    cells = random.Random(0).choices(TEXTS, k=1500)  # each row group has its dictionary in another order
    data = parquet(pa.array(cells).cast(kind), row_group_size=1000, write_page_checksum=checksum)
    assert read_groups(tmp_path, data) == (plain_keys(cells), [1000, 500], True)


def test_a_dictionary_that_grows_or_is_longer_than_a_block_gives_the_same_keys_and_blocks(tmp_path):
    cells = [f"v{row % 9000}" for row in range(7 * BATCH_ROWS)] + [f"{row:030}" for row in range(BATCH_ROWS // 4)]
    data = parquet(cells, dictionary_pagesize_limit=81_000, write_batch_size=16)
    assert read_groups(tmp_path, data) == (plain_keys(cells), [BATCH_ROWS] * 7 + [BATCH_ROWS // 4], True)


@pytest.mark.parametrize(
    ("cells", "options"),
    [([f"v{row}" for row in range(600)], {}), (TEXTS * 100, {"use_dictionary": False}), ([None] * 600, {})],
    ids=["distinct", "stored without a dictionary", "all null"],
)
def test_other_texts_are_read_cell_by_cell(tmp_path, cells, options):
    data = parquet(pa.array(cells, pa.string()), **options)
    assert read_groups(tmp_path, data) == (plain_keys(cells), [len(cells)], False)


def test_a_stored_dictionary_may_repeat_an_entry(tmp_path):
    data = parquet(["aaaa", "bbbb", "cccc"] * 100 + ["dddd"]).replace(b"bbbb", b"aaaa")
    keys, _, _ = read_groups(tmp_path, data)
    assert keys == plain_keys(["aaaa", "aaaa", "cccc"] * 100 + ["dddd"])


def test_an_index_beyond_the_stored_dictionary_is_damage(tmp_path):
    data = parquet(["aaaa"] * 104 + ["bbbb"] * 104 + ["cccc"] * 104)
    run_of_index_2 = b"\xd0\x01\x02"
    assert data.count(run_of_index_2) == 1
    with pytest.raises(InputError, match="the Parquet data is truncated or damaged"):
        read_groups(tmp_path, data.replace(run_of_index_2, b"\xd0\x01\x03"))


def test_damaged_metadata_of_a_text_column_is_an_error(tmp_path):
    data = parquet(TEXTS * 100)
    optional_column = b"\x25\x02\x18\x01C"
    assert data.count(optional_column) == 1
    with pytest.raises(InputError, match="the Parquet data is truncated or damaged"):
        read_groups(tmp_path, data.replace(optional_column, b"\x25\x00\x18\x01C"))


@pytest.mark.parametrize("index_type", [np.int8, np.uint16, np.int32, np.int64])
def test_each_block_gets_the_keys_of_its_own_dictionary(index_type):
    rng = np.random.default_rng(0)
    dictionaries = DictionaryKeys()
    for entries in (TEXTS, TEXTS, TEXTS[::-1], [5, -7, None], TEXTS * 9, TEXTS * 9):
        indices = pa.array(rng.integers(len(entries), size=43).astype(index_type), mask=rng.random(43) < 0.2)
        column = pa.DictionaryArray.from_arrays(indices, entries).slice(3)
        expected = plain_keys(column.to_pylist())
        assert listed(dictionaries.keys_of(column, FEATURE)) == expected
        assert listed(guarded(DictionaryKeys().keys_of, column, FEATURE)) == expected


def test_only_the_rows_that_use_a_bad_entry_are_bad():
    column = pa.DictionaryArray.from_arrays([0, 1, None, 0], ["7", "x", "unused"])
    block = TableBlock(pa.table({"label": [1] * 4, "c": column}), origin=np.arange(1, 5), lines=4, bad=[], size=0)
    parsed = FORMAT.parser(columns_of(FORMAT, raw_keys="c"), most_bad=9).convert(block, "test")
    assert rows(parsed.samples.keys) == [[7], [], [7]]
    [fault] = parsed.bad
    assert (fault.line, str(fault)) == (2, "column \"c\" holds 'x', which is not a 64-bit key")


@pytest.mark.parametrize("index", [-1, 2])
def test_an_index_beyond_a_callers_dictionary_is_refused(index):
    column = pa.DictionaryArray.from_arrays([0, 1, index], ["a", "b"], safe=False)
    with pytest.raises(pa.ArrowIndexError):
        DictionaryKeys().keys_of(column, FEATURE)


def test_repeated_integers_keep_their_keys_among_more_than_are_remembered():
    rng = np.random.default_rng(0)
    values = rng.choice(np.append(rng.integers(-(2**63), 2**63, 9000), [0] * 50), 20_000)
    assert listed(guarded(keys_of, pa.array(values), "c")) == plain_keys(values.tolist())
