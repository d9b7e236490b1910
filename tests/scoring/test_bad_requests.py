"""Each wrong request gets the protocol's error with its cause, and the server goes on."""

import gzip
import json
import socket

import grpc
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import psgpu
from psgpu.protos import inference_pb2 as pb
from tests.scoring.shop import arrays_of, clicks, json_of, scoring_here, trained, triton

pytestmark = pytest.mark.xdist_group("bad requests")

INFER = "/v2/models/psgpu/infer"
ROWS = clicks(3, seed=4)
GOOD = arrays_of(ROWS)
HTTP_STATUS = {"INVALID_ARGUMENT": "400", "NOT_FOUND": "404", "RESOURCE_EXHAUSTED": "413", "INTERNAL": "500"}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("job"), hidden=[8])


@pytest.fixture(scope="module")
def running(job):
    with scoring_here(load=job, max_rows=100) as server:
        yield server


@pytest.fixture(scope="module")
def expected(job):
    return psgpu.load(job).predict(ROWS)


@pytest.fixture
def server(running, expected):
    """After each test, it still gives the right scores."""
    yield running
    for transport in ("grpc", "http"):
        np.testing.assert_allclose(running.infer(transport, GOOD).as_numpy("prediction"), expected, atol=1e-6)


def texts(*values):
    return np.array(values, object)


def one_row_of(**others):
    return arrays_of(ROWS.slice(0, 1)) | others


WRONG_ARRAYS = {
    'no input "itme". Did you mean "item"?': {"itme": GOOD["item"]},
    "lacks this input: user": {"user": None},
    'input "ITEM" is given twice': {"ITEM": GOOD["item"]},
    'input "user" is FP32; it holds categories': {"user": np.ones(3, np.float32)},
    'input "item" is FP16; it holds categories': {"item": np.ones(3, np.float16)},
    'input "tags.lengths" is FP32, and must hold integers': {"tags.lengths": np.ones(3, np.float32)},
    "row 1: column \"price\" holds 'cheap'": {"price": texts("1", "cheap", ""), "price.lengths": None},
    'input "item" has shape [3, 1, 1]': {"item": np.ones((3, 1, 1), np.int64)},
    'input "vector" has shape [3, 3], and must have [rows, 2]': {"vector": np.ones((3, 3), np.float32)},
    'input "item" has 2 rows, and "price" has 3': {"item": np.ones(2, np.int64)},
    'input "history" is a sequence, so it needs "history.lengths"': {"history.lengths": None},
    'input "tags.lengths" adds up to 30': {"tags.lengths": np.full(3, 10)},
    "has the negative length -1 in row 1": {"price": np.ones(1), "price.lengths": np.array([2, -1, 0])},
    'row 0: column "price" holds [1.0, 1.0]': {"price": np.ones(2), "price.lengths": np.array([2, 0, 0])},
    'input "vector" has NaN as its value 3': {"vector": np.array([[0, 1], [2, np.nan], [4, 5]], np.float32)},
    'row 2: column "price" holds inf': {"price": np.array([1, 2, np.inf]), "price.lengths": None},
}
TOO_LARGE = {
    "has 101 rows, and the limit is 100": one_row_of(item=np.arange(101)),
    "the limit is 4,194,304": one_row_of(
        item=np.arange(100), tags=np.ones((1, 50_000), np.int32), **{"tags.lengths": None}
    ),
}


def refusal(server, transport, arrays, **options):
    """Return the status's name and the message."""
    with pytest.raises(triton(transport).InferenceServerException) as raised:
        server.infer(transport, {name: array for name, array in arrays.items() if array is not None}, **options)
    status = raised.value.status().removeprefix("StatusCode.")
    return {code: name for name, code in HTTP_STATUS.items()}.get(status, status), raised.value.message()


@pytest.mark.parametrize("transport", ["grpc", "http"])
def test_wrong_names_types_shapes_lengths_and_numbers(server, transport):
    for cause, changes in WRONG_ARRAYS.items():
        status, message = refusal(server, transport, GOOD | changes)
        assert status == "INVALID_ARGUMENT" and cause in message


@pytest.mark.parametrize("transport", ["grpc", "http"])
def test_oversized_requests(server, transport):
    for cause, arrays in TOO_LARGE.items():
        status, message = refusal(server, transport, arrays)
        assert status == "RESOURCE_EXHAUSTED" and cause in message
    status, message = refusal(server, transport, one_row_of(user=texts(b"u" * (65 << 20))))
    assert status == "RESOURCE_EXHAUSTED" and ("64 MiB" in message or "larger than max" in message)


@pytest.mark.parametrize("transport", ["grpc", "http"])
def test_an_unknown_model_version_or_output(server, transport):
    status, message = refusal(server, transport, GOOD, model="other")
    assert status == "NOT_FOUND" and 'there is no model "other"; this server has "psgpu"' in message
    status, message = refusal(server, transport, GOOD, model_version="7")
    assert status == "NOT_FOUND" and 'is at version 1, and not at "7"' in message
    status, message = refusal(server, transport, GOOD, outputs=[triton(transport).InferRequestedOutput("clicks")])
    assert status == "INVALID_ARGUMENT" and 'no output "clicks". Did you mean "click"?' in message
    status, message = refusal(server, transport, GOOD | {"é" * 20_000: GOOD["item"]})
    assert status == "INVALID_ARGUMENT" and "more than 1,000 characters" in message


def with_input(name, **changes):
    request = json_of(ROWS)
    next(given for given in request["inputs"] if given["name"] == name).update(changes)
    return request


WRONG_BODIES = {
    "cannot be read as JSON": b'{"inputs": [',
    "no NaN or Infinity; a missing value is null": with_input("price", data=[1, float("nan"), 2]),
    "missing required field `inputs`": {"instances": []},
    "`$.inputs[1].shape[0]`": with_input("user", shape=["3"]),
    'input "user" has the datatype "STRING"': with_input("user", datatype="STRING"),
    'input "user" is BYTES, and its value 1 is 5': with_input("user", data=["a", 5, "c"]),
    'input "item" is INT64, and its value 0 is 1.5': with_input("item", data=[1.5, 2, 3]),
    'input "item" has a number that does not fit INT8': with_input("item", datatype="INT8", data=[1, 2, 300]),
    'input "price" has a number that does not fit FP32': with_input("price", data=[1, 2, 1e300]),
    'input "item" has 2 values, and its shape [3] needs 3': with_input("item", data=[1, 2]),
    'input "item" has shape [-3]': with_input("item", shape=[-3]),
    'input "item" has shape [0, 1099511627776]': with_input("item", shape=[0, 2**40], data=[]),
    'input "item" has a number that does not fit UINT8': with_input("item", datatype="UINT8", data=[-1, None, 2]),
    'input "tags.lengths" has null as its value 1': with_input("tags.lengths", data=[1, None, 2]),
    'row 1 of input "vector" is no list of 2 values': with_input("vector", data=[[1, 2], [3], [4, 5, 6]]),
    'must have either "data" or': with_input("item", data=None),
    "announces 24 bytes, and 0 are left": with_input("item", data=None, parameters={"binary_data_size": 24}),
}


def test_wrong_json(server):
    for cause, body in WRONG_BODIES.items():
        status, reply = server.curl(INFER, body)
        assert status == 400 and cause in reply["error"]


def test_wrong_paths_headers_and_encodings(server, caplog):
    assert server.curl("/v1/predict") == (404, {"error": "there is no path '/v1/predict'"})
    assert server.curl(INFER) == (405, {"error": "this path takes POST"})
    status, reply = server.curl(INFER, json_of(ROWS), "--header", "Inference-Header-Content-Length: 1e9")
    assert status == 400 and 'Inference-Header-Content-Length is "1e9"' in reply["error"]
    zipped = ("--header", "Content-Encoding: gzip")
    assert server.curl(INFER, gzip.compress(json.dumps(json_of(ROWS)).encode()), *zipped)[0] == 200
    assert server.curl(INFER, gzip.compress(bytes(65 << 20)), *zipped)[0] == 413
    status, reply = server.curl(INFER, with_input("item", data=[[]] * 600_000))
    assert status == 413 and "more than 1,048,576 commas and brackets" in reply["error"]
    assert server.curl(INFER, b"no gzip", *zipped)[0] == 400
    host, _, port = server.http.rpartition(":")
    with socket.create_connection((host, port), timeout=30) as connection:
        connection.sendall(b"\x16\x03\x01 no HTTP\r\n\r\n")
        assert b" 400 " in connection.recv(100)
    assert [record for record in caplog.records if record.exc_info] == []


@pytest.fixture(scope="module")
def call(running):
    with grpc.insecure_channel(running.grpc) as channel:
        yield channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")


def typed_request():
    fields = {"BYTES": "bytes_contents", "INT64": "int64_contents", "INT32": "int_contents"}
    fields |= {"FP32": "fp32_contents", "FP64": "fp64_contents"}
    request = pb.ModelInferRequest(model_name="psgpu", id="mine")
    for name, array in GOOD.items():
        datatype = triton("grpc").np_to_triton_dtype(array.dtype)
        contents = pb.InferTensorContents(**{fields[datatype]: array.ravel().tolist()})
        request.inputs.add(name=name, datatype=datatype, shape=array.shape, contents=contents)
    return request


def test_typed_contents_and_raw_ones_that_do_not_fit(server, call, expected):
    reply = pb.ModelInferResponse.FromString(call(typed_request().SerializeToString()))
    assert reply.id == "mine"
    np.testing.assert_allclose(np.frombuffer(reply.raw_output_contents[0], np.float32), expected, atol=1e-6)

    short, mixed, too_few, cut = (typed_request() for _ in range(4))
    short.inputs[1].contents.int64_contents.pop()
    mixed.raw_input_contents.extend([b""] * len(GOOD))
    too_few.raw_input_contents.append(b"")
    cut.raw_input_contents.extend(array.tobytes()[:-1] for array in GOOD.values())
    for tensor in cut.inputs:
        tensor.ClearField("contents")
    causes = {
        "has 2 values in its int64_contents": short.SerializeToString(),
        "Use one of them": mixed.SerializeToString(),
        "has 9 inputs and 1 raw_input_contents": too_few.SerializeToString(),
        'input "price" has 23 bytes, and FP64 of shape [3] takes 24': cut.SerializeToString(),
        "cannot be read": b"\xff\xff",
    }
    for cause, message in causes.items():
        with pytest.raises(grpc.RpcError) as raised:
            call(message)
        assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT and cause in raised.value.details()


def test_a_damaged_message_is_scored_or_refused_by_name(server, call):
    whole = typed_request().SerializeToString()
    refused = []

    @settings(max_examples=300)
    @given(st.lists(st.tuples(st.integers(0, len(whole) - 1), st.integers(0, 255)), min_size=1, max_size=3))
    def check(changes):
        message = bytearray(whole)
        for place, byte in changes:
            message[place] = byte
        try:
            call(bytes(message), timeout=30)
        except grpc.RpcError as error:
            assert error.code().name in HTTP_STATUS and "has failed" not in error.details()
            refused.append(error)

    check()
    assert len(refused) > 100
