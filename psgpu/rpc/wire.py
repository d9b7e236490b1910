"""What both ends of a connection agree on: methods, limits, arrays as bytes, and errors as status codes."""

from typing import Any

import grpc
import numpy as np
from numpy.typing import DTypeLike, NDArray

from psgpu.errors import InputError, JobError, LeaseError, ServiceError
from psgpu.protos import service_pb2

SERVICE = service_pb2.DESCRIPTOR.services_by_name["ParameterServer"]
METHODS = {
    method.name: (getattr(service_pb2, method.input_type.name), getattr(service_pb2, method.output_type.name))
    for method in SERVICE.methods
}

READS = frozenset({"Describe", "Pull", "ReadRows", "ScanRows", "ScanDeleted"})

MAX_MESSAGE_BYTES = 64 << 20
MESSAGE_BYTES = 2 << 20  # what psgpu itself sends: fastest, and within other gRPC clients' default limit
OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES + 1024),
    ("grpc.max_send_message_length", -1),
]


class UnknownTable(InputError):
    pass


class TooLarge(InputError):
    pass


class Unauthenticated(ServiceError):
    pass


class Busy(ServiceError):
    pass


class Forbidden(ServiceError):
    pass


# The first match counts.
STATUS = {
    UnknownTable: grpc.StatusCode.NOT_FOUND,
    TooLarge: grpc.StatusCode.RESOURCE_EXHAUSTED,
    InputError: grpc.StatusCode.INVALID_ARGUMENT,
    LeaseError: grpc.StatusCode.FAILED_PRECONDITION,
    MemoryError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Unauthenticated: grpc.StatusCode.UNAUTHENTICATED,
    Forbidden: grpc.StatusCode.PERMISSION_DENIED,
    Busy: grpc.StatusCode.UNAVAILABLE,
    JobError: grpc.StatusCode.INTERNAL,
}


def keys_per_message(words: int) -> int:
    return MESSAGE_BYTES // (8 + 4 * words)


def to_keys(data: bytes) -> NDArray[np.uint64]:
    if len(data) % 8:
        raise InputError(f"keys has {len(data)} bytes, which is not a whole number of uint64")
    return np.frombuffer(data, np.uint64)


def to_array(name: str, data: bytes, *shape: int, dtype: DTypeLike = np.float32) -> NDArray[Any]:
    values = len(data) / np.dtype(dtype).itemsize
    if values != shape[0] * (shape[1] if len(shape) > 1 else 1):
        raise InputError(f"{name} has {values:.12g} values; {shape[0]} keys need {' x '.join(map(str, shape))}")
    return np.frombuffer(data, dtype).reshape(shape)


def check_push(keys: NDArray[np.uint64], counts: NDArray[np.float32], grads: NDArray[np.float32]) -> None:
    faults = {
        "the gradient is NaN or Inf": ~np.isfinite(grads),
        "show, click or slot is NaN or Inf": ~np.isfinite(counts),
        "show or click is negative": counts[:, :2] < 0,
    }
    for reason, wrong in faults.items():
        if wrong.any():
            raise InputError(f"key {keys[wrong.any(axis=1).argmax()]}: {reason}; nothing was changed")
