"""What both ends of a connection agree on: methods, limits, arrays as bytes, and errors as status codes."""

import math

import grpc
import numpy as np
from numpy.typing import NDArray

from psgpu.errors import InputError, JobError, LeaseError, ServiceError
from psgpu.protos import service_pb2

SERVICE = service_pb2.DESCRIPTOR.services_by_name["ParameterServer"]
# The classes of each method's request and reply, by its name.
METHODS = {
    method.name: (getattr(service_pb2, method.input_type.name), getattr(service_pb2, method.output_type.name))
    for method in SERVICE.methods
}

# The methods that change nothing.
READS = frozenset({"Describe", "Pull", "ReadRows", "ReadScores", "ScanRows", "ScanDeleted", "Locate"})
# The methods whose requests have a sender and a sequence, and whose replies have the count of writes.
NUMBERED = frozenset({"Push", "WriteRows", "Maintain", "Freeze"})
REVISION = 2  # see DescribeReply
HEALING_REVISION = 2  # the first with which every call may be repeated
INSTANCE_HEADER = "psgpu-instance"
LEAST_PING_SECONDS = 1  # between a client's keepalive pings

# The columns of a push's counts, in order, with the value that each has if it is not given.
PUSH_DEFAULTS = {"show": 1, "click": 0, "slot": -1}

KEY_BYTES = 8
WORD_BYTES = 4
HISTORY_WORDS = 2  # delta_score and unseen_days
SCORES_WORDS = 6  # show, click and delta_score as float64

MAX_MESSAGE_BYTES = 64 << 20
MESSAGE_BYTES = 4_000_000  # what psgpu itself sends: few calls, and within other gRPC clients' default limit of 4 MiB
_MOST_DETAIL_BYTES = 2000  # each may take three in a header
OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES + 1024),  # with room for the fields around the arrays
    ("grpc.max_send_message_length", -1),  # no limit
]


class UnknownTable(InputError):
    """The server has no table with the request's id."""


class TooLarge(InputError):
    """The request is beyond a limit, or its reply would not fit into a message."""


class Unauthenticated(ServiceError):
    """The token is missing or wrong."""


class Forbidden(ServiceError):
    """The call would write, which this token or this server does not allow."""


class ServerRestarted(ServiceError):
    """The call was meant for an earlier process of the server."""


class NotFound(InputError):
    """The server has no such model, or no such version of it."""


class Unavailable(ServiceError):
    """The server cannot answer now, and a later call may succeed."""


# The status code that a server answers each error with. Subclasses come before their bases.
STATUS = {
    UnknownTable: grpc.StatusCode.NOT_FOUND,
    NotFound: grpc.StatusCode.NOT_FOUND,
    TooLarge: grpc.StatusCode.RESOURCE_EXHAUSTED,
    InputError: grpc.StatusCode.INVALID_ARGUMENT,
    LeaseError: grpc.StatusCode.FAILED_PRECONDITION,
    MemoryError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Unauthenticated: grpc.StatusCode.UNAUTHENTICATED,
    Forbidden: grpc.StatusCode.PERMISSION_DENIED,
    ServerRestarted: grpc.StatusCode.ABORTED,
    Unavailable: grpc.StatusCode.UNAVAILABLE,
    JobError: grpc.StatusCode.INTERNAL,
}


def status_of(error: Exception) -> grpc.StatusCode:
    """The status code for an error of one of the classes in STATUS."""
    return next(code for kind, code in STATUS.items() if isinstance(error, kind))


def details_of(error: Exception) -> str:
    """The error's text for a status. It may quote a request, and a client drops a status of more than 8 KiB."""
    return str(error).encode(errors="replace")[:_MOST_DETAIL_BYTES].decode(errors="ignore")


def keys_per_message(words: int) -> int:
    """How many keys psgpu puts into one message, if each comes with that many 32-bit words."""
    return MESSAGE_BYTES // (KEY_BYTES + WORD_BYTES * words)


def to_keys(data: bytes) -> NDArray[np.uint64]:
    """View a message's keys, without a copy."""
    if len(data) % KEY_BYTES:
        raise InputError(f"keys has {len(data)} bytes, which is not a whole number of uint64")
    return np.frombuffer(data, np.uint64)


def to_floats(field: str, data: bytes, shape: tuple[int, ...]) -> NDArray[np.float32]:
    """View a message's field in a shape, [keys] or [keys, width], without a copy. Raise if its size differs."""
    if len(data) != WORD_BYTES * math.prod(shape):
        needed = " x ".join(map(str, shape))
        raise InputError(f"{field} has {len(data) / WORD_BYTES:.12g} values; {shape[0]} keys need {needed}")
    return np.frombuffer(data, np.float32).reshape(shape)


def check_push(keys: NDArray[np.uint64], counts: NDArray[np.float32], grads: NDArray[np.float32]) -> None:
    """Raise, naming a key, if counts [n, 3] or gradients [n, width] hold a value that no push may have."""
    faults = {
        "the gradient is NaN or Inf": ~np.isfinite(grads),
        "show, click or slot is NaN or Inf": ~np.isfinite(counts),
        "show or click is negative": counts[:, :2] < 0,
    }
    for reason, wrong in faults.items():
        if wrong.any():
            first_row = wrong.any(axis=1).argmax()
            raise InputError(f"key {keys[first_row]}: {reason}; nothing was changed")
