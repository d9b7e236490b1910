"""The child processes of a job: starting them, hearing from them, and ending them all."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, Self

from psgpu.errors import InputError, JobError
from psgpu.process.channel import LAUNCHERS_SIGNALS, Alive, Failed

_TICK = 0.25


@dataclass
class Child:
    name: str
    process: subprocess.Popen[bytes]
    connection: Connection
    doing: str = "starting"
    silence: float = 0.0

    def send(self, message: Any) -> None:
        with contextlib.suppress(OSError):  # if it has died, `messages` says how
            self.connection.send(message)


class Children:
    def __init__(self, timeout: float) -> None:
        short = len(tempfile.gettempdir()) < 60  # a socket's path has about 100 bytes
        self.directory = tempfile.mkdtemp(prefix="psgpu-", dir=None if short else "/tmp")
        self._timeout = timeout
        self._children: list[Child] = []
        self._heard: dict[str, Any] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for child in self._children:
            child.process.kill()
        for child in self._children:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.process.wait(20)
            child.connection.close()
        shutil.rmtree(self.directory, ignore_errors=True)

    def start(self, name: str, module: str, defaults: dict[str, str]) -> Child:
        """Run a module's `main(channel)`. `defaults` are environment variables that the user's override."""
        ours, theirs = socket.socketpair()
        command = [sys.executable, "-uPc", "from psgpu.process.channel import run_child; run_child()"]
        environment = defaults | os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        # The child inherits the mask, so a Ctrl-C cannot hit it before it has chosen to ignore that.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, LAUNCHERS_SIGNALS)
        try:
            with theirs:
                arguments = [module, str(theirs.fileno()), self.directory]
                process = subprocess.Popen(
                    command + arguments,
                    env=environment,
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=2,
                )
            self._children.append(Child(name, process, Connection(ours.detach())))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return self._children[-1]

    def messages(self, check: Callable[[], None] = lambda: None) -> Iterator[tuple[Child, Any]]:
        """What the children send. Raises the cause when one fails, dies or falls silent, or `check` raises."""
        try:
            while True:
                check()
                yield from self._poll()
        except (InputError, JobError) as error:
            raise self._cause(error) from None

    def one_from_each(self, children: list[Child]) -> list[Any]:
        """Another child's message is kept for its turn."""
        messages = self.messages()
        while not all(child.name in self._heard for child in children):
            child, message = next(messages)
            self._heard[child.name] = message
        return [self._heard.pop(child.name) for child in children]

    def _poll(self) -> Iterator[tuple[Child, Any]]:
        began = time.monotonic()
        ready = wait([child.connection for child in self._children], _TICK)
        waited = min(time.monotonic() - began, _TICK)  # more means that this process was stopped, not they
        for child in self._children:
            if child.connection not in ready:
                child.silence += waited
                if child.process.poll() is not None:
                    raise _death(child)
                if child.silence > self._timeout:
                    raise JobError(f"{child.name} has been silent for {self._timeout:g} s; it was {child.doing}")
                continue
            try:
                child.silence, message = 0.0, child.connection.recv()
            except (EOFError, OSError):
                raise _death(child) from None
            if isinstance(message, Alive):
                child.doing = message.doing
            elif isinstance(message, Failed):
                raise self._describe(child, message)
            else:
                yield child, message

    def _describe(self, child: Child, failed: Failed) -> Exception:
        if isinstance(failed.error, InputError):
            return failed.error
        states = [
            f"{other.name} is {'silent, and was ' * (other.silence > 2)}{other.doing}"
            for other in self._children
            if failed.from_peer and other is not child and other.name.startswith("worker")
        ]
        return type(failed.error)("; ".join([f"{child.name}: {failed.error}", *states]))

    def _cause(self, error: Exception) -> Exception:
        """A death explains the errors of the others, which may arrive first."""
        if not isinstance(error, InputError):
            time.sleep(0.2)
        return next((_death(child) for child in self._children if child.process.poll() is not None), error)


def _death(child: Child) -> JobError:
    try:
        status = child.process.wait(5)
    except subprocess.TimeoutExpired:
        return JobError(f"{child.name} closed its connection to the launcher")
    how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
    hint = " If nobody killed it, the machine probably ran out of memory." if status == -signal.SIGKILL else ""
    return JobError(f"{child.name} (process {child.process.pid}) {how}.{hint}")
