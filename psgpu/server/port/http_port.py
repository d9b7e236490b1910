"""An HTTP port, with the access checks, limits, errors and metrics of the gRPC port beside it.

aiohttp reads and writes on one thread. Whatever takes time runs on a lane's threads.
"""

import asyncio
import contextlib
import logging
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import grpc
import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from psgpu.errors import InputError
from psgpu.rpc import wire
from psgpu.rpc.access import TOKEN_HEADER, server_context
from psgpu.server.port import grpc_port, peer_limits
from psgpu.server.port.gate import Gate
from psgpu.server.port.lane import Lane
from psgpu.server.port.peer_limits import PeerWaits

if TYPE_CHECKING:
    from psgpu.server.port.monitor import Monitor

_HTTP_STATUS = {
    grpc.StatusCode.INVALID_ARGUMENT: 400,
    grpc.StatusCode.UNAUTHENTICATED: 401,
    grpc.StatusCode.PERMISSION_DENIED: 403,
    grpc.StatusCode.NOT_FOUND: 404,
    grpc.StatusCode.RESOURCE_EXHAUSTED: 413,
    grpc.StatusCode.UNAVAILABLE: 503,
}
_BACKLOG = 1024  # connections that the system holds until they are accepted
_POLL_SECONDS = 0.02
_CLOSING_SECONDS = 0.5  # for the connections that are left after the drain


def _is_about_a_bug(record: logging.LogRecord) -> bool:
    """aiohttp also logs a traceback for each peer that sends nonsense, or leaves."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | ConnectionError | web.RequestPayloadError)


_LOG = logging.getLogger("psgpu.http")
_LOG.addFilter(_is_about_a_bug)


class Request(NamedTuple):
    path_parts: Mapping[str, str]  # what stands in place of the {names} in the route's path
    headers: Mapping[str, str]
    body: bytes


class Reply(NamedTuple):
    body: bytes
    content_type: str = "application/json"
    headers: Mapping[str, str] | None = None


class Route(NamedTuple):
    name: str  # in the metrics
    verb: str
    paths: Sequence[str]
    answer: Callable[[Request], Reply]
    needs_token: bool = True
    lane: Lane | None = None  # without one there is no body, and the answer must take no time


class HttpPort:
    """It is taken when this is made, and answers from `start` on. `address` has the port that was picked for 0."""

    def __init__(self, listen: str, gate: Gate, waits: PeerWaits, open_waits: PeerWaits) -> None:
        """The `open_waits` are for the routes that need no token."""
        self._gate = gate
        self._waits = waits
        self._open_waits = open_waits
        self._tls = server_context(gate.tls_files) if gate.tls_files else None
        self._socket, self.address = _bound(listen)
        self._most_connections = peer_limits.most_http_connections()
        self._monitor: Monitor | None = None
        self._draining = threading.Event()
        self._in_progress = 0
        self._unused: set[web.RequestHandler] = set()  # the new connections that have not asked for a route yet
        self._thread: threading.Thread | None = None

    def start(self, routes: Sequence[Route], monitor: "Monitor | None") -> None:
        self._monitor = monitor
        started: Future[None] = Future()
        self._thread = threading.Thread(target=asyncio.run, args=(self._serve(routes, started),), name="http")
        self._thread.daemon = True
        self._thread.start()
        started.result()

    def begin_drain(self) -> None:
        """Refuse new requests. Those in progress get time to finish."""
        self._draining.set()

    def close(self) -> None:
        """Return once the drain is over."""
        self.begin_drain()
        if self._thread:
            self._thread.join(grpc_port.DRAIN_SECONDS + 5)
        self._socket.close()

    async def _serve(self, routes: Sequence[Route], started: Future[None]) -> None:
        try:
            runner = await self._runner(routes)
            listener = await asyncio.get_running_loop().create_server(
                partial(self._new_connection, runner),
                sock=self._socket,
                backlog=_BACKLOG,
                ssl=self._tls,
                ssl_handshake_timeout=peer_limits.HANDSHAKE_SECONDS if self._tls else None,
            )
        except Exception as error:
            started.set_exception(error)
            return
        started.set_result(None)
        while not self._draining.is_set():
            await asyncio.sleep(10 * _POLL_SECONDS)
        listener.close()
        deadline = time.monotonic() + grpc_port.DRAIN_SECONDS
        while self._in_progress and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
        await runner.cleanup()

    async def _runner(self, routes: Sequence[Route]) -> web.AppRunner:
        application = web.Application(client_max_size=wire.MAX_MESSAGE_BYTES, middlewares=[_name_unknown_paths])
        for route in routes:
            for path in route.paths:
                application.router.add_route(route.verb, path, partial(self._handle, route))
        runner = web.AppRunner(
            application,
            access_log=None,
            logger=_LOG,
            keepalive_timeout=peer_limits.IDLE_SECONDS,
            shutdown_timeout=_CLOSING_SECONDS,
        )
        await runner.setup()
        return runner

    def _new_connection(self, runner: web.AppRunner) -> asyncio.Protocol:
        assert runner.server
        if len(runner.server.connections) >= self._most_connections:
            return _Refused()
        connection = runner.server()
        self._unused.add(connection)
        asyncio.get_running_loop().call_later(peer_limits.HANDSHAKE_SECONDS, self._close_if_unused, connection)
        return connection

    def _close_if_unused(self, connection: web.RequestHandler) -> None:
        if connection in self._unused:
            self._unused.remove(connection)
            connection.force_close()

    async def _handle(self, route: Route, request: web.Request) -> web.StreamResponse:
        began = time.perf_counter()
        waits = self._waits if route.needs_token else self._open_waits
        status = grpc.StatusCode.UNKNOWN
        self._unused.discard(request.protocol)
        self._in_progress += 1
        try:
            try:
                reply = await self._answer(route, request, waits)
                status = grpc.StatusCode.OK
                response = web.Response(body=reply.body, content_type=reply.content_type, headers=reply.headers)
            except tuple(wire.STATUS) as error:
                status = wire.status_of(error)
                response = _error_response(_HTTP_STATUS.get(status, 500), wire.details_of(error))
                waits = self._open_waits
            except ConnectionError:
                raise
            except Exception as error:
                _LOG.exception("a request has met a bug")
                response = _error_response(500, f"a bug in psgpu: {type(error).__name__}")
            with _waiting_for_peer(request, waits):
                await response.prepare(request)
                await response.write_eof()
            return response
        except ConnectionError:
            status = grpc.StatusCode.CANCELLED
            raise
        finally:
            self._in_progress -= 1
            if self._monitor:
                self._monitor.observe(route.name, status.name, time.perf_counter() - began)

    async def _answer(self, route: Route, request: web.Request, waits: PeerWaits) -> Reply:
        if self._draining.is_set():
            raise wire.Unavailable("the server is stopping")
        if route.needs_token:
            self._gate.admit((TOKEN_HEADER, value) for value in request.headers.getall(TOKEN_HEADER, ()))
        if route.lane is None:
            return route.answer(Request(request.match_info, request.headers, b""))
        with _waiting_for_peer(request, waits):
            body = await _body_of(request)
        return await asyncio.wrap_future(route.lane.threads.submit(_answer_in_turn, route, route.lane, request, body))


class _Refused(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        transport.close()


class _Peer:
    """A connection as `PeerWaits` needs it."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._loop = asyncio.get_running_loop()

    def cancel(self) -> None:
        with contextlib.suppress(RuntimeError):  # the port has closed meanwhile
            self._loop.call_soon_threadsafe(self._transport.abort)


@contextlib.contextmanager
def _waiting_for_peer(request: web.Request, waits: PeerWaits) -> Iterator[None]:
    if request.transport is None:
        raise ConnectionResetError("the peer has left")
    peer = _Peer(request.transport)
    waits.begin(peer)
    try:
        yield
    finally:
        waits.end(peer)


async def _body_of(request: web.Request) -> bytes:
    too_large = f"the request has more than {wire.MAX_MESSAGE_BYTES >> 20} MiB"
    if (request.content_length or 0) > wire.MAX_MESSAGE_BYTES:
        raise wire.TooLarge(too_large)
    try:
        return await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise wire.TooLarge(too_large) from None
    except web.RequestPayloadError as error:
        raise InputError(f"the request's body cannot be read: {' '.join(str(error).split())}") from None


def _answer_in_turn(route: Route, lane: Lane, request: web.Request, body: bytes) -> Reply:
    with lane:
        if request.transport is None:  # under overload, those who have given up would take all the turns
            raise ConnectionResetError("the peer has left")
        return route.answer(Request(request.match_info, request.headers, body))


@web.middleware
async def _name_unknown_paths(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPMethodNotAllowed as error:
        return _error_response(error.status, f"this path takes {', '.join(error.allowed_methods)}")
    except web.HTTPNotFound as error:
        return _error_response(error.status, f"there is no path {request.raw_path[:200]!a}")


def _error_response(status: int, message: str) -> web.Response:
    headers = {"WWW-Authenticate": "Bearer"} if status == web.HTTPUnauthorized.status_code else None
    body = msgspec.json.encode({"error": message})
    return web.Response(status=status, body=body, content_type="application/json", headers=headers)


def _bound(listen: str) -> tuple[socket.socket, str]:
    """Return the listening socket, and the address that clients can use."""
    host, _, port = listen.rpartition(":")
    try:
        family, _, _, _, address = socket.getaddrinfo(host.strip("[]"), int(port), type=socket.SOCK_STREAM)[0]
        taken = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError):
        raise grpc_port.cannot_listen(listen) from None
    return taken, f"{host}:{taken.getsockname()[1]}"
