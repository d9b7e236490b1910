"""A server's log, against a plain reading of the format in docs/checkpoints.md."""

import contextlib
import json
import struct
from dataclasses import asdict

import pytest
import xxhash
from hypothesis import example, given, settings
from hypothesis import strategies as st

from psgpu import InputError
from psgpu.checkpoint.records import OperationEntry, RowsEntry, WriteOrigin
from psgpu.checkpoint.write_log import Log, read_log
from psgpu.system.storage import locate
from tests.checkpoint.inputs import mutated

FIRST_LINE = b"psgpu-log 1\n"
HEAD_BYTES = 24

counts = st.integers(0, 2**64 - 1)
origins = st.builds(WriteOrigin, writer=st.text(max_size=4), sender=st.text(max_size=4), sequence=counts)
rows_entries = st.builds(RowsEntry, table=counts, keys=counts, origin=origins)
operation_entries = st.builds(OperationEntry, fleet_desc=st.text(max_size=8))
records = st.lists(st.tuples(rows_entries | operation_entries, st.binary(max_size=20)), max_size=3)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("log") / "log"


def head_of(body, size=None):
    fields = struct.pack("<QQ", len(body) if size is None else size, xxhash.xxh3_64_intdigest(body))
    return fields + xxhash.xxh3_64_digest(fields)


def plain_log(records):
    bodies = [json.dumps(asdict(entry)).encode() + b"\n" + data for entry, data in records]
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
        found.append((json.loads(entry), data))
        end += HEAD_BYTES + size


def looks_unfinished(tail):
    """Whether a crash can leave these bytes after the last whole record: the start of one, or zeros."""
    if len(tail) < HEAD_BYTES or not any(tail):
        return True
    head_is_sound = xxhash.xxh3_64_digest(tail[:16]) == tail[16:HEAD_BYTES]
    return head_is_sound and len(tail) < HEAD_BYTES + int.from_bytes(tail[:8], "little")


def read(path, last=True):
    return [(asdict(entry), data) for entry, data in read_log(locate(path), last)]


def assert_read_plainly(path, log, last):
    path.write_bytes(log)
    if not log.startswith(FIRST_LINE):
        with pytest.raises(InputError, match=f"{path}: (damaged|format version)"):
            read(path, last)
        assert path.read_bytes() == log
        return
    expected, end = plain_reading(log)
    if end == len(log) or (last and looks_unfinished(log[end:])):
        assert read(path, last) == expected
        assert path.read_bytes() == log[:end]
    else:
        with pytest.raises(InputError, match=f"{path}: damaged at byte {end}\\."):
            read(path, last)
        assert path.read_bytes() == log


@settings(max_examples=20)
@given(records)
def test_records_are_written_in_the_documented_format_and_read_back(path, records):
    with contextlib.closing(Log(locate(path))) as log:
        for entry, data in records:
            log.append(entry, data[:5], data[5:], sync=False)
    assert path.read_bytes() == plain_log(records)
    assert log.size == path.stat().st_size
    assert list(read_log(locate(path), last=False)) == records


@settings(max_examples=200)
@given(records.map(plain_log).flatmap(lambda log: mutated(log, [bytes(40)])), st.booleans())
def test_a_mutated_log_gives_its_whole_records_or_names_the_byte(path, log, last):
    assert_read_plainly(path, log, last)


@given(st.sampled_from([b"", FIRST_LINE]), st.binary() | st.binary(min_size=HEAD_BYTES), st.booleans())
def test_arbitrary_bytes_give_no_record(path, start, rest, last):
    assert_read_plainly(path, start + rest, last)


@given(st.binary() | mutated(b'{"table": 1, "keys": 2, "origin": {"writer": "a", "sender": "", "sequence": 0}}\ndata'))
@example(b"5\n")
@example(b"[" * 100_000)
def test_any_body_under_a_right_checksum_is_read_as_it_is_or_refused(path, body):
    path.write_bytes(FIRST_LINE + head_of(body) + body)
    try:
        [(entry, data)] = read(path)
    except InputError as error:
        assert str(error).startswith(f"{path}: damaged: ")
        return
    stored_json, _, stored_data = body.partition(b"\n")
    stored = json.loads(stored_json)
    assert data == stored_data
    assert (entry["table"], entry["keys"]) == (stored["table"], stored["keys"])
    assert entry["origin"]["writer"] == stored["origin"]["writer"]


@pytest.mark.parametrize("size", [2**50, 2**64 - 1])
def test_a_record_that_announces_more_than_the_file_holds_is_unfinished(path, size):
    for last in (True, False):
        assert_read_plainly(path, FIRST_LINE + head_of(b"body", size) + b"body", last)


def test_a_torn_end_is_cut_off_and_other_damage_is_refused(path):
    ends = []
    with contextlib.closing(Log(locate(path))) as log:
        for number in range(3):
            log.append(OperationEntry(fleet_desc=str(number)), b"some data", sync=False)
            ends.append(log.size)
    whole = path.read_bytes()
    for place in range(ends[0], len(whole)):
        path.write_bytes(whole[:place])
        ends_left = [end for end in ends if end <= place]
        assert len(read(path)) == len(ends_left)
        assert path.stat().st_size == ends_left[-1]

        path.write_bytes(whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :])
        with pytest.raises(InputError, match="damaged at byte"):
            read(path)
