"""The client against real servers."""

import itertools
import socket

import grpc
import numpy as np
import pytest
import torch

from psgpu import Client, InputError, ServiceError
from psgpu.client.row_transfer import scan_rows
from psgpu.client.shards import Shards
from psgpu.config.paddle.descriptor import parse_descriptor
from psgpu.protos import service_pb2 as pb
from psgpu.table.layout import Layout
from tests.making import EDGE_KEYS, TRACES, paddle_lines, read_trace, table_config, table_text
from tests.reference import ReferenceTable, assert_same_lines, lines_of
from tests.running import refusal, serving


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    path = tmp_path_factory.mktemp("service") / "fleet"
    path.write_text(table_text() + table_text(number=1) + table_text(number=2))
    with serving(3, fleet_desc=path) as addresses:
        yield addresses


def key_count(servers):
    with Shards(servers, 10) as shards:
        return sum(table.keys for reply in shards.describe() for table in reply.tables)


def push_as_traced(client, operation, table=0):
    """Repeat a push from one of Paddle's traces."""
    rows = operation["merged_push"]
    client.push(
        keys=[int(row["key"]) for row in rows],
        grads=[row["grad"] for row in rows],
        show=[row["show"] for row in rows],
        click=[row["click"] for row in rows],
        slot=[row["slot"] for row in rows],
        table=table,
    )


def test_pushes_reproduce_paddles_rows(shared, tmp_path):
    traces = [read_trace(shared, name) for name in TRACES]
    tables_text = "".join(
        text.replace("accessor {", f"table_id: {number} accessor {{") for number, (text, _) in enumerate(traces)
    )
    (tmp_path / "fleet").write_text(tables_text)
    with serving(fleet_desc=tmp_path / "fleet") as address, Client(address) as client, Shards(address, 10) as shards:
        for table, (_, operations) in zip(parse_descriptor(tables_text, "fleet").tables, traces, strict=True):
            for operation in itertools.takewhile(lambda operation: operation["op"] == "push", operations):
                push_as_traced(client, operation, table.id)
                [stored] = scan_rows(shards, shard=0, table=table.id)
                saved = operation["table_after"]
                assert_same_lines(lines_of(Layout.of(table), stored.keys, stored.rows), paddle_lines(saved))
                delta_scores = dict(zip(stored.keys.tolist(), stored.history[:, 0], strict=True))
                paddles_scores = {int(line.split()[0]): float(line.split()[3]) for line in saved}
                assert delta_scores == pytest.approx(paddles_scores, rel=2e-5)


def test_sharded_pushes_follow_the_reference_in_any_form_of_keys(servers):
    reference = ReferenceTable(table_config())
    rng = np.random.default_rng(0)
    keys = np.array([0, *EDGE_KEYS, 7, 7, 2**63], np.uint64)
    with Client(servers) as client:
        for form in (keys, keys.view(np.int64), keys.tolist(), torch.from_numpy(keys.view(np.int64))):
            grads = rng.normal(size=(8, 9))
            clicks = rng.integers(0, 2, 8)
            client.push(form, grads, click=clicks, slot=4)
            reference.push(keys, grads, np.ones(8), clicks, np.full(8, 4))
            np.testing.assert_allclose(client.pull(form), reference.pull(keys), atol=1e-6)
        assert client.pull([7], counts=True)[0, :2].tolist() == [8, reference.rows[7].click]
        assert client.pull(keys.reshape(2, 4)).shape == (2, 4, 9)
        assert client.pull([]).shape == (0, 9)
        before = key_count(servers)
        assert not client.pull([123456]).any()
        assert key_count(servers) == before


def test_a_call_larger_than_a_message_is_one_update_per_key(servers):
    keys = np.tile(np.arange(200_000), 2)
    with Client(servers) as client:
        client.push(keys, np.ones((len(keys), 9), np.float32), table=1)
        rows = client.pull(keys, table=1, counts=True)
    assert (rows[:, :3] == np.float32([2, 0, -0.05])).all()
    assert np.abs(rows[:, 3:]).max() <= 0.01  # embedx is new: a second update would have moved it
    assert np.histogram(rows[:200_000, 3:], 4, (-0.01, 0.01))[0] == pytest.approx(400_000, rel=0.01)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"grads": np.ones((2, 8))}, r"shape \(2, 8\); these keys need \(2, 9\)"),
        ({"grads": [[1] * 9, [np.nan] * 9]}, "key 2: the gradient is NaN"),
        ({"show": [1, -1]}, "key 2: show or click is negative"),
        ({"click": [1]}, "click has shape"),
        ({"keys": np.float64([1, 2])}, "must be integers"),
        ({"keys": [1, 2**64]}, "64-bit"),
        ({"table": 9}, "no sparse table 9"),
    ],
)
def test_a_bad_push_changes_nothing(servers, arguments, message):
    with Client(servers) as client:
        with pytest.raises(InputError, match=message):
            client.push(**{"keys": [1, 2], "grads": np.ones((2, 9)), "table": 2} | arguments)
        assert not client.pull([1, 2], table=2, counts=True).any()


@pytest.mark.parametrize(
    ("method", "request_", "code"),
    [
        ("Pull", pb.PullRequest(keys=b"123"), "INVALID_ARGUMENT"),
        ("Pull", pb.PullRequest(table=9), "NOT_FOUND"),
        ("Pull", pb.PullRequest(keys=np.arange(9).tobytes()), "INVALID_ARGUMENT"),
        ("Pull", pb.PullRequest(keys=bytes(16_000_000)), "RESOURCE_EXHAUSTED"),
        ("Push", pb.PushRequest(keys=bytes(8), grads=bytes(8)), "INVALID_ARGUMENT"),
        ("Push", pb.PushRequest(keys=bytes(8), grads=np.float32([np.inf] * 9).tobytes()), "INVALID_ARGUMENT"),
        ("WriteRows", pb.WriteRowsRequest(keys=bytes(8), rows=bytes(64)), "FAILED_PRECONDITION"),
    ],
    ids=["part of a key", "no table", "other shards", "too large", "few gradients", "infinite", "no lease"],
)
def test_the_server_checks_what_other_clients_send(servers, method, request_, code):
    with grpc.insecure_channel(servers.split(",")[0]) as channel, pytest.raises(grpc.RpcError) as caught:
        channel.unary_unary(f"/psgpu.v1.ParameterServer/{method}")(request_.SerializeToString(), timeout=30)
    assert caught.value.code().name == code


def test_a_wrong_shard_list_is_refused(servers):
    first, second, third = servers.split(",")
    for addresses in ([second, first, third], [first, second]):
        with pytest.raises(InputError, match="List every shard once, in order"):
            Client(addresses)


def test_a_dead_or_mute_server_is_named():
    with socket.socket() as own:
        own.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{own.getsockname()[1]}"
        with pytest.raises(ServiceError, match=f"{address}: cannot be reached"):
            Client(address, timeout=1)
        own.listen()
        with pytest.raises(ServiceError, match=address):
            Client(address, timeout=1)


def test_a_port_in_use_is_refused(servers, fleet_desc):
    assert "in use" in refusal("serve", fleet_desc=fleet_desc, listen=servers.split(",")[0])
