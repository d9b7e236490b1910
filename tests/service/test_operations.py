"""Access, limits, and gRPC's standard services."""

import base64
import json
import subprocess
import sys

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import psgpu
from psgpu import Client, InputError, ServiceError
from psgpu.protos import service_pb2 as pb
from tests.making import write_log
from tests.running import ROOT, address_of, program, refusal, serving, started, train_here

GENERATED_CLIENT = """
import sys, grpc, struct, service_pb2, service_pb2_grpc
stub = service_pb2_grpc.ParameterServerStub(grpc.insecure_channel(sys.argv[1]))
sys.stdout.buffer.write(stub.Pull(service_pb2.PullRequest(keys=struct.pack("<2Q", 5, 2**64 - 1)), timeout=30).values)
assert "psgpu" not in sys.modules
"""


@pytest.fixture
def keys(tmp_path):
    for name in ("server", "client"):
        subject = ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1", "-days", "2"]
        files = ["-keyout", tmp_path / f"{name}.key", "-out", tmp_path / f"{name}.pem"]
        subprocess.run(
            [program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, *files],
            check=True,
            capture_output=True,
        )
    (tmp_path / "write").write_text("writer\n")
    return tmp_path


def test_mutual_tls_and_tokens_in_server_client_and_trainer(fleet_desc, keys, monkeypatch):
    monkeypatch.setenv("PSGPU_READ_TOKEN", "reader")
    tls = {"tls_ca": keys / "server.pem", "tls_cert": keys / "client.pem", "tls_key": keys / "client.key"}
    own = {"tls_cert": keys / "server.pem", "tls_key": keys / "server.key", "tls_client_ca": keys / "client.pem"}
    with serving(fleet_desc=fleet_desc, write_token_file=keys / "write", **own) as address:
        for settings in ({}, {"tls_ca": tls["tls_ca"]}, tls | {"tls_ca": keys / "client.pem"}):
            with pytest.raises(ServiceError, match="cannot be reached"):
                Client(address, token="writer", timeout=0.5, **settings)
        options = write_log(keys / "log", [50]).options | {
            "fleet_desc": fleet_desc,
            "hidden": [2],
            "output": keys / "out",
        }
        train_here(**options, servers=address, token_file=keys / "write", **tls)
        monkeypatch.setenv("PSGPU_TOKEN", "reader")
        with Client(address, **tls) as client:
            assert client.pull([2**31], found=True)[1].all()
        assert not any(b"writer" in path.read_bytes() for path in (keys / "out").rglob("*") if path.is_file())
    assert "not a PEM certificate" in refusal("serve", fleet_desc=fleet_desc, **own | {"tls_key": keys / "client.key"})


def test_a_missing_wrong_or_read_token_changes_nothing(fleet_desc, monkeypatch):
    monkeypatch.setenv("PSGPU_READ_TOKEN", "reader")
    monkeypatch.setenv("PSGPU_WRITE_TOKEN", "writer")
    push = pb.PushRequest(keys=bytes(8), grads=bytes(36)).SerializeToString()
    with serving(fleet_desc=fleet_desc) as address, grpc.insecure_channel(address) as channel:
        for token, method, status in (
            (None, "Pull", "UNAUTHENTICATED"),
            ("write", "Push", "UNAUTHENTICATED"),
            *(("reader", method, "PERMISSION_DENIED") for method in ("Push", "AcquireLease", "WriteRows", "Maintain")),
        ):
            metadata = token and [("authorization", f"Bearer {token}")]
            with pytest.raises(grpc.RpcError, match="token") as caught:
                channel.unary_unary(f"/psgpu.v1.ParameterServer/{method}")(
                    push * (method == "Push"), timeout=30, metadata=metadata
                )
            assert caught.value.code().name == status
        with Client(address, token="writer") as client:
            assert not client.pull([0], found=True)[1].any()


@pytest.mark.parametrize("options", [{"listen": "0.0.0.0:0"}, {"metrics_listen": "0.0.0.0:0"}], ids=str)
def test_listening_beyond_loopback_needs_protection(fleet_desc, options):
    with pytest.raises(InputError, match="--insecure"), psgpu.serve(fleet_desc, **options):
        pass


def test_past_max_memory_new_keys_are_refused_and_the_rest_goes_on():
    with (
        psgpu.serve(width=4, rule="naive", rate=1, initial_range=0, max_memory="100K") as address,
        Client(address) as client,
    ):
        client.push(np.arange(1000), np.ones((1000, 4)))
        with pytest.raises(ServiceError, match="--max-memory is 102,400"):
            client.push(np.arange(3000), np.ones((3000, 4)))
        client.push(np.arange(1000), 20 * np.ones((1000, 4)))
        assert client.pull([999, 1000]).tolist() == [[-21] * 4, [0] * 4]


def test_ten_million_keys_in_one_call():
    keys = np.arange(10_000_000) * 7
    with psgpu.serve(width=4, rule="naive", rate=1, initial_range=0) as address, Client(address) as client:
        client.push(keys, np.float32(keys % 1000)[:, None] * np.float32([-1] * 4))
        assert (client.pull(keys)[:, 0] == keys % 1000).all()


@pytest.mark.parametrize("other", ["generated", "grpcurl"])
def test_other_clients_pull_the_same_rows_and_sigterm_drains(fleet_desc, tmp_path, other):
    with started("serve", fleet_desc=fleet_desc) as server, Client(address := address_of(server)) as client:
        client.push([5, -1], np.arange(18).reshape(2, 9) + 1, click=1)
        if other == "generated":
            protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT}/psgpu/protos", "service.proto"]
            subprocess.run([*protoc, "--python_out=.", "--grpc_python_out=."], cwd=tmp_path, check=True)
            values = subprocess.check_output([sys.executable, "-c", GENERATED_CLIENT, address], cwd=tmp_path)
        else:
            request = json.dumps({"keys": base64.b64encode(np.int64([5, -1]).tobytes()).decode()})
            call = [program("grpcurl"), "-plaintext", "-d", request, address, "psgpu.v1.ParameterServer/Pull"]
            values = base64.b64decode(json.loads(subprocess.check_output(call))["values"])
        assert values == client.pull([5, -1]).tobytes() and any(values)
        with grpc.insecure_channel(address) as channel:
            states = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest(), timeout=30)
            assert next(states).status == health_pb2.HealthCheckResponse.SERVING
            server.terminate()
            assert next(states).status == health_pb2.HealthCheckResponse.NOT_SERVING
        assert server.wait(20) == 0
