"""Running psgpu-score: health and metadata, access, overload, slow peers, lost servers and the drain."""

import json
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import psgpu
from psgpu import InputError
from psgpu.config.score_options import ScoreConfig
from psgpu.scoring.service.score_server import ScoreServer
from psgpu.server.port import peer_limits
from tests.making import table_text
from tests.running import address_of, free_ports, program, refusal, serving, started, wait_until
from tests.scoring.shop import arrays_of, clicks, curl, infer, json_of, scoring, scoring_here, trained, triton
from tests.scoring.waiting_models import FAILING_PRICE, NAN_PRICE, WAITING_PRICE
from tests.server.test_access import secrets  # noqa: F401 (a fixture)

pytestmark = pytest.mark.xdist_group("score operations")

INFER = "/v2/models/psgpu/infer"
ROWS = clicks(3, seed=4)
GOOD = arrays_of(ROWS)


def priced(price):
    return GOOD | {"price": np.full(3, price, np.float32), "price.lengths": np.ones(3, np.int64)}


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return tmp_path_factory.mktemp("gate") / "gate"


@pytest.fixture(scope="module")
def job(gate, tmp_path_factory):
    model = {"model": f"{Path(__file__).with_name('waiting_models.py')}:Held", "model_arg": {"gate": str(gate)}}
    return trained(tmp_path_factory.mktemp("job"), dense_transform="none", **model)


def wait_for_requests_at(gate, count):
    wait_until(lambda: gate.exists() and len(gate.read_text().splitlines()) == count)


def test_health_and_metadata(job):
    with scoring_here(load=job, name="shop.v1") as server:
        for transport in ("grpc", "http"):
            as_json = {"as_json": True} if transport == "grpc" else {}
            with triton(transport).InferenceServerClient(getattr(server, transport)) as client:
                assert client.is_server_live() and client.is_server_ready()
                assert client.is_model_ready("shop.v1") and client.is_model_ready("shop.v1", "1")
                assert not client.is_model_ready("psgpu") and not client.is_model_ready("shop.v1", "2")
                assert client.get_server_metadata(**as_json)["version"] == psgpu.__version__
                model = client.get_model_metadata("shop.v1", **as_json)
            inputs = {own["name"]: (own["datatype"], list(map(int, own["shape"]))) for own in model["inputs"]}
            assert inputs == {
                **dict.fromkeys(["user", "item", "history", "tags"], ("BYTES", [-1])),
                **dict.fromkeys(["history.lengths", "tags.lengths"], ("INT64", [-1])),
                "price": ("FP32", [-1]),
                "vector": ("FP32", [-1, 2]),
            }
            assert [own["name"] for own in model["outputs"]] == ["prediction", "click"]
            assert model["versions"] == ["1"]
        with grpc.insecure_channel(server.grpc) as channel:
            health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=30)
        assert health.status == health_pb2.HealthCheckResponse.SERVING


def test_a_client_that_learns_the_protocol_by_reflection(job):
    method = "inference.GRPCInferenceService/ModelMetadata"
    with scoring_here(load=job) as server:
        reply = subprocess.check_output(
            [program("grpcurl"), "-plaintext", "-d", '{"name": "psgpu"}', server.grpc, method]
        )
    assert json.loads(reply)["platform"] == "psgpu"


def test_tokens_and_mutual_tls_on_both_ports(job, secrets, monkeypatch):  # noqa: F811
    monkeypatch.setenv("PSGPU_READ_TOKEN", "reader")
    tls = {
        "tls_cert": secrets / "server.pem",
        "tls_key": secrets / "server.key",
        "tls_client_ca": secrets / "client.pem",
    }
    with scoring_here(load=job, **tls) as server:
        url = f"https://{server.http}"
        trusting = ["--cacert", secrets / "server.pem"]
        certified = [*trusting, "--cert", secrets / "client.pem", "--key", secrets / "client.key"]
        bearer = ["--header", "Authorization: Bearer reader"]
        assert curl(url + INFER, json_of(ROWS), *certified, *bearer)[0] == 200
        assert curl(url + INFER, json_of(ROWS), *trusting, *bearer)[0] == 0  # no handshake
        assert server.curl(INFER, json_of(ROWS), *bearer)[0] == 0
        for header in ("Authorization: Bearer wrong", "Authorization: Bearer é", "Other: none"):
            status, reply = curl(url + INFER, json_of(ROWS), *certified, "--header", header)
            assert status == 401 and "token" in reply["error"]
        assert curl(url + "/v2/models/psgpu", None, *certified)[0] == 401
        assert curl(url + "/v2/health/ready", None, *certified)[0] == 200

        files = {"root_certificates": "server.pem", "certificate_chain": "client.pem", "private_key": "client.key"}
        client = {"ssl": True} | {name: str(secrets / file) for name, file in files.items()}
        result = infer("grpc", server.grpc, GOOD, client_options=client, headers={"authorization": "Bearer reader"})
        assert result.as_numpy("prediction").shape == (3,)
        with pytest.raises(triton("grpc").InferenceServerException, match="UNAUTHENTICATED.*a token is required"):
            infer("grpc", server.grpc, GOOD, client_options=client)


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"http_listen": "0.0.0.0:0"}, "--http-listen 0.0.0.0:0 is beyond loopback"),
        ({"listen": "0.0.0.0:0"}, "--listen 0.0.0.0:0 is beyond loopback"),
        ({"follow": "models"}, "give either --load or --follow"),
        ({"name": "a/b"}, '--name is "a/b"'),
        ({"servers_tls_ca": "ca.pem"}, "--servers-tls-ca has no effect without --servers"),
        ({"load": "no/such"}, "no/such: no such directory"),
    ],
)
def test_wrong_options(job, options, cause):
    with pytest.raises(InputError, match=cause):
        ScoreServer(ScoreConfig(**{"load": job} | options))


def test_a_port_in_use_is_refused_in_one_line(job):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        assert f"cannot listen on {address}" in refusal("score", load=job, http_listen=address)


def test_overload_is_refused_at_once_and_health_is_still_answered(job, gate):
    with scoring_here(load=job, threads=2, max_queue=1) as server, ThreadPoolExecutor(8) as threads:
        try:
            held = [threads.submit(server.infer, transport, priced(WAITING_PRICE)) for transport in ("grpc", "http")]
            wait_for_requests_at(gate, 2)  # so two are scored at once
            more = [threads.submit(server.curl, INFER, json_of(ROWS)) for _ in range(3)]
            wait_until(lambda: sum(request.done() for request in more) == 2)
            with pytest.raises(triton("grpc").InferenceServerException, match="UNAVAILABLE.*overloaded"):
                server.infer("grpc", GOOD)
            assert server.curl("/v2/health/ready")[0] == 200
            with triton("grpc").InferenceServerClient(server.grpc) as client:
                assert client.is_server_ready()
        finally:
            gate.unlink()
        assert sorted(request.result()[0] for request in more) == [200, 503, 503]
        assert all(request.result().as_numpy("prediction").shape == (3,) for request in held)
        assert server.metrics()['psgpu_calls_total{method="ModelInfer",status="UNAVAILABLE"}'] == 3


def test_a_bug_in_the_model_fails_its_request_alone(job, caplog):
    with scoring_here(load=job) as server:
        with pytest.raises(triton("http").InferenceServerException, match="500.*KeyError.*a bug of the user's"):
            server.infer("http", priced(FAILING_PRICE))
        with pytest.raises(triton("grpc").InferenceServerException, match="INTERNAL.*row 1: .* prediction is NaN"):
            server.infer("grpc", priced([1, NAN_PRICE, 2]))
        assert server.curl(INFER, json_of(ROWS))[0] == 200
    assert "waiting_models.py" in caplog.text


def test_slow_and_silent_http_peers_hold_up_nobody_and_are_dropped(job, monkeypatch):
    monkeypatch.setattr(peer_limits, "SLOW_SECONDS", 0)
    monkeypatch.setattr(peer_limits, "LONGEST_SECONDS", 1)
    monkeypatch.setattr(peer_limits, "HANDSHAKE_SECONDS", 1)
    starts = [b"", b"POST /v2", f"POST {INFER} HTTP/1.1\r\nHost: x\r\nContent-Length: 100\r\n\r\n{{".encode()]
    with scoring_here(load=job, threads=1, max_queue=0) as server:
        connections = [socket.create_connection(server.http.split(":"), timeout=30) for _ in starts]
        for connection, start in zip(connections, starts, strict=True):
            connection.sendall(start)
        assert server.curl(INFER, json_of(ROWS))[0] == 200
        for connection in connections:
            with connection:
                assert connection.recv(1) == b""


def test_embedding_servers_that_are_away_or_do_not_fit(job, tmp_path):
    address = f"127.0.0.1:{free_ports(1)[0]}"
    rows = {"load": job, "read_only": True, "listen": address}
    with started("serve", **rows) as first:
        address_of(first)
        with scoring_here(load=job, servers=address, servers_timeout=0.5) as server:
            scored = server.curl(INFER, json_of(ROWS))
            first.kill()
            first.wait()
            status, reply = server.curl(INFER, json_of(ROWS))
            assert status == 503 and address in reply["error"]
            with serving(**rows):
                wait_until(lambda: server.curl(INFER, json_of(ROWS)) == scored)
    (tmp_path / "other").write_text(table_text(dim=3))
    with serving(fleet_desc=tmp_path / "other") as other, pytest.raises(InputError, match="that of --servers has 4"):
        ScoreServer(ScoreConfig(load=job, servers=other))


def test_sigterm_lets_requests_in_progress_finish(job, gate):
    with scoring(load=job, threads=2) as server, ThreadPoolExecutor(2) as threads:
        try:
            held = [threads.submit(server.infer, transport, priced(WAITING_PRICE)) for transport in ("grpc", "http")]
            wait_for_requests_at(gate, 2)
            server.process.send_signal(signal.SIGTERM)
            wait_until(lambda: server.curl("/v2/health/ready")[0] != 200)
        finally:
            gate.unlink()
        first, second = (request.result().as_numpy("prediction") for request in held)
        assert first.tolist() == second.tolist()
        assert server.process.wait(30) == 0
        assert server.process.stderr.read() == ""
