"""Standard output and error that never raise, so that a full disk or a reader that has left ends no work.

They are for the processes that psgpu owns. Any code may print, also a user's model in the middle of a step.
"""

import io
import os
import sys
from typing import Any

from psgpu.errors import JobError, warn


class ReaderLeftError(JobError):
    """Standard output's reader wanted no more, like `head`. That needs no message."""


class _Descriptor(io.FileIO):
    """Drops what it cannot write."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            written = super().write(data)
        except OSError as error:
            self.failure = error
            return len(data)
        if written is None:  # somebody has made it non-blocking
            self.failure = BlockingIOError("its reader is too slow")
            return len(data)
        return written


_output: _Descriptor | None = None


def guard_standard_streams() -> None:
    """Replace `sys.stdout` and `sys.stderr`. Both escape the characters that their encoding lacks."""
    global _output
    # A closed one's number would go to the next file or socket, and libraries would print into that.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(spare, True)
    os.close(spare)
    _output = _Descriptor(1, "w", closefd=False)
    sys.stdout = _as_text(_output, like=sys.stdout)
    sys.stderr = _as_text(_Descriptor(2, "w", closefd=False), like=sys.stderr)


def check_output_written() -> None:
    """Raise if some of standard output was dropped."""
    failure = _take_failure()
    if isinstance(failure, BrokenPipeError):
        raise ReaderLeftError
    if failure:
        raise JobError(f"standard output: cannot write: {failure.strerror or failure}")


def excuse_lost_output() -> None:
    """Only warn of what was dropped so far. It is for a command whose result is not what it prints."""
    if failure := _take_failure():
        warn(f"standard output: cannot write: {failure.strerror or failure}")


def _take_failure() -> OSError | None:
    assert _output
    sys.stdout.flush()
    failure = _output.failure
    _output.failure = None
    return failure


def _as_text(descriptor: _Descriptor, like: Any) -> io.TextIOWrapper:
    if like is None:  # it was closed
        return io.TextIOWrapper(descriptor, "utf-8", errors="backslashreplace")
    return io.TextIOWrapper(
        descriptor if like.write_through else io.BufferedWriter(descriptor),
        like.encoding,
        errors="backslashreplace",
        line_buffering=like.line_buffering,
        write_through=like.write_through,
    )
