"""Channels for a forked process, in which gRPC now and then hangs if the parent had used it.

Such a process starts one fresh Python process, its *relay*, which makes its calls. Each call in progress has a *link*,
a socket to a thread of the relay. New links travel over a control socket, and the relay ends when that is closed.
"""

import contextlib
import os
import socket
import subprocess
import sys
import threading
from multiprocessing.connection import Connection as Link

import grpc

from psgpu.client.transport.grpc_channel import Failure, GrpcChannel, Headers, Target
from psgpu.errors import InputError

_SPARE_SECONDS = 30  # beyond a call's own deadline, for the relay to start


class _Relay:
    """This process's end of it. It starts with the first link, and again if it has died."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._control: socket.socket | None = None
        self._process: subprocess.Popen[bytes] | None = None

    def new_link(self) -> Link:
        ours, theirs = socket.socketpair()
        with self._lock, ours, theirs:
            if self._control is None or self._process is None or self._process.poll() is not None:
                self._control = self._start()
            socket.send_fds(self._control, [b"L"], [theirs.fileno()])
            ours.setblocking(True)  # whatever socket.setdefaulttimeout says
            return Link(ours.detach())

    def forget(self) -> None:
        """After a further fork: the relay is the parent's, and must end with that."""
        if self._control:
            self._control.close()
        self._control = None
        self._lock = threading.Lock()

    def _start(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        search_path = os.pathsep.join(map(os.path.abspath, sys.path))
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-Pm", __name__],
                env={"OPENBLAS_NUM_THREADS": "1", **os.environ, "PYTHONPATH": search_path},
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the caller to handle
            )
        return ours


_relay = _Relay()
os.register_at_fork(after_in_child=_relay.forget)


class RelayedChannel:
    """Used like a GrpcChannel."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._idle_links: list[Link] = []
        self._is_closed = False

    def call(self, method: str, request: bytes, headers: Headers, timeout: float) -> bytes | Failure:
        if self._is_closed:
            return Failure(grpc.StatusCode.CANCELLED, "the connection is closed")
        try:
            link = self._take_link()
            link.send((method, request, headers, timeout))
            if not link.poll(timeout + _SPARE_SECONDS):
                return Failure(grpc.StatusCode.DEADLINE_EXCEEDED, "the relay process is silent")
            answer: bytes | Failure = link.recv()
        except (OSError, EOFError) as error:
            return Failure(grpc.StatusCode.UNAVAILABLE, f"the relay process of this fork has failed: {error!r}")
        self._idle_links.append(link)  # any other way out drops it, which closes it
        return answer

    def close(self) -> None:
        self._is_closed = True
        self._idle_links.clear()

    def _take_link(self) -> Link:
        with contextlib.suppress(IndexError):
            return self._idle_links.pop()
        link = _relay.new_link()
        link.send(self._target)
        return link


def _serve_link(link: Link) -> None:
    with link, contextlib.suppress(EOFError, OSError):
        try:
            channel = GrpcChannel(link.recv())
        except InputError as error:  # from a TLS file
            link.recv()
            link.send(Failure(grpc.StatusCode.UNAVAILABLE, str(error)))
            return
        with contextlib.closing(channel):
            while True:
                link.send(channel.call(*link.recv()))


def _main() -> None:
    control = socket.socket(fileno=sys.stdin.fileno())
    control.setblocking(True)
    while handles := socket.recv_fds(control, 1, 1)[1]:
        threading.Thread(target=_serve_link, args=(Link(handles[0]),), daemon=True).start()
    os._exit(0)  # without waiting for gRPC's threads


if __name__ == "__main__":
    _main()
