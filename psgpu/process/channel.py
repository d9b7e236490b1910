"""A child process's channel to its launcher. The child ends when the channel closes, however the launcher went."""

import contextlib
import os
import pickle
import queue
import shutil
import threading
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import NoReturn, Protocol, TypeVar

from psgpu.errors import InputError, JobError

HEARTBEAT_SECONDS = 0.5

Message = TypeVar("Message")


@dataclass(frozen=True)
class Alive:
    """A child's heartbeat."""

    doing: str


@dataclass(frozen=True)
class Failed:
    """A child's last message. It then waits to be ended."""

    error: InputError | JobError


class LauncherChannel(Protocol):
    """What a running worker needs of its launcher, which may be in another process or in its own."""

    directory: str  # for sockets and the like; only the job's user can enter it
    doing: str  # the worker keeps this up to date, and the launcher quotes it when something goes wrong

    def send(self, message: object) -> None:
        """Safe from any thread."""

    def pause_asked(self) -> bool: ...


class SocketChannel:
    """It needs a thread that runs `listen`."""

    def __init__(self, descriptor: int, directory: str) -> None:
        self.directory = directory
        self.doing = "starting"
        self._connection = Connection(descriptor)
        self._sending = threading.Lock()
        self._inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def send(self, message: object) -> None:
        with self._sending, contextlib.suppress(OSError):  # if the launcher is gone, `listen` ends this process
            self._connection.send(message)

    def receive(self, kind: type[Message]) -> Message:
        """Wait for the next message, which is of this kind."""
        message = pickle.loads(self._inbox.get())
        assert isinstance(message, kind), f"expected {kind}, and got {message}"
        return message

    def pause_asked(self) -> bool:
        """While a worker runs, the only message that a launcher sends is the request to pause."""
        return not self._inbox.empty()

    def listen(self) -> NoReturn:
        """Receive the messages, and send a heartbeat whenever none comes. Ends the process when the channel closes."""
        with contextlib.suppress(EOFError, OSError):
            while True:
                if self._connection.poll(HEARTBEAT_SECONDS):
                    # Unpickling may import for seconds, and the heartbeat must go on: `receive` does it.
                    self._inbox.put(self._connection.recv_bytes())
                else:
                    self.send(Alive(self.doing))
        shutil.rmtree(self.directory, ignore_errors=True)
        os._exit(0)
