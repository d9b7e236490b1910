"""Clients that know only the protocol, and gRPC's standard services."""

import base64
import json
import subprocess
import sys

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from psgpu import Client
from tests.running import ROOT, address_of, program, started

GENERATED_CLIENT = """
import sys, grpc, struct, service_pb2, service_pb2_grpc
stub = service_pb2_grpc.ParameterServerStub(grpc.insecure_channel(sys.argv[1]))
sys.stdout.buffer.write(stub.Pull(service_pb2.PullRequest(keys=struct.pack("<2Q", 5, 2**64 - 1)), timeout=30).values)
assert "psgpu" not in sys.modules
"""


@pytest.mark.parametrize("other", ["generated", "grpcurl"])
def test_other_clients_pull_the_same_rows_and_sigterm_drains(fleet_desc, tmp_path, other):
    with started("serve", fleet_desc=fleet_desc) as server:
        address = address_of(server)
        with Client(address) as client:
            client.push([5, -1], np.arange(18).reshape(2, 9) + 1, click=1)
            expected = client.pull([5, -1]).tobytes()
        if other == "generated":
            protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT}/psgpu/protos", "service.proto"]
            subprocess.run([*protoc, "--python_out=.", "--grpc_python_out=."], cwd=tmp_path, check=True)
            values = subprocess.check_output([sys.executable, "-c", GENERATED_CLIENT, address], cwd=tmp_path)
        else:
            request = json.dumps({"keys": base64.b64encode(np.int64([5, -1]).tobytes()).decode()})
            call = [program("grpcurl"), "-plaintext", "-d", request, address, "psgpu.v1.ParameterServer/Pull"]
            values = base64.b64decode(json.loads(subprocess.check_output(call))["values"])
        assert any(expected)
        assert values == expected
        with grpc.insecure_channel(address) as channel:
            states = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest(), timeout=30)
            assert next(states).status == health_pb2.HealthCheckResponse.SERVING
            server.terminate()
            assert next(states).status == health_pb2.HealthCheckResponse.NOT_SERVING
        assert server.wait(20) == 0
