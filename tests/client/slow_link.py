"""A proxy on loopback that takes bytes at once and passes them on slowly, as a tunnel with deep buffers does."""

import contextlib
import socket
import threading
import time
from queue import SimpleQueue

_PIECE_BYTES = 1 << 14


class SlowLink:
    def __init__(self, target, bytes_per_second):
        host, _, port = target.rpartition(":")
        self._target = (host, int(port))
        self._bytes_per_second = bytes_per_second
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._sockets = [self._listener]
        _start(self._accept)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for end in self._sockets:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)  # this wakes the thread that waits for it
            end.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.create_connection(self._target)
                self._sockets += [client, server]
                for source, sink in ((client, server), (server, client)):
                    buffer = SimpleQueue()
                    _start(_fill, buffer, source)
                    _start(self._drain, buffer, sink)

    def _drain(self, buffer, sink):
        with contextlib.suppress(OSError):
            while piece := buffer.get():
                time.sleep(len(piece) / self._bytes_per_second)
                sink.sendall(piece)
            sink.shutdown(socket.SHUT_WR)


def _fill(buffer, source):
    with contextlib.suppress(OSError):
        while piece := source.recv(_PIECE_BYTES):
            buffer.put(piece)
    buffer.put(b"")


def _start(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()
