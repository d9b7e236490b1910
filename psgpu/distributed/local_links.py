"""Unix sockets between the workers of one launcher, on which the calling thread itself exchanges bytes.

gloo hands each exchange to two threads of its own, one of which spins. On CPUs that are busy with training, that costs
more than moving the bytes.
"""

import os
import select
import socket
from collections.abc import Callable, Sequence

MOST_MEMBERS = 16  # each holds a socket for every other
_BUFFER_BYTES = 4 << 20  # asked for; the system may grant less


class LocalLinks:
    """One member's sockets. It is for one thread, and every member makes the same calls in the same order."""

    def __init__(self, prefix: str, rank: int, size: int, barrier: Callable[[], object], timeout: float) -> None:
        """`prefix` begins the sockets' paths, in a directory that only the job's user can enter."""
        self._rank = rank
        self._timeout = timeout
        self._sockets: dict[int, socket.socket] = {}  # by peer
        with socket.socket(socket.AF_UNIX) as listener:
            listener.settimeout(timeout)
            listener.bind(f"{prefix}-{rank}")
            listener.listen(size)
            barrier()
            for peer in range(rank):
                self._sockets[peer] = socket.socket(socket.AF_UNIX)
                self._sockets[peer].connect(f"{prefix}-{peer}")
                self._sockets[peer].sendall(bytes([rank]))
            for _ in range(rank + 1, size):
                link, _ = listener.accept()
                link.settimeout(timeout)
                self._sockets[_receive_rank(link)] = link
            os.unlink(f"{prefix}-{rank}")
        for link in self._sockets.values():
            link.setblocking(False)
            link.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)

    def exchange(self, received: Sequence[memoryview], sent: Sequence[memoryview]) -> None:
        """Send `sent[i]` to member i, and fill `received[i]` from it. Raises OSError if one is gone or late."""
        to_send = {peer: sent[peer] for peer in self._sockets if len(sent[peer])}
        to_fill = {peer: received[peer] for peer in self._sockets if len(received[peer])}
        self._advance(to_send, socket.socket.send)
        received[self._rank][:] = sent[self._rank]
        while to_send or to_fill:
            self._wait(to_send, to_fill)
            self._advance(to_send, socket.socket.send)
            self._advance(to_fill, socket.socket.recv_into)

    def _advance(self, rests: dict[int, memoryview], move: Callable[[socket.socket, memoryview], int]) -> None:
        """Move as much as each socket takes or has now, and forget the peers that are done."""
        for peer, rest in list(rests.items()):
            try:
                count = move(self._sockets[peer], rest)
            except BlockingIOError:
                continue
            if count == 0:
                raise ConnectionResetError(f"worker {peer} has closed its connection")
            rests[peer] = rest[count:]
            if count == len(rest):
                del rests[peer]

    def _wait(self, to_send: dict[int, memoryview], to_fill: dict[int, memoryview]) -> None:
        awaited = sorted({*to_send, *to_fill})
        poller = select.poll()
        for peer in awaited:
            sending = select.POLLOUT if peer in to_send else 0
            receiving = select.POLLIN if peer in to_fill else 0
            poller.register(self._sockets[peer], sending | receiving)
        if not poller.poll(1000 * self._timeout):
            raise TimeoutError(f"worker {awaited[0]} did not answer in {self._timeout:g} s")


def _receive_rank(link: socket.socket) -> int:
    first_byte = link.recv(1)
    if not first_byte:
        raise ConnectionResetError("one has closed its connection")
    return first_byte[0]
