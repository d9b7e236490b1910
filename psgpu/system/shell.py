"""Shell code from Paddle's settings, as a filter on a stream."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator
from typing import IO, Any

from psgpu.errors import JobError

_QUOTED_STDERR_BYTES = 2000


@contextlib.contextmanager
def filtered(command: str, subject: str, pump: Callable[[Any], None], timeout: float = 300) -> Iterator[Any]:
    """Run a command in bash, with pipes on its stdin and stdout, and yield the process.

    The caller serves one pipe: it writes and closes stdin, or it reads stdout to the end. `pump(process)` serves the
    other, on a thread of its own. A failure is raised as a JobError with `subject`, the exit status and stderr.
    """
    pump_errors: list[Exception] = []

    def run_pump() -> None:
        try:
            pump(process)
        except BrokenPipeError:
            pass  # the command stopped reading; its status says whether that is a fault
        except Exception as error:
            pump_errors.append(error)
            _kill(process)

    with tempfile.TemporaryFile() as stderr:
        process = subprocess.Popen(
            ["bash", "-o", "pipefail", "-c", command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            process_group=0,  # a group of its own, so that a whole pipeline can be killed
        )
        thread = threading.Thread(target=run_pump, name="pipe", daemon=True)
        thread.start()
        try:
            with contextlib.suppress(BrokenPipeError):
                yield process
            process.wait(timeout)
            thread.join(timeout)
        except subprocess.TimeoutExpired:
            raise JobError(f"{subject}: `{command}` did not end in {timeout:g} s") from None
        finally:
            _kill(process)
        if pump_errors:
            raise pump_errors[0]
        if process.returncode:
            raise JobError(f"{subject}: `{command}` exited with status {process.returncode}: {_tail(stderr)}")


@contextlib.contextmanager
def piped(source: IO[bytes], command: str, subject: str, timeout: float) -> Iterator[Any]:
    """Pass a stream through a command, and yield its output, which has `readinto`."""

    def feed(process: Any) -> None:
        with process.stdin:
            shutil.copyfileobj(source, process.stdin)

    with filtered(command, subject, feed, timeout) as process, process.stdout:
        yield process.stdout


def _kill(process: "subprocess.Popen[bytes]") -> None:
    """Kill the process and its group, unless it has ended."""
    if process.poll() is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _tail(stderr: IO[bytes]) -> str:
    size = stderr.seek(0, os.SEEK_END)
    stderr.seek(max(0, size - _QUOTED_STDERR_BYTES))
    return stderr.read().decode(errors="replace").strip() or "(nothing on stderr)"
