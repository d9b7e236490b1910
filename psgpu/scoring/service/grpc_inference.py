"""The Open Inference Protocol over gRPC."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool
from google.protobuf.message import DecodeError
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2

import psgpu
from psgpu.errors import InputError
from psgpu.protos import inference_pb2 as pb
from psgpu.scoring.inputs.model_inputs import check_value_count
from psgpu.scoring.inputs.tensors import (
    TEXT,
    Header,
    Tensors,
    check_header,
    check_tensor_count,
    packed_numbers,
    packed_texts,
)
from psgpu.scoring.service.inference import EXTENSIONS, ID_PARAMETER, OUTPUT_TYPE, PLATFORM, SERVER_NAME, Inference
from psgpu.server.port.calls import Headers, Method
from psgpu.server.port.gate import Gate
from psgpu.server.port.lane import Lane

_STANDARD_PACKAGE = "inference"
SERVICE = f"{_STANDARD_PACKAGE}.GRPCInferenceService"
METHODS = [method.name for method in pb.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods]

_REMEMBERED_HEADERS = 1 << 16
_LONGEST_REMEMBERED_BYTES = 256
_REMEMBERED_REPLIES = 1 << 12
_QUESTIONS_AT_ONCE = 4
_CONTENTS_FIELDS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(["INT8", "INT16", "INT32"], "int_contents"),
    "INT64": "int64_contents",
    **dict.fromkeys(["UINT8", "UINT16", "UINT32"], "uint_contents"),
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    TEXT: "bytes_contents",
}


class GrpcInference:
    """Requests are parsed only once they have a turn, so that refusing one costs little."""

    def __init__(self, inference: Inference, gate: Gate, scoring: Lane) -> None:
        self._inference = inference
        self._gate = gate
        self._scoring = scoring
        self._questions = Lane("question", _QUESTIONS_AT_ONCE)  # they are answered under any load

    def health_methods(self) -> list[Method]:
        """They need no token."""
        return [
            _method("ServerLive", self._server_live, _admit_anyone, self._questions),
            _method("ServerReady", self._server_ready, _admit_anyone, self._questions),
            _method("ModelReady", self._model_ready, _admit_anyone, self._questions),
        ]

    def other_methods(self) -> list[Method]:
        return [
            _method("ServerMetadata", self._server_metadata, self._gate.admit, self._questions),
            _method("ModelMetadata", self._model_metadata, self._gate.admit, self._questions),
            _method("ModelInfer", self._model_infer, self._gate.admit, self._scoring),
        ]

    def _server_live(self, _: bytes) -> pb.ServerLiveResponse:
        return pb.ServerLiveResponse(live=True)

    def _server_ready(self, _: bytes) -> pb.ServerReadyResponse:
        return pb.ServerReadyResponse(ready=self._inference.is_ready)

    def _model_ready(self, message: bytes) -> pb.ModelReadyResponse:
        request = _parsed(pb.ModelReadyRequest, message)
        return pb.ModelReadyResponse(ready=self._inference.has_ready(request.name, request.version))

    def _server_metadata(self, _: bytes) -> pb.ServerMetadataResponse:
        return pb.ServerMetadataResponse(name=SERVER_NAME, version=psgpu.__version__, extensions=EXTENSIONS)

    def _model_metadata(self, message: bytes) -> pb.ModelMetadataResponse:
        request = _parsed(pb.ModelMetadataRequest, message)
        model = self._inference.describe(request.name, request.version)
        return pb.ModelMetadataResponse(
            name=request.name,
            versions=[str(model.version.number)],
            platform=PLATFORM,
            inputs=map(_tensor_metadata, model.inputs),
            outputs=map(_tensor_metadata, model.outputs),
        )

    def _model_infer(self, message: bytes) -> pb.ModelInferResponse:
        request = _parsed(pb.PackedInferRequest, message)
        check_tensor_count(max(len(request.inputs), len(request.raw_input_contents), len(request.outputs)))
        wanted = [output.name for output in request.outputs]
        scored = self._inference.infer(request.model_name, request.model_version, _tensors_of(request), wanted)
        version = scored.version
        shapes = tuple([(name, values.shape) for name, values in scored.outputs.items()])
        reply = pb.ModelInferResponse.FromString(_reply_start(self._inference.name, version.number, version.id, shapes))
        reply.id = request.id
        reply.raw_output_contents.extend([values.tobytes() for values in scored.outputs.values()])
        return reply


def standard_descriptors() -> descriptor_pool.DescriptorPool:
    """Return a pool for reflection, in which the service has its standard name."""
    pool = descriptor_pool.DescriptorPool()
    for other in (health_pb2, reflection_pb2):
        pool.AddSerializedFile(other.DESCRIPTOR.serialized_pb)
    file = descriptor_pb2.FileDescriptorProto.FromString(pb.DESCRIPTOR.serialized_pb)
    own_prefix = f".{file.package}."
    standard_prefix = f".{_STANDARD_PACKAGE}."
    file.package = _STANDARD_PACKAGE
    for message in file.message_type:
        for field in [*message.field, *(field for entry in message.nested_type for field in entry.field)]:
            if field.type_name:
                field.type_name = field.type_name.replace(own_prefix, standard_prefix)
    for method in file.service[0].method:
        method.input_type = method.input_type.replace(own_prefix, standard_prefix)
        method.output_type = method.output_type.replace(own_prefix, standard_prefix)
    pool.Add(file)
    return pool


def _method(name: str, answer: Callable[[bytes], Any], check: Callable[[Headers], object], lane: Lane) -> Method:
    return Method(
        name=name, check=check, parse=bytes, answer=answer, serialize=lambda reply: reply.SerializeToString(), lane=lane
    )


def _admit_anyone(headers: Headers) -> None:
    pass


def _parsed(kind: Any, message: bytes) -> Any:
    try:
        return kind.FromString(message)
    except DecodeError as error:
        raise InputError(f"the request cannot be read: {error}") from None


@lru_cache(_REMEMBERED_REPLIES)
def _reply_start(model: str, number: int, version_id: str, shapes: tuple[tuple[str, tuple[int, ...]], ...]) -> bytes:
    """Return all of a reply that does not change from request to request. Parsing it is quicker than building it."""
    reply = pb.ModelInferResponse(model_name=model, model_version=str(number))
    reply.parameters[ID_PARAMETER].string_param = version_id
    for name, shape in shapes:
        reply.outputs.add(name=name, datatype=OUTPUT_TYPE, shape=shape)
    return reply.SerializeToString()


def _tensor_metadata(header: Header) -> pb.TensorMetadata:
    return pb.TensorMetadata(name=header.name, datatype=header.datatype, shape=header.shape)


def _tensors_of(request: pb.PackedInferRequest) -> Tensors:
    inputs = request.inputs[:]
    contents = request.raw_input_contents[:]
    if not contents:
        tensors = [_parsed(pb.InferTensor, message) for message in inputs]
        headers = tuple(map(_header_of, tensors))
        for header in headers:
            check_header(header)
        check_value_count(sum(header.size for header in headers))  # first, as packing them takes long
        return Tensors(headers, list(map(_content_of, tensors, headers)))
    if len(contents) != len(inputs):
        raise InputError(f"the request has {len(inputs)} inputs and {len(contents)} raw_input_contents")
    are_short = max(map(len, inputs)) <= _LONGEST_REMEMBERED_BYTES
    return Tensors(tuple(map(_remembered_raw_header if are_short else _raw_header, inputs)), contents)


def _raw_header(message: bytes) -> Header:
    tensor = _parsed(pb.InferTensor, message)
    if tensor.contents.ListFields():
        raise InputError(f'input "{tensor.name}" has contents, and the request has raw_input_contents. Use one of them')
    return _header_of(tensor)


_remembered_raw_header = lru_cache(_REMEMBERED_HEADERS)(_raw_header)


def _header_of(tensor: pb.InferTensor) -> Header:
    return Header(tensor.name, tensor.datatype, tuple(tensor.shape))


def _content_of(tensor: pb.InferTensor, header: Header) -> bytes:
    field = _CONTENTS_FIELDS.get(tensor.datatype)
    if field is None:
        raise InputError(f'input "{tensor.name}" is {tensor.datatype}, which needs raw_input_contents')
    values = getattr(tensor.contents, field)
    if len(values) != header.size:
        raise InputError(
            f'input "{tensor.name}" has {len(values)} values in its {field}, '
            f"and its shape {list(header.shape)} needs {header.size}"
        )
    return packed_texts(values) if tensor.datatype == TEXT else packed_numbers(header, values[:])
