"""The way of a call through a server: from its headers to a shard's method, and back as a reply or a status."""

import time
from collections.abc import Iterator
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

import grpc

from psgpu.rpc import array_messages, wire
from psgpu.server.call_threads import CallThreads
from psgpu.server.gate import Gate
from psgpu.server.peer_limits import MOST_THREADS, PeerWaits
from psgpu.server.shard import Shard

if TYPE_CHECKING:
    from psgpu.server.monitor import Monitor

# These calls wait for each other, and for compaction or a growing index. They must not hold up the others.
_WRITES = {*wire.NUMBERED, "CountRanks", "AcquireLease", "ReleaseLease"}


class _Lane:
    """Each call has a thread. One whose request has arrived needs a turn too, of which there are only a few."""

    def __init__(self, name: str, turns: int) -> None:
        self.threads = CallThreads(MOST_THREADS, name)
        self.turns: SimpleQueue[None] = SimpleQueue()  # a semaphore, and several times as quick as threading's
        for _ in range(turns):
            self.turns.put(None)


class Calls:
    """Wraps the shard's methods in the access checks, the limits on peers, the status codes and the metrics."""

    def __init__(self, shard: Shard, gate: Gate, waits: PeerWaits, monitor: "Monitor | None", at_once: int) -> None:
        """That many reads are worked on `at_once`, and as many writes."""
        self._shard = shard
        self._gate = gate
        self._waits = waits
        self._monitor = monitor
        self._reads = _Lane("read", at_once)
        self._writes = _Lane("write", at_once)

    def handlers(self) -> grpc.GenericRpcHandler:
        handlers = {name: self._handler(name) for name in wire.METHODS}
        return grpc.method_handlers_generic_handler(wire.SERVICE.full_name, handlers)

    def _handler(self, name: str) -> grpc.RpcMethodHandler:
        """To gRPC the request is a stream of one message. Only so does a handler run before that has arrived."""
        method = getattr(self._shard, name)
        lane = self._writes if name in _WRITES else self._reads

        def handle(requests: Iterator[Any], call: grpc.ServicerContext) -> Any:
            began = time.perf_counter()
            status = grpc.StatusCode.UNKNOWN  # what gRPC answers to any other exception
            try:
                self._check_headers(name, call.invocation_metadata())
                request = receive(requests, call, self._waits)
                lane.turns.get()
                try:
                    if not call.is_active():  # under overload, those who have given up would take all the turns
                        status = grpc.StatusCode.CANCELLED
                        call.abort(status, "the call has ended")
                    reply = method(request)
                finally:
                    lane.turns.put(None)
                self._waits.begin_last(call)
                status = grpc.StatusCode.OK
                return reply
            except grpc.RpcError:
                status = grpc.StatusCode.CANCELLED
                raise
            except tuple(wire.STATUS) as error:
                status = wire.status_of(error)
                call.abort(status, str(error))
            finally:
                if self._monitor:
                    self._monitor.observe(name, status.name, time.perf_counter() - began)

        handle.experimental_thread_pool = lane.threads  # type: ignore[attr-defined]  # as gRPC's health service does
        request_type, _ = wire.METHODS[name]
        parse = partial(array_messages.parse, request_type)
        return grpc.stream_unary_rpc_method_handler(handle, parse, array_messages.serialize)

    def _check_headers(self, method: str, headers: tuple[tuple[str, str], ...]) -> None:
        if self._gate.has_tokens:
            self._gate.check(method, headers)
        for name, value in headers:
            if name == wire.INSTANCE_HEADER and value != self._shard.instance:
                raise wire.ServerRestarted("it has restarted")
        if self._shard.read_only and method not in wire.READS:
            raise wire.Forbidden("this server is read-only")


def receive(requests: Iterator[Any], call: grpc.ServicerContext, waits: PeerWaits) -> Any:
    """Wait for a call's one request. Raises grpc.RpcError if the call is cancelled meanwhile."""
    waits.begin(call)
    try:
        return next(requests)
    except StopIteration:
        call.abort(grpc.StatusCode.UNIMPLEMENTED, "the call needs a request message")
    finally:
        waits.end(call)
