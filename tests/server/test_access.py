"""TLS, tokens, and the refusal to listen unprotected."""

import subprocess

import grpc
import pytest

import psgpu
from psgpu import Client, InputError, ServiceError
from psgpu.protos import service_pb2 as pb
from tests.making import write_log
from tests.running import program, refusal, serving, train_here


@pytest.fixture
def secrets(tmp_path):
    """A directory with self-signed certificates and their keys, and the write token."""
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


def test_mutual_tls_and_tokens_in_server_client_and_trainer(fleet_desc, secrets, monkeypatch):
    monkeypatch.setenv("PSGPU_READ_TOKEN", "reader")
    tls = {"tls_ca": secrets / "server.pem", "tls_cert": secrets / "client.pem", "tls_key": secrets / "client.key"}
    server_tls = {
        "tls_cert": secrets / "server.pem",
        "tls_key": secrets / "server.key",
        "tls_client_ca": secrets / "client.pem",
    }
    with serving(fleet_desc=fleet_desc, write_token_file=secrets / "write", **server_tls) as address:
        for settings in ({}, {"tls_ca": tls["tls_ca"]}, tls | {"tls_ca": secrets / "client.pem"}):
            with pytest.raises(ServiceError, match="cannot be reached"):
                Client(address, token="writer", timeout=0.5, **settings)
        options = write_log(secrets / "log", [50]).options | {
            "fleet_desc": fleet_desc,
            "hidden": [2],
            "output": secrets / "out",
        }
        train_here(**options, servers=address, token_file=secrets / "write", **tls)
        monkeypatch.setenv("PSGPU_TOKEN", "reader")
        with Client(address, **tls) as client:
            assert client.pull([2**31], found=True)[1].all()
        assert not any(b"writer" in path.read_bytes() for path in (secrets / "out").rglob("*") if path.is_file())
    assert "not a PEM certificate" in refusal(
        "serve", fleet_desc=fleet_desc, **server_tls | {"tls_key": secrets / "client.key"}
    )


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
            metadata = [("authorization", f"Bearer {token}")] if token else None
            request = push if method == "Push" else b""
            with pytest.raises(grpc.RpcError, match="token") as caught:
                channel.unary_unary(f"/psgpu.v1.ParameterServer/{method}")(request, timeout=30, metadata=metadata)
            assert caught.value.code().name == status
        with Client(address, token="writer") as client:
            assert not client.pull([0], found=True)[1].any()


@pytest.mark.parametrize("options", [{"listen": "0.0.0.0:0"}, {"metrics_listen": "0.0.0.0:0"}], ids=str)
def test_listening_beyond_loopback_needs_protection(fleet_desc, options):
    with pytest.raises(InputError, match="--insecure"), psgpu.serve(fleet_desc, **options):
        pass
