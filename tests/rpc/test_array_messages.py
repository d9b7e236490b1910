"""Messages that bypass protobuf, against protobuf itself."""

import numpy as np
import pytest
from google.protobuf.message import DecodeError
from hypothesis import example, given, settings
from hypothesis import strategies as st

from psgpu.protos import service_pb2 as pb
from psgpu.rpc.array_messages import ArrayMessage, parse, parse_in_place
from tests.checkpoint.inputs import mutated

NUMBERS = st.integers(0, 2**64 - 1)
SIZES = st.integers(0, 20) | st.sampled_from([127, 128, 16383, 16384])  # around the lengths of a varint
VALID = pb.WriteRowsRequest(table=300, keys=bytes(range(8)), rows=b"rows", lease=pb.Lease(job="job", generation=7))


def fields_of(request):
    arrays = [bytes(array) for array in (request.keys, request.rows, request.history)]
    return request.table, request.lease.job, request.lease.generation, arrays


def is_view_of(data, field):
    return np.shares_memory(np.frombuffer(data, np.uint8), np.frombuffer(field, np.uint8))


@given(table=NUMBERS, job=st.text(max_size=9), sizes=st.tuples(SIZES, SIZES, SIZES))
@example(table=0, job="", sizes=(2**21, 0, 2**21 - 1))
def test_protobuf_reads_what_was_written_and_no_array_needs_a_copy(table, job, sizes):
    rng = np.random.default_rng(0)
    arrays = dict(zip(("keys", "rows", "history"), map(rng.bytes, sizes), strict=True))
    expected = pb.WriteRowsRequest(table=table, lease=pb.Lease(job=job), **arrays)
    rest = pb.WriteRowsRequest(table=table, lease=pb.Lease(job=job))
    views = {name: np.frombuffer(array, np.uint8) for name, array in arrays.items()}
    data = ArrayMessage(rest, **views).SerializeToString()
    assert pb.WriteRowsRequest.FromString(data) == expected
    parsed = parse_in_place(pb.WriteRowsRequest, data)
    assert fields_of(parsed) == fields_of(expected)
    assert all(is_view_of(data, getattr(parsed, name)) for name, array in arrays.items() if array)


def test_an_array_with_gaps_is_sent_in_row_major_order():
    rows = np.arange(24, dtype=np.float32).reshape(4, 6).T[::2]
    data = ArrayMessage(pb.ReadRowsReply(), rows=rows).SerializeToString()
    assert pb.ReadRowsReply.FromString(data).rows == rows.tobytes()


@pytest.mark.parametrize("table", [0, 1, 2**7, 2**14, 2**21, 2**28, 2**35, 2**42])
def test_the_arrays_of_a_large_message_from_protobuf_are_aligned(table):
    keys = np.arange(20_000, dtype=np.uint64)
    data = pb.ReadRowsRequest(table=table, keys=keys.tobytes()).SerializeToString()
    parsed = np.frombuffer(parse(pb.ReadRowsRequest, data).keys, np.uint64)
    assert parsed.flags.aligned
    assert np.array_equal(parsed, keys)


@settings(max_examples=500)
@given(mutated(VALID.SerializeToString(), [b"\x12\x00", b"\x92\x00\x01k", b"\x80" * 9]) | st.binary(max_size=12))
@example(VALID.SerializeToString() * 20)
@example(b"\x12\x01a\x92\x00\x01b")  # the later keys have a tag of two bytes
@example(b"\x12\x81\x80\x80\x80\x80\x00a")  # a length of six bytes
@example(b"\x3b\x12\x01a\x3c")  # the keys' tag within an unknown group
def test_any_bytes_give_what_protobuf_reads_or_are_refused_alike(data):
    try:
        expected = pb.WriteRowsRequest.FromString(data)
    except DecodeError:
        with pytest.raises(DecodeError):
            parse_in_place(pb.WriteRowsRequest, data)
        return
    assert fields_of(parse_in_place(pb.WriteRowsRequest, data)) == fields_of(expected)
