"""Shell code from Paddle's settings, as a filter on a stream."""

import contextlib
import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator
from typing import IO, Any

from psgpu.errors import JobError


@contextlib.contextmanager
def filtered(command: str, subject: str, pump: Callable[[Any], None], timeout: float = 300) -> Iterator[Any]:
    """Gives the process. `pump` gets it too, on another thread, and serves the pipe that the caller does not.

    The caller must close stdin or drain stdout. A failure is raised with the exit status and stderr.
    """
    faults: list[Exception] = []

    def run() -> None:
        try:
            pump(process)
        except BrokenPipeError:
            pass  # the command stopped reading; its status says whether that is a fault
        except Exception as fault:
            faults.append(fault)
            _end(process)

    with tempfile.TemporaryFile() as errors:
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
        process = subprocess.Popen(["bash", "-o", "pipefail", "-c", command], process_group=0, **pipes)
        thread = threading.Thread(target=run, name="pipe", daemon=True)
        thread.start()
        try:
            with contextlib.suppress(BrokenPipeError):
                yield process
            process.wait(timeout)
            thread.join(timeout)
        except subprocess.TimeoutExpired:
            raise JobError(f"{subject}: `{command}` did not end in {timeout:g} s") from None
        finally:
            _end(process)
        if faults:
            raise faults[0]
        if process.returncode:
            raise JobError(f"{subject}: `{command}` exited with status {process.returncode}: {_last_words(errors)}")


def _end(process: "subprocess.Popen[bytes]") -> None:
    if process.poll() is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _last_words(errors: IO[bytes]) -> str:
    errors.seek(max(0, errors.seek(0, os.SEEK_END) - 2000))
    return errors.read().decode(errors="replace").strip() or "(nothing on stderr)"
