"""A server's log, against a plain reading of the format in docs/checkpoints.md."""

import contextlib
import errno
import json
import os
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

from psgpu import InputError, JobError
from psgpu.checkpoint.files.write_log import Log, read_log
from psgpu.checkpoint.records import log_entry_from_json, segment_entry_from_json
from psgpu.system.storage import locate
from tests.checkpoint.inputs import mutated

FIRST_LINE = b"psgpu-log 2\n"
FIRST_LINES = (b"psgpu-log 1\n", FIRST_LINE)
HEAD_BYTES = 24
SECTOR = 512

entries = st.dictionaries(st.text(max_size=4), st.text(max_size=8) | st.integers(0, 2**64 - 1), max_size=3)
records = st.lists(st.tuples(entries.map(lambda entry: {"synced": 0} | entry), st.binary(max_size=20)), max_size=3)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("log") / "log"


def head_of(body, size=None):
    fields = struct.pack("<QQ", len(body) if size is None else size, xxhash.xxh3_64_intdigest(body))
    return fields + xxhash.xxh3_64_digest(fields)


def plain_log(records):
    bodies = [json.dumps(entry).encode() + b"\n" + data + b"\n" for entry, data in records]
    return FIRST_LINE + b"".join(head_of(body) + body for body in bodies)


def plain_reading(log):
    """The whole records at the start of a log, as JSON and data, and the place where they end."""
    found = []
    end = len(FIRST_LINE)
    while True:
        size = int.from_bytes(log[end : end + 8], "little")
        body = log[end + HEAD_BYTES : end + HEAD_BYTES + size]
        if log[end : end + HEAD_BYTES] != head_of(body):
            return found, end
        entry, data = body.split(b"\n", 1)
        found.append((json.loads(entry), data[:-1] if log.startswith(FIRST_LINE) else data))
        end += HEAD_BYTES + size


def looks_unfinished(log, start):
    """Whether a crash can leave these bytes after the last whole record: the start of one, or one with lost sectors."""
    tail = log[start:]
    length = HEAD_BYTES
    if xxhash.xxh3_64_digest(tail[:16]) == tail[16:HEAD_BYTES]:
        length += int.from_bytes(tail[:8], "little")
    if len(tail) < length:
        return True
    if not log.startswith(FIRST_LINE):
        return not any(tail[max(0, length - SECTOR) :])
    sectors = range(start // SECTOR * SECTOR, start + length, SECTOR)
    return not any(tail[length - 1 :]) or not all(any(log[max(start, at) : at + SECTOR]) for at in sectors)


def read(path, last=True):
    return [(entry, bytes(data)) for entry, data, _, _ in read_log(locate(path), whole_bytes=0 if last else None)]


def new_log(path):
    path.write_bytes(FIRST_LINE)
    return contextlib.closing(Log(locate(path), os.open(path, os.O_WRONLY), len(FIRST_LINE)))


def assert_read_plainly(path, log, last):
    path.write_bytes(log)
    if not log.startswith(FIRST_LINES):
        with pytest.raises(InputError, match=f"{path}: (damaged|format version)"):
            read(path, last)
        return
    expected, end = plain_reading(log)
    if end == len(log) or (last and looks_unfinished(log, end)):
        assert read(path, last) == expected
    else:
        with pytest.raises(InputError, match=f"{path}: damaged at byte {end}\\."):
            read(path, last)
    assert path.read_bytes() == log


@settings(max_examples=20)
@given(records)
def test_records_are_written_in_the_documented_format_and_read_back(path, records):
    with new_log(path) as log:
        for entry, data in records:
            log.append(entry, data, sync=False)
    assert path.read_bytes() == plain_log(records)
    assert log.size == path.stat().st_size
    assert read(path, last=False) == records


@settings(max_examples=200)
@given(records.map(plain_log).flatmap(lambda log: mutated(log, [bytes(40)])), st.booleans())
def test_a_mutated_log_gives_its_whole_records_or_names_the_byte(path, log, last):
    assert_read_plainly(path, log, last)


@given(st.sampled_from([b"", *FIRST_LINES]), st.binary() | st.binary(min_size=HEAD_BYTES), st.booleans())
def test_arbitrary_bytes_give_no_record(path, start, rest, last):
    assert_read_plainly(path, start + rest, last)


ORIGIN = b'"origin": {"writer": "a", "sender": "", "sequence": 0}'


@pytest.mark.parametrize(
    ("to_entry", "fields"),
    [(log_entry_from_json, b'"keys": 2'), (segment_entry_from_json, b'"without_embedx": 2, "with_embedx": 3')],
)
@given(data=st.data())
def test_any_body_under_a_right_checksum_is_read_as_it_is_or_refused(path, to_entry, fields, data):
    valid = b'{"table": 1, %s, %s}\ndata' % (fields, ORIGIN)
    body = data.draw(st.sampled_from([b"5\n", b"[" * 100_000, valid]) | st.binary() | mutated(valid))
    path.write_bytes(FIRST_LINE + head_of(body) + body)
    try:
        [(content, found_data)] = read(path)
        entry = to_entry(content, path)
    except InputError as error:
        assert body != valid and str(error).startswith(f"{path}: damaged: ")
        return
    stored_json, _, stored_data = body.partition(b"\n")
    assert found_data == stored_data[:-1]
    assert content == json.loads(stored_json)
    assert entry.table == content["table"]


@pytest.mark.parametrize("size", [2**50, 2**64 - 1])
def test_a_record_that_announces_more_than_the_file_holds_is_unfinished(path, size):
    for last in (True, False):
        assert_read_plainly(path, FIRST_LINE + head_of(b"body", size) + b"body", last)


def write_three(path, data, sync=False):
    """Returns where each record ends."""
    ends = []
    with new_log(path) as log:
        for number in range(3):
            log.append({"number": number}, data, sync)
            ends.append(log.size)
    return ends


def test_a_torn_end_is_passed_over_and_other_damage_is_refused(path):
    ends = write_three(path, b"some data")
    whole = path.read_bytes()
    for place in range(ends[0], len(whole)):
        path.write_bytes(whole[:place])
        assert [record.end for record in read_log(locate(path), 0)] == [end for end in ends if end <= place]

        path.write_bytes(whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :])
        with pytest.raises(InputError, match="damaged at byte"):
            read(path)


@pytest.mark.parametrize("sync", [False, True])
def test_a_lost_sector_ends_the_log_only_where_a_power_cut_can_have_taken_it(path, sync):
    ends = write_three(path, b"x" * 2000, sync)
    whole = path.read_bytes()
    for start in range(SECTOR, len(whole), SECTOR):
        path.write_bytes((whole[:start] + bytes(SECTOR) + whole[start + SECTOR :])[: len(whole)])
        whole_records = sum(end <= start for end in ends)
        last_head_is_sound = start + SECTOR <= ends[1]
        if sync and last_head_is_sound:  # and it says that the others were on the disk
            with pytest.raises(InputError, match="damaged at byte"):
                read(path)
        else:
            assert len(read(path)) == whole_records
        with pytest.raises(InputError, match="damaged at byte"):
            list(read_log(locate(path), whole_bytes=len(whole)))


def test_an_unfinished_record_too_shows_that_zeros_before_it_are_damage(path):
    ends = write_three(path, b"x" * 2000, sync=True)
    killed = path.read_bytes()[: ends[2] - 2001]  # between the last record's line and its data
    zeroed = (ends[0] // SECTOR + 1) * SECTOR
    path.write_bytes(killed[:zeroed] + bytes(SECTOR) + killed[zeroed + SECTOR :])
    with pytest.raises(InputError, match=f"damaged at byte {ends[0]}"):
        read(path)


def test_zeros_of_a_records_own_do_not_make_its_damage_an_unfinished_write(path):
    write_three(path, b"rows" + bytes(100), sync=True)
    path.write_bytes(b"ROWS".join(path.read_bytes().rsplit(b"rows", 1)))
    with pytest.raises(InputError, match="damaged at byte"):
        read(path)


def test_a_log_of_version_1_is_forgiven_only_at_its_very_end(path, caplog):
    body = b"{}\n" + b"rows" + bytes(2000) + b"x" * 2000 + bytes(4)
    record = head_of(body) + body
    for damaged in (record.replace(b"rows", b"ROWS"), record.replace(b"x" * SECTOR, bytes(SECTOR), 1)):
        for records in ([damaged, record], [record, damaged]):
            path.write_bytes(FIRST_LINES[0] + b"".join(records))
            with pytest.raises(InputError, match="damaged at byte"):
                read(path)
    path.write_bytes(FIRST_LINES[0] + record + record[:-1000] + bytes(1000))
    assert len(read(path)) == 1 and "passing over an unfinished write" in caplog.text


def test_a_sync_beside_one_that_fails_does_not_succeed(path, monkeypatch):
    has_begun = threading.Event()

    def fail_slowly_and_once(handle):  # Linux too reports a failure to one call only
        if not has_begun.is_set():
            has_begun.set()
            time.sleep(0.2)
            raise OSError(errno.EIO, "Input/output error")

    with new_log(path) as log, path.open() as file, ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(os, "fsync", fail_slowly_and_once)
        pool.submit(log.sync, file.fileno())
        assert has_begun.wait(60)
        with pytest.raises(OSError, match="an earlier sync has failed"):
            log.sync(file.fileno())
        assert log.synced == 0


def test_a_failed_sync_is_never_forgotten(path):
    reading_end, not_a_file = os.pipe()
    with new_log(path) as log, open(reading_end), open(not_a_file, "w"), path.open() as file:
        with pytest.raises(OSError):
            log.sync(not_a_file)
        with pytest.raises(OSError, match="an earlier sync has failed"):
            log.sync(file.fileno())
        with pytest.raises(JobError, match="an earlier sync has failed"):
            log.append({}, b"", sync=False)
