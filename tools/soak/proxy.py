"""A TCP proxy on loopback, which breaks its connections as networks do."""

import contextlib
import select
import socket
import struct
import threading
from dataclasses import dataclass
from typing import Self

_POLL_SECONDS = 0.02
_LINGER_NOT = struct.pack("ii", 1, 0)  # makes close() send a reset


@dataclass(eq=False)
class _Link:
    passes_requests: bool = True
    passes_replies: bool = True
    is_reset: bool = False


class Proxy:
    """Each fault hits the connections that are open. Later ones work."""

    def __init__(self, target: str) -> None:
        host, _, port = target.rpartition(":")
        self._target = (host, int(port))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._links: set[_Link] = set()
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)  # this wakes the thread that accepts
        self._listener.close()
        self.reset()

    def reset(self) -> None:
        for link in list(self._links):
            link.is_reset = True

    def lose_replies(self) -> None:
        for link in list(self._links):
            link.passes_replies = False

    def go_silent(self) -> None:
        """Neither end hears anything more, not even that the other has hung up."""
        for link in list(self._links):
            link.passes_requests = False
            link.passes_replies = False

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._relay, args=(client,), daemon=True).start()

    def _relay(self, client: socket.socket) -> None:
        link = _Link()
        self._links.add(link)
        with client, contextlib.suppress(OSError), socket.create_connection(self._target) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            _pump(link, client, server)
            if link.is_reset:
                for end in (client, server):
                    end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _LINGER_NOT)
        self._links.discard(link)


def _pump(link: _Link, client: socket.socket, server: socket.socket) -> None:
    open_ends = [client, server]
    while open_ends and not link.is_reset:
        for source in select.select(open_ends, [], [], _POLL_SECONDS)[0]:
            try:
                data = source.recv(1 << 16)
            except ConnectionError:
                data = b""
            passes = link.passes_requests if source is client else link.passes_replies
            if passes and not data:
                return
            if passes:
                (server if source is client else client).sendall(data)
            elif not data:
                open_ends.remove(source)
