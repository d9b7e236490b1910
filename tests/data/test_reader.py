"""Cutting files into units, and the threads that parse them."""

import gzip
import io
import threading
import time
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from psgpu import InputError, JobError
from psgpu.config.slot import Slot
from psgpu.data.dialect import Dialect
from psgpu.data.formats.lines.pairs import Pairs
from psgpu.data.formats.tables.binary_tables import BATCH_ROWS
from psgpu.data.formats.tables.tabular import Tabular
from psgpu.data.paths import find_files
from psgpu.data.reader import Reader, Unit, units
from psgpu.system.timers import StageTimers
from tests.data.fuzzing import columns_of
from tests.running import wait_until

SLOTS = (Slot("label", holds_keys=False), Slot("k", holds_keys=True))
TABLE = Tabular("csv", SLOTS)
PAIRS = Pairs("slot-value", SLOTS)
PARSERS = {format: format.parser(columns_of(format, raw_keys="k")) for format in (TABLE, PAIRS)}
TIMEOUT = 120  # the first block may have to wait for the compiler


def as_csv(keys):
    return b"label,k,filler\n" + b"".join(b"1,%d,%s\n" % (key, b"x" * (key % 200)) for key in keys)


def as_parquet(keys, group_rows=70):
    sink = io.BytesIO()
    table = pa.table({"k": pa.array(keys, pa.int64()), "label": pa.array([1] * len(keys), pa.int64())})
    pyarrow.parquet.write_table(table, sink, row_group_size=group_rows)
    return sink.getvalue()


def as_pairs(keys):
    return b"".join(b"label:1 k:%d\n" % key for key in keys)


WRITERS = {
    "plain": as_csv,
    "gzip": lambda keys: gzip.compress(as_csv(keys), compresslevel=1),
    "zstd": lambda keys: pa.compress(as_csv(keys), "zstd", asbytes=True),
    "parquet": as_parquet,
}


def save(directory, *contents):
    for number, content in enumerate(contents):
        (directory / f"f{number}").write_bytes(content)
    dialect = Dialect(names=("label", "k", "filler"), delimiter=",")
    return [file if file.container else replace(file, dialect=dialect) for file in find_files([str(directory)])]


def start(files, share, format, threads, ahead=1000, timers=None):
    return Reader(files, iter(share), PARSERS[format], threads, ahead, timers or StageTimers())


def drain(reader):
    return list(iter(lambda: reader.next(TIMEOUT), None))


def keys_in(blocks):
    return [key for block in blocks for key in block.samples.keys.data.tolist()]


def byte_ranges(file, size):
    return [Unit(0, start, start + size, size) for start in range(0, file.size, size)]


def assert_settles_at(measure, expected):
    wait_until(lambda: measure() >= expected)
    time.sleep(0.1)
    assert measure() == expected


@settings(max_examples=30)
@given(
    kinds_and_rows=st.lists(
        st.tuples(st.sampled_from(list(WRITERS)), st.sampled_from([0, 1, 200, 700])), min_size=1, max_size=4
    ),
    threads=st.integers(1, 5),
    ahead=st.sampled_from([0, 100, 10**6]),
    data=st.data(),
)
def test_any_mix_of_files_gives_every_row_once_and_in_order(tmp_path_factory, kinds_and_rows, threads, ahead, data):
    contents = []
    keys = []
    lines = 0
    for kind, rows in kinds_and_rows:
        own_keys = list(range(len(keys), len(keys) + rows))
        contents.append(WRITERS[kind](own_keys))
        keys += own_keys
        lines += rows if kind == "parquet" else rows + 1
    files = save(tmp_path_factory.mktemp("mix"), *contents, b"")
    all_units = list(units(files, TABLE, threads))
    assert sum(unit.size for unit in all_units) == pytest.approx(sum(file.size for file in files))

    blocks = drain(start(files, all_units, TABLE, threads, ahead))
    assert keys_in(blocks) == keys
    assert sum(block.lines for block in blocks) == lines
    assert sum(block.ends_unit for block in blocks) == len(all_units)

    resumed = data.draw(st.integers(0, len(all_units) - 1))
    first = all_units[resumed].file, all_units[resumed].start
    assert list(units(files, TABLE, threads, first)) == all_units[resumed:]


@settings(max_examples=30)
@given(rows=st.integers(1, 30), size=st.integers(1, 100), threads=st.integers(1, 5))
def test_units_of_any_size_give_every_line_once_and_in_order(tmp_path_factory, rows, size, threads):
    keys = [7**power % 10**12 for power in range(rows)]
    files = save(tmp_path_factory.mktemp("ranges"), as_pairs(keys))
    blocks = drain(start(files, byte_ranges(files[0], size), PAIRS, threads))
    assert keys_in(blocks) == keys
    assert sum(block.lines for block in blocks) == rows


def test_each_thread_begins_at_most_three_units_ahead(tmp_path):
    files = save(tmp_path, as_pairs(range(1, 100)))
    begun = []

    def share():
        for unit in byte_ranges(files[0], 20):
            begun.append(unit)
            yield unit

    reader = start(files, share(), PAIRS, threads=2)
    assert_settles_at(lambda: len(begun), 6)
    first = reader.next(TIMEOUT)
    assert_settles_at(lambda: len(begun), 7)
    assert keys_in([first, *drain(reader)]) == list(range(1, 100))


def test_a_long_unit_is_read_only_some_samples_ahead(tmp_path):
    keys = list(range(8 * BATCH_ROWS))
    files = save(tmp_path, as_parquet(keys, group_rows=len(keys)))
    timers = StageTimers()
    reader = start(files, units(files, TABLE, 1), TABLE, threads=1, ahead=4 * BATCH_ROWS, timers=timers)

    def blocks_read():
        return timers.counts["bytes"] // (16 * BATCH_ROWS)  # a row has two int64s

    assert_settles_at(blocks_read, 3)  # the first to exceed half of `ahead`
    first = reader.next(TIMEOUT)
    assert_settles_at(blocks_read, 4)
    assert keys_in([first, *drain(reader)]) == keys


def test_a_fault_arrives_as_a_block_in_its_place(tmp_path):
    cut_off = gzip.compress(as_pairs(range(2, 500)))[:-20]
    files = save(tmp_path, as_pairs([1]), cut_off, as_pairs([500]))
    before, failed, after = drain(start(files, units(files, PAIRS, 3), PAIRS, threads=3))
    assert (keys_in([before]), keys_in([failed]), keys_in([after])) == ([1], [], [500])
    assert before.fault is None and after.fault is None
    assert isinstance(failed.fault, InputError) and "f1: the gzip data is truncated" in str(failed.fault)
    assert failed.ends_unit


def test_the_timeout_names_the_file_that_is_waited_for(tmp_path):
    quick, slow = save(tmp_path, as_pairs([1]), as_pairs([2]))
    wait_for_signal = f"for i in $(seq 6000); do [ -e {tmp_path}/go ] && break; sleep 0.02; done; cat"
    files = [quick, replace(slow, command=wait_for_signal)]
    reader = start(files, units(files, PAIRS, 2), PAIRS, threads=2)
    try:
        assert keys_in([reader.next(TIMEOUT)]) == [1]
        with pytest.raises(JobError, match="f1: no data could be read in 0.05 s"):
            reader.next(0.05)
    finally:
        (tmp_path / "go").touch()
    assert keys_in(drain(reader)) == [2]


@pytest.mark.parametrize("group_rows", [100, 4 * BATCH_ROWS], ids=["between units", "within a unit"])
def test_close_ends_the_waiting_threads(tmp_path, group_rows):
    keys = list(range(8 * BATCH_ROWS))
    files = save(tmp_path, as_parquet(keys, group_rows))
    others = set(threading.enumerate())
    reader = start(files, units(files, TABLE, 2), TABLE, threads=2)
    threads = set(threading.enumerate()) - others
    reader.next(TIMEOUT)
    assert len(threads) == 2 and all(thread.is_alive() for thread in threads)
    reader.close()
    wait_until(lambda: not any(thread.is_alive() for thread in threads))
    assert len(keys_in(drain(reader))) < len(keys) - BATCH_ROWS
