"""A child process's line to its launcher. The child ends when the line closes, however the launcher went."""

import contextlib
import gc
import importlib
import os
import pickle
import queue
import shutil
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, Protocol

from psgpu.errors import InputError, JobError
from psgpu.system.machine import keep_freed_memory

HEARTBEAT_SECONDS = 0.5
_COLLECTIVES = (
    "distributed_c10d.py",
    "pipelining/schedules.py",
    "distributed/collectives.py",
    "worker/dense/reducer.py",
    "worker/groups.py",
)
LAUNCHERS_SIGNALS = (signal.SIGINT, signal.SIGTERM)  # they often hit a whole job, and the launcher answers for it


class Alive(NamedTuple):
    doing: str


class Failed(NamedTuple):
    error: InputError | JobError
    from_peer: bool  # a collective failed, so the cause is probably in another worker


class Line(Protocol):
    """What a worker needs of its launcher."""

    directory: str
    doing: str

    def send(self, message: Any) -> None: ...

    def stop_asked(self) -> bool: ...


class Channel:
    def __init__(self, descriptor: int, directory: str) -> None:
        self.directory = directory  # private to the job's user
        self.doing = "starting"
        self._connection = Connection(descriptor)
        self._lock = threading.Lock()
        self._inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._listen, name="launcher", daemon=True).start()

    def send(self, message: Any) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._connection.send(message)

    def receive(self) -> Any:
        return pickle.loads(self._inbox.get())

    def stop_asked(self) -> bool:
        """A launcher sends nothing else while its workers run."""
        return not self._inbox.empty()

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                if self._connection.poll(HEARTBEAT_SECONDS):
                    self._inbox.put(self._connection.recv_bytes())  # unpickling imports, so not on this thread
                else:
                    self.send(Alive(self.doing))
        shutil.rmtree(self.directory, ignore_errors=True)
        os._exit(0)


def run_child() -> None:
    """The entry point: MODULE DESCRIPTOR DIRECTORY. Calls the module's `main(channel)`."""
    for number in LAUNCHERS_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, LAUNCHERS_SIGNALS)
    keep_freed_memory()
    channel = Channel(int(sys.argv[2]), sys.argv[3])
    try:
        gc.disable()  # imports make no garbage, and collecting costs a fifth of their time
        module = importlib.import_module(sys.argv[1])
        gc.freeze()
        gc.enable()
        module.main(channel)
    except BaseException as error:
        channel.send(_failure(error))
    # Leaving now would break the peers' collectives, and bury the cause under their errors.
    threading.Event().wait()


def _failure(error: BaseException) -> Failed:
    if isinstance(error, InputError | JobError):
        return Failed(error, False)
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return Failed(
            JobError(f"out of memory: {str(error).split('. ')[0]}. Lower --pass-size or --batch-size."), False
        )
    frames = traceback.extract_tb(error.__traceback__)
    if frames and frames[-1].filename.endswith(_COLLECTIVES):
        return Failed(JobError(f"lost touch with another worker: {str(error).splitlines()[0]}"), True)
    return Failed(JobError("".join(traceback.format_exception(error)).rstrip()), False)
