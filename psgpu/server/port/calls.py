"""The way of a gRPC call through a server: from its headers to a method, and back as a reply or a status."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import grpc

from psgpu.rpc import wire
from psgpu.server.port.lane import Lane
from psgpu.server.port.peer_limits import PeerWaits

if TYPE_CHECKING:
    from psgpu.server.port.monitor import Monitor

Headers = tuple[tuple[str, str], ...]


@dataclass(frozen=True, kw_only=True)
class Method:
    name: str
    check: Callable[[Headers], object]  # raises to refuse a call before its request is read
    parse: Callable[[bytes], Any]
    answer: Callable[[Any], Any]
    serialize: Callable[[Any], bytes]
    lane: Lane


def handler_of(method: Method, waits: PeerWaits, monitor: "Monitor | None") -> grpc.RpcMethodHandler:
    """Wrap a method in its checks, the limits on peers, the status codes and the metrics.

    To gRPC the request is a stream of one message. Only so does a handler run before that has arrived.
    """
    lane = method.lane

    def handle(requests: Iterator[Any], call: grpc.ServicerContext) -> Any:
        began = time.perf_counter()
        status = grpc.StatusCode.UNKNOWN  # what gRPC answers to any other exception
        try:
            method.check(call.invocation_metadata())
            request = receive(requests, call, waits)
            with lane:
                if not call.is_active():  # under overload, those who have given up would take all the turns
                    status = grpc.StatusCode.CANCELLED
                    call.abort(status, "the call has ended")
                reply = method.answer(request)
            waits.begin_last(call)
            status = grpc.StatusCode.OK
            return reply
        except grpc.RpcError:
            status = grpc.StatusCode.CANCELLED
            raise
        except tuple(wire.STATUS) as error:
            status = wire.status_of(error)
            call.abort(status, wire.details_of(error))
        finally:
            if monitor:
                monitor.observe(method.name, status.name, time.perf_counter() - began)

    handle.experimental_thread_pool = lane.threads  # type: ignore[attr-defined]  # as gRPC's health service does
    return grpc.stream_unary_rpc_method_handler(handle, method.parse, method.serialize)


def receive(requests: Iterator[Any], call: grpc.ServicerContext, waits: PeerWaits) -> Any:
    """Wait for a call's one request. Raises grpc.RpcError if the call is cancelled meanwhile."""
    waits.begin(call)
    try:
        return next(requests)
    except StopIteration:
        call.abort(grpc.StatusCode.UNIMPLEMENTED, "the call needs a request message")
    finally:
        waits.end(call)
