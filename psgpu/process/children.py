"""The child processes of a launcher: starting them, hearing from them, and ending them all."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Self, TypeVar

from psgpu.errors import InputError, JobError, PeerError
from psgpu.process import child as child_main
from psgpu.process.channel import Alive, Failed
from psgpu.system.temporary import new_directory

_POLL_SECONDS = 0.25
_NOTABLE_SILENCE_SECONDS = 2  # several heartbeats
_LONGEST_TEMP_PATH = 60  # the path of a socket in the directory may have about 100 bytes

Message = TypeVar("Message")


@dataclass
class Child:
    name: str
    module: str  # whose `main` it runs
    process: subprocess.Popen[bytes]
    connection: Connection
    doing: str = "starting"
    silent_seconds: float = 0.0

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # if it has died, `Children.messages` says how
            self.connection.send(message)


class Children:
    """Leaving the `with` block kills them all, and removes their directory."""

    def __init__(self, timeout: float) -> None:
        """A child that is silent for `timeout` seconds has failed."""
        self.directory = new_directory(longest_parent=_LONGEST_TEMP_PATH)
        self._timeout = timeout
        self._parent = os.getpid()
        self._children: list[Child] = []
        self._unread: dict[str, object] = {}  # by the child's name

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._parent != os.getpid():  # a fork of the parent is leaving the block too
            return
        try:
            for child in self._children:
                child.process.kill()
            for child in self._children:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.process.wait(20)
                child.connection.close()
        finally:  # a second Ctrl-C often comes during that wait
            shutil.rmtree(self.directory, ignore_errors=True)

    def start(self, name: str, module: str, default_environment: Mapping[str, str]) -> Child:
        """Run a module's `main(channel)` in a new process. The user's environment overrides the default one."""
        ours, theirs = socket.socketpair()
        errors = 2 if sys.__stderr__ else subprocess.DEVNULL  # if it was closed, the number may be any file's by now
        # -u: unbuffered. -P: the working directory is not searched for modules, unless this process searches it.
        command = [sys.executable, "-uPm", child_main.__name__, module, str(theirs.fileno()), self.directory]
        search_path = os.pathsep.join(map(os.path.abspath, sys.path))
        environment = {**default_environment, **os.environ, "PYTHONPATH": search_path}
        # The child inherits the mask, so a Ctrl-C cannot hit it before it has chosen to ignore that.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, child_main.LAUNCHERS_SIGNALS)
        try:
            with theirs:
                process = subprocess.Popen(
                    command,
                    env=environment,
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=errors,  # what a model prints joins standard error, and stays out of the results
                    stderr=errors,
                )
            child = Child(name, module, process, Connection(ours.detach()))
            self._children.append(child)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return child

    def messages(self, check: Callable[[], None] = lambda: None) -> Iterator[tuple[Child, object]]:
        """Yield what the children send. Raises the cause when one fails, dies or falls silent, or `check` raises."""
        try:
            while True:
                check()
                yield from self._poll()
        except (InputError, JobError) as error:
            raise self._cause(error) from None

    def one_from_each(self, children: Sequence[Child], kind: type[Message]) -> list[Message]:
        """Wait for a message of this kind from each of these. Another child's message is kept for a later call."""
        messages = self.messages()
        while not all(child.name in self._unread for child in children):
            sender, message = next(messages)
            self._unread[sender.name] = message
        answers = []
        for child in children:
            answer = self._unread.pop(child.name)
            assert isinstance(answer, kind), f"expected {kind} from {child.name}, and got {answer}"
            answers.append(answer)
        return answers

    def _poll(self) -> Iterator[tuple[Child, object]]:
        began = time.monotonic()
        ready = wait([child.connection for child in self._children], _POLL_SECONDS)
        waited = min(time.monotonic() - began, _POLL_SECONDS)  # more means that this process was stopped, not they
        for child in self._children:
            if child.connection not in ready:
                child.silent_seconds += waited
                self._check_silent(child)
                continue
            child.silent_seconds = 0.0
            try:
                message = child.connection.recv()
            except (EOFError, OSError):
                raise _death(child) from None
            if isinstance(message, Alive):
                child.doing = message.doing
            elif isinstance(message, Failed):
                raise self._named_failure(child, message.error)
            else:
                yield child, message

    def _check_silent(self, child: Child) -> None:
        if child.process.poll() is not None:
            raise _death(child)
        if child.silent_seconds > self._timeout:
            raise JobError(f"{child.name} has been silent for {self._timeout:g} s; it was {child.doing}")

    def _named_failure(self, child: Child, error: InputError | JobError) -> Exception:
        if isinstance(error, InputError):
            return error
        parts = [f"{child.name}: {error}"]
        if isinstance(error, PeerError):  # the cause is probably in one of the peers, so say what they were doing
            peers = [other for other in self._children if other.module == child.module and other is not child]
            parts += map(_state, peers)
        return type(error)("; ".join(parts))

    def _cause(self, error: Exception) -> Exception:
        """Return a child's death in place of the error, if there was one: it explains errors that arrive before it."""
        if not isinstance(error, InputError):
            time.sleep(0.2)  # for the death to show
        for child in self._children:
            if child.process.poll() is not None:
                return _death(child)
        return error


def _state(child: Child) -> str:
    if child.silent_seconds > _NOTABLE_SILENCE_SECONDS:
        return f"{child.name} is silent, and was {child.doing}"
    return f"{child.name} is {child.doing}"


def _death(child: Child) -> JobError:
    try:
        status = child.process.wait(5)
    except subprocess.TimeoutExpired:
        return JobError(f"{child.name} closed its connection to the launcher")
    how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
    hint = " If nobody killed it, the machine probably ran out of memory." if status == -signal.SIGKILL else ""
    return JobError(f"{child.name} (process {child.process.pid}) {how}.{hint}")
