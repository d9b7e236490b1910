"""Shell code from Paddle's settings, as a filter on a stream.

A command runs in a process group of its own, which is killed when its stream ends, in whatever way. The group's leader
is a *guard*: a shell that waits on a pipe from this process, and kills the group when that closes. So the command
also ends if this process is killed. Only a process that leaves the group, as a daemon does, escapes.

The output is read until it is closed, which may be long after bash has ended: bash does not wait for a process
substitution.
"""

import contextlib
import io
import math
import os
import select
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from typing import IO, Any

from psgpu.errors import JobError

_GUARD = "trap '' HUP INT TERM; read -r nothing; kill -s KILL 0"  # a command may signal its own group
_QUOTED_STDERR_BYTES = 2000
_COPIED_BYTES = 1 << 16
_POLL_SECONDS = 0.1


@contextlib.contextmanager
def piped(source: IO[bytes], command: str, subject: str, timeout: float) -> Iterator[io.BufferedReader]:
    """Pass a stream through a command, and yield its output, which the caller reads to the end.

    A failure is raised as a JobError that begins with `subject`. So is a read that takes over `timeout` seconds.
    """

    def feed() -> None:
        with running.stdin:
            while data := source.read(_COPIED_BYTES):
                running.write(data, timeout=math.inf)  # the caller may have no use for more output yet

    with _started(command, subject) as running, running.stdout:
        running.serve_other_pipe(feed)
        yield io.BufferedReader(_Output(running, timeout))
        running.finish(timeout)


@contextlib.contextmanager
def filtered(sink: IO[bytes], command: str, subject: str, timeout: float) -> Iterator[Callable[[Any], None]]:
    """Yield a function that writes bytes to a stream through a command. Failures are raised as by `piped`."""

    def drain() -> None:
        buffer = memoryview(bytearray(_COPIED_BYTES))
        with running.stdout:
            while size := running.read_into(buffer, timeout=math.inf):  # the caller may have nothing to write yet
                sink.write(buffer[:size])

    with _started(command, subject) as running:
        running.serve_other_pipe(drain)
        with running.stdin, contextlib.suppress(BrokenPipeError):
            yield lambda data: running.write(data, timeout)
        running.finish(timeout)


@contextlib.contextmanager
def ending_commands() -> Iterator[None]:
    """Put this around a job. When the process's last job ends, so does any command that a thread has left running."""
    with _everything.lock:
        _everything.jobs += 1
    try:
        yield
    finally:
        with _everything.lock:
            _everything.jobs -= 1
            if not _everything.jobs:
                for running in _everything.commands:
                    running.kill()


class _Command:
    """Each of its pipes is used and closed by one thread. Any thread may `kill` it."""

    def __init__(self, text: str, subject: str, guard: "subprocess.Popen[bytes]", stderr: IO[bytes]) -> None:
        self._name = f"{subject}: `{text}`"
        self._guard = guard
        self._stderr = stderr
        self._process = subprocess.Popen(
            ["bash", "-o", "pipefail", "-c", text],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            process_group=guard.pid,
        )
        assert self._process.stdin and self._process.stdout
        self.stdin = self._process.stdin
        self.stdout = self._process.stdout
        os.set_blocking(self.stdin.fileno(), False)
        os.set_blocking(self.stdout.fileno(), False)
        self._is_killed = False
        self._output_has_ended = False
        self._thread: threading.Thread | None = None
        self._thread_error: Exception | None = None

    def serve_other_pipe(self, serve: Callable[[], None]) -> None:
        """Call the function on a thread of its own. `finish` raises its error."""

        def run() -> None:
            try:
                serve()
            except BrokenPipeError:
                pass  # the command stopped reading; its status says whether that is a fault
            except Exception as error:
                self._thread_error = error
                self.kill()

        self._thread = threading.Thread(target=run, name="pipe", daemon=True)
        self._thread.start()

    def read_into(self, buffer: memoryview, timeout: float) -> int:
        """Fill the buffer, unless the output ends first, and return how many bytes it got."""
        filled = 0
        seconds_left = timeout
        while filled < len(buffer):
            try:
                size = os.readv(self.stdout.fileno(), [buffer[filled:]])
            except BlockingIOError:
                seconds_left -= self._wait_for(self.stdout, select.POLLIN, seconds_left)
                if seconds_left <= 0:
                    raise self._too_slow("give its output", "output", timeout) from None
                continue
            if not size:
                self._output_has_ended = True
                break
            filled += size
        return filled

    def write(self, data: Any, timeout: float) -> None:
        """Raises BrokenPipeError if the command reads no more."""
        unwritten = memoryview(data).cast("B")
        while unwritten:
            try:
                unwritten = unwritten[os.write(self.stdin.fileno(), unwritten) :]
            except BlockingIOError:
                if self._wait_for(self.stdin, select.POLLOUT, timeout) >= timeout:
                    raise self._too_slow("read its input", "input", timeout) from None

    def finish(self, timeout: float) -> None:
        """Wait for the command and for the other pipe's thread, and raise if either has failed."""
        assert self._thread
        try:
            status = self._process.wait(timeout)
        except subprocess.TimeoutExpired:
            raise self._too_slow("end", "output", timeout) from None
        if self._output_has_ended:
            self.kill()  # a background process may hold the input open, and the thread would wait for it
        self._thread.join(timeout)
        if self._thread_error:
            raise self._thread_error
        if status:
            raise JobError(f"{self._name} exited with status {status}: {_tail(self._stderr)}")
        if self._thread.is_alive():
            raise self._too_slow("end", "input" if self._output_has_ended else "output", timeout)

    def kill(self) -> None:
        if self._is_killed:
            return
        self._is_killed = True
        _kill_group(self._guard)
        self._process.kill()  # it may have left the group
        self._process.wait()

    def _wait_for(self, pipe: IO[bytes], event: int, timeout: float) -> float:
        """Wait until the pipe is ready or the time is up, and return the seconds waited."""
        poller = select.poll()
        poller.register(pipe, event)
        waited = 0.0
        while waited < timeout:
            began = time.monotonic()
            is_ready = poller.poll(1000 * _POLL_SECONDS)
            waited += min(time.monotonic() - began, _POLL_SECONDS)  # more means that this process was stopped
            if is_ready:
                break
            if self._process.poll() not in (None, 0):
                self.kill()  # it has failed, so what it left behind is not worth waiting for
        return waited

    def _too_slow(self, action: str, pipe_name: str, timeout: float) -> JobError:
        if self._process.poll() is None:
            return JobError(f"{self._name} did not {action} in {timeout:g} s. If it needs longer, raise --timeout.")
        return JobError(
            f"{self._name} has ended, and its {pipe_name} was still open after {timeout:g} s. A background process "
            "probably holds it open. Redirect that one, as in `helper </dev/null >/dev/null &`, or if it needs longer, "
            "raise --timeout."
        )


class _Output(io.RawIOBase):
    def __init__(self, running: _Command, timeout: float) -> None:
        self._running = running
        self._timeout = timeout

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._running.read_into(memoryview(buffer).cast("B"), self._timeout)


class _Everything:
    """This process's jobs and commands."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # the garbage collector may close a stream while its thread holds this
        self.jobs = 0
        self.commands: frozenset[_Command] = frozenset()


_everything = _Everything()


@contextlib.contextmanager
def _started(text: str, subject: str) -> Iterator[_Command]:
    nowhere = subprocess.DEVNULL
    with (
        tempfile.TemporaryFile() as stderr,
        # Leaving this block closes the guard's pipe, and waits for the guard.
        subprocess.Popen(
            ["/bin/sh", "-c", _GUARD], stdin=subprocess.PIPE, stdout=nowhere, stderr=nowhere, process_group=0
        ) as guard,
    ):
        running = _Command(text, subject, guard, stderr)
        try:
            with _everything.lock:
                _everything.commands |= {running}
            yield running
        finally:
            with _everything.lock:
                _everything.commands -= {running}
            running.kill()


def _kill_group(guard: "subprocess.Popen[bytes]") -> None:
    """The group's id cannot be given to another until its leader has been waited for."""
    if guard.returncode is None:
        with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS raises the second for zombies
            os.killpg(guard.pid, signal.SIGKILL)


def _tail(stderr: IO[bytes]) -> str:
    size = stderr.seek(0, os.SEEK_END)
    stderr.seek(max(0, size - _QUOTED_STDERR_BYTES))
    return stderr.read().decode(errors="replace").strip() or "(nothing on stderr)"
