"""How a shard decodes the bytes of requests. Its methods are called directly, with a guard page behind every array."""

import copy
import math
import struct
from types import SimpleNamespace

import numpy as np
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

from psgpu import InputError, LeaseError
from psgpu.config.paddle.descriptor import parse_descriptor, plain_descriptor
from psgpu.config.server_options import ServerConfig
from psgpu.protos import service_pb2 as pb
from psgpu.rpc import wire
from psgpu.server.shard.shard import Shard
from psgpu.server.shard.shard_state import ShardState
from psgpu.table.layout import Layout
from psgpu.table.sharding import shard_of
from tests.checkpoint.inputs import FLOAT32, KEYS, mutated, stored_rows
from tests.guard_page import guarded_allocations, guarded_text
from tests.making import table_text

WIDTH = 4
VECTORS = plain_descriptor(WIDTH, "naive", 1, vector=True, spread=0)  # a weight is minus the sum of its gradients
CTR = parse_descriptor(table_text(), "test")
LAYOUT = Layout.of(CTR.tables[0])
LEASE = pb.Lease(job="job", generation=1)
ODD_BYTES = [struct.pack("<f", number) for number in (math.nan, math.inf, -1, 3e38)] + [bytes(8), b"\xff" * 8]


def new_shard(descriptor, shards=1, leased=False, **options):
    shard = Shard(ShardState(descriptor, position=(0, shards)), ServerConfig(**options))
    if leased:
        shard.AcquireLease(pb.AcquireLeaseRequest(lease=LEASE, fleet_desc=descriptor.text))
    return shard


@pytest.fixture(scope="module", autouse=True)
def _compiled_kernels():
    """Compile the kernels, which must not happen with guarded allocations."""
    for descriptor in (VECTORS, CTR):
        new_shard(descriptor).state.tables[0].warm_up(clients=True)


def guarded_request(request_type, **fields):
    """A request whose bytes end at a guard page. A real message would copy them."""
    request = request_type(**fields)
    values = {field.name: getattr(request, field.name) for field in request.DESCRIPTOR.fields}
    for name, value in values.items():
        if isinstance(value, bytes):
            values[name] = memoryview(guarded_text(value)).toreadonly()
    return SimpleNamespace(**values)


def unpack(code, data, count=None):
    """The numbers in the bytes. ValueError unless they are whole, and as many as `count`."""
    found, rest = divmod(len(data), struct.calcsize(code))
    if rest or count not in (None, found):
        raise ValueError("wrong size")
    return list(struct.unpack(f"<{found}{code}", data))


def contents(shard):
    rows = shard.state.tables[0].scan(0, 1000).rows
    return rows.keys.tobytes(), rows.rows.tobytes(), rows.history.tobytes()


@st.composite
def perhaps_damaged(draw, fields):
    """The same fields, or with one of them mutated, or with one replaced by arbitrary bytes."""
    name = draw(st.sampled_from([None, *fields]))
    if name is None:
        return fields
    return fields | {name: draw(mutated(fields[name], ODD_BYTES) | st.binary(max_size=40))}


@st.composite
def push_fields(draw):
    keys = draw(st.lists(KEYS | st.integers(0, 2), max_size=5))

    def floats(numbers, count):
        return np.float32(draw(st.lists(numbers, min_size=count, max_size=count))).tobytes()

    fields = {"keys": np.uint64(keys).tobytes(), "grads": floats(FLOAT32, WIDTH * len(keys))}
    for name in ("show", "click", "slot"):
        fields[name] = floats(st.integers(0, 9), len(keys)) if draw(st.booleans()) else b""
    return draw(perhaps_damaged(fields))


def plain_push(keys, grads, show, click, slot):
    """Each key's show, click and weights after a first push, or ValueError if it must be refused."""
    keys = unpack("Q", keys)
    grads = unpack("f", grads, WIDTH * len(keys))
    shows = unpack("f", show, len(keys)) if show else [1] * len(keys)
    clicks = unpack("f", click, len(keys)) if click else [0] * len(keys)
    slots = unpack("f", slot, len(keys)) if slot else []
    if not all(map(math.isfinite, grads + shows + clicks + slots)) or min(shows + clicks, default=0) < 0:
        raise ValueError("wrong value")
    sums = {key: np.zeros(2 + WIDTH) for key in keys}
    for i, key in enumerate(keys):
        sums[key] += [shows[i], clicks[i], *(-grad for grad in grads[i * WIDTH : (i + 1) * WIDTH])]
    with np.errstate(over="ignore"):
        rows = {key: np.float32(row).tolist() for key, row in sums.items()}
    if not np.isfinite(list(rows.values())).all():
        raise ValueError("overflow")
    return rows


@settings(max_examples=200)
@given(push_fields())
def test_a_push_gives_the_plain_sums_or_is_refused_whole(fields):
    shard = new_shard(VECTORS)
    request = guarded_request(pb.PushRequest, **fields)
    try:
        expected = plain_push(**fields)
    except ValueError:
        names_the_place = r"^(keys|grads|show|click|slot) has |^key \d+: |overflow"
        with pytest.raises(InputError, match=names_the_place), guarded_allocations():
            shard.Push(request)
        assert len(shard.state.tables[0]) == 0
        return
    with guarded_allocations():
        shard.Push(request)
        reply = shard.Pull(guarded_request(pb.PullRequest, keys=np.uint64(list(expected)).tobytes(), counts=True))
    assert unpack("f", reply.values) == [number for row in expected.values() for number in row]
    assert len(shard.state.tables[0]) == len(expected)


@st.composite
def write_fields(draw):
    stored = draw(stored_rows(LAYOUT))
    history = stored.history.tobytes() if draw(st.booleans()) else b""
    return draw(perhaps_damaged({"keys": stored.keys.tobytes(), "rows": stored.rows.tobytes(), "history": history}))


def plain_write(keys, rows, history):
    """Each key's show, click and embed_w after a write, or ValueError if it must be refused."""
    keys = unpack("Q", keys)
    words = unpack("f", rows, LAYOUT.words * len(keys))
    if history:
        unpack("f", history, 2 * len(keys))
    if not all(map(math.isfinite, words)):
        raise ValueError("wrong value")
    starts = range(0, len(words), LAYOUT.words)
    return {key: [words[i], words[i + 1], words[i + LAYOUT.weights]] for key, i in zip(keys, starts, strict=True)}


@settings(max_examples=150)
@given(write_fields())
def test_written_rows_are_stored_or_refused_whole(fields):
    shard = new_shard(CTR, leased=True)
    request = guarded_request(pb.WriteRowsRequest, lease=LEASE, **fields)
    try:
        expected = plain_write(**fields)
    except ValueError:
        with pytest.raises(InputError, match=r"^(keys|rows|history) has |a row holds NaN"), guarded_allocations():
            shard.WriteRows(request)
        assert len(shard.state.tables[0]) == 0
        return
    with guarded_allocations():
        shard.WriteRows(request)
        reply = shard.ReadRows(guarded_request(pb.ReadRowsRequest, keys=np.uint64(list(expected)).tobytes()))
    rows = np.frombuffer(reply.rows, np.float32).reshape(-1, LAYOUT.words)
    assert rows[:, [0, 1, LAYOUT.weights]].tolist() == list(expected.values())
    assert len(shard.state.tables[0]) == len(expected)


@given(st.binary(max_size=40) | mutated(np.uint64([5, 6, 5]).tobytes()))
def test_a_pull_of_any_bytes_gives_a_row_for_each_key_or_is_refused(keys):
    shard = new_shard(VECTORS)
    shard.Push(pb.PushRequest(keys=struct.pack("<Q", 5), grads=struct.pack("<4f", 1, 2, 3, 4)))
    request = guarded_request(pb.PullRequest, keys=keys, found=True)
    if len(keys) % 8:
        with pytest.raises(InputError, match=f"keys has {len(keys)} bytes"):
            shard.Pull(request)
        return
    with guarded_allocations():
        reply = shard.Pull(request)
    is_stored = [key == 5 for key in unpack("Q", keys)]
    assert list(reply.found) == is_stored
    rows = [[-1, -2, -3, -4] if stored else [0, 0, 0, 0] for stored in is_stored]
    assert unpack("f", reply.values) == [number for row in rows for number in row]


@pytest.mark.parametrize(
    ("expected_keys", "max_memory", "grows"), [(10_000, None, True), (10_000, "1G", False), (2**64 - 1, None, False)]
)
def test_clearing_sizes_the_index_for_the_expected_keys_where_that_is_safe(expected_keys, max_memory, grows):
    shard = new_shard(CTR, leased=True, max_memory=max_memory)
    clear = pb.MaintainRequest(lease=LEASE, operation="CLEAR", seeds=[1], expected_keys=[expected_keys])
    shard.Maintain(clear)
    assert (shard.state.tables[0].store.nbytes() > 8 * 10_000) == grows


@pytest.fixture(scope="module")
def valid_requests():
    """One for each method, to the first of two shards. They use two keys of that shard."""
    candidates = np.frombuffer(np.arange(20, dtype=np.uint64).tobytes(), np.uint64)
    keys = candidates[shard_of(candidates, 2) == 0][:2].tobytes()
    ones = np.ones(2 * LAYOUT.words, np.float32)
    return {
        "Describe": pb.DescribeRequest(),
        "Pull": pb.PullRequest(keys=keys, counts=True, found=True),
        "Push": pb.PushRequest(keys=keys, grads=ones[:18].tobytes(), show=ones[:2].tobytes(), sender="a", sequence=1),
        "AcquireLease": pb.AcquireLeaseRequest(lease=pb.Lease(job="job", generation=2), fleet_desc=CTR.text),
        "RenewLease": LEASE,
        "ReleaseLease": LEASE,
        "ReadRows": pb.ReadRowsRequest(keys=keys, omit_absent=True),
        "ReadScores": pb.ReadScoresRequest(keys=keys),
        "WriteRows": pb.WriteRowsRequest(keys=keys, rows=ones.tobytes(), lease=LEASE, history=ones[:4].tobytes()),
        "ScanRows": pb.ScanRowsRequest(start=1, selection=pb.DELTA),
        "ScanDeleted": pb.ScanRowsRequest(start=2**64 - 1),
        "Maintain": pb.MaintainRequest(lease=LEASE, operation=pb.MaintainRequest.CLEAR, seeds=[2**64 - 1], selection=2),
        "Locate": pb.LocateRequest(keys=keys),
        "Freeze": pb.FreezeRequest(lease=LEASE),
        "ScanFrozen": pb.ScanFrozenRequest(lease=LEASE),
        "CountRanks": pb.CountRanksRequest(lease=LEASE, keys=1, bounds=keys),
    }


@st.composite
def with_one_field_changed(draw, request):
    """The request's bytes, with another value in one of its arrays, numbers or enums. Protobuf accepts all of these."""
    names = [field.name for field in request.DESCRIPTOR.fields if type(getattr(request, field.name)) in (bytes, int)]
    changed = copy.deepcopy(request)
    if names:
        name = draw(st.sampled_from(names))
        value = getattr(request, name)
        if isinstance(value, bytes):
            setattr(changed, name, draw(mutated(value, ODD_BYTES)))
        else:
            setattr(changed, name, draw(st.integers(0, 7) | st.integers(0, 2**31 - 1)))
    return changed.SerializeToString()


@pytest.mark.parametrize("method", wire.METHODS)
@settings(max_examples=50)
@given(data=st.data())
def test_any_message_is_answered_or_refused_without_a_change(valid_requests, method, data):
    request_type, reply_type = wire.METHODS[method]
    valid = valid_requests[method].SerializeToString()
    message = data.draw(
        st.just(valid)
        | with_one_field_changed(valid_requests[method])
        | mutated(valid, ODD_BYTES)
        | st.binary(max_size=12)
    )
    try:
        request = request_type.FromString(message)
    except DecodeError:
        return  # gRPC refuses it before the shard sees it
    shard = new_shard(CTR, shards=2, leased=True)
    shard.WriteRows(valid_requests["WriteRows"])
    if method == "Push":
        shard.ReleaseLease(LEASE)
    if method == "ScanFrozen":
        shard.Freeze(valid_requests["Freeze"])
    before = contents(shard)
    try:
        with guarded_allocations():
            reply = getattr(shard, method)(request)
    except (InputError, LeaseError):
        assert message != valid
        assert contents(shard) == before
        return
    assert reply.DESCRIPTOR is reply_type.DESCRIPTOR
    reply_type.FromString(reply.SerializeToString())
    if method in wire.READS:
        assert contents(shard) == before
    stored = shard.state.tables[0].scan(0, 1000).rows
    assert np.isfinite(stored.rows).all()
    assert not shard_of(stored.keys, 2).any()
