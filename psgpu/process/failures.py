"""Which exceptions get one line, and which a traceback.

Any code can run out of memory, files, threads or disk, and each library says so in a way of its own. So that is
recognised here, where a process ends, and not where it is raised.
"""

import contextlib
import errno
import mmap
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator

from psgpu.errors import InputError, JobError

JOB_MEMORY_ADVICE = "Lower --pass-size or --batch-size, or make the model smaller."

_MEMORY = "out of memory"
_FILES = "too many open files"
_THREADS = "cannot start a thread or a process"
_DISK = "out of disk space"

_BY_ERRNO = {
    errno.ENOMEM: _MEMORY,
    errno.EMFILE: _FILES,
    errno.ENFILE: _FILES,
    errno.ENOSPC: _DISK,
    errno.EDQUOT: _DISK,
}
# Compiled libraries give only a text, in a RuntimeError, an ImportError or a class of their own.
_BY_TEXT = {os.strerror(number): shortage for number, shortage in _BY_ERRNO.items()} | {
    "can't allocate memory": _MEMORY,  # torch
    "out of memory": _MEMORY,  # CUDA
    "Storage size calculation overflowed": _MEMORY,  # torch, for 2^63 bytes or more
    "Overflow when unpacking long": _MEMORY,  # torch, for such a dimension
    "array is too big": _MEMORY,  # NumPy, likewise
    "std::bad_alloc": _MEMORY,
    "failed to map segment from shared object": _MEMORY,  # the dynamic loader
    "cannot map zero-fill pages": _MEMORY,
    "can't start new thread": _THREADS,
    os.strerror(errno.EAGAIN): _THREADS,
}
_ADVICE = {
    _FILES: "Raise the limit with ulimit -n.",
    _THREADS: "See ulimit -u, ulimit -v and the cgroup's pids.max.",
}
_LONGEST_DETAIL = 200
_RESERVE_BYTES = 4 << 20

# Code that psgpu runs for its own ends. A user's model is in none of these.
_OWN_PACKAGES = {"psgpu", "__main__", "grpc", "pyarrow", *sys.stdlib_module_names}


def explained(error: BaseException, memory_advice: str = "") -> InputError | JobError | None:
    """Return the error to show in one line, or None for a bug in psgpu or in a user's model."""
    if isinstance(error, InputError) and getattr(error.__context__, "errno", None) in _BY_ERRNO:
        return JobError(str(error))  # the file that it names is not at fault
    if isinstance(error, InputError | JobError):
        return error
    if failure := exhaustion(error, memory_advice):
        return failure
    return _refusal(error) if _is_from_own_code(error) else None


def reportable(error: BaseException) -> InputError | JobError:
    """Return the error that a launcher raises for one of a child's. A bug's has the traceback as its text."""
    return explained(error, JOB_MEMORY_ADVICE) or JobError("".join(traceback.format_exception(error)).rstrip())


@contextlib.contextmanager
def memory_to_report() -> Iterator[None]:
    """Hold some address space during the block. If that uses up the rest, this is enough to say so."""
    with mmap.mmap(-1, _RESERVE_BYTES, flags=mmap.MAP_PRIVATE):
        yield


def on_exhausted_thread(end: Callable[[BaseException], object]) -> None:
    """Have `end` called if a thread of psgpu's or gRPC's dies for lack of a resource. Others would wait for it."""

    def hook(death: threading.ExceptHookArgs) -> None:
        error = death.exc_value
        if error and _is_from_own_code(error) and exhaustion(error):
            end(error)
        else:
            threading.__excepthook__(death)

    threading.excepthook = hook


def exhaustion(error: BaseException, memory_advice: str = "") -> JobError | None:
    """Return an error that names the resource, if the lack of one has led to this exception."""
    for cause in reversed(list(_causes(error))):
        if shortage := _shortage(cause):
            advice = memory_advice if shortage == _MEMORY else _ADVICE.get(shortage, "")
            detail = _detail(cause)
            statement = shortage if detail.lower() in ("", shortage) else f"{shortage}: {detail}"
            return JobError(f"{statement}. {advice}".rstrip())
    return None


def _refusal(error: BaseException) -> InputError | JobError | None:
    """Return one line if the system has refused something, in a place where psgpu did not expect that."""
    if isinstance(error, FileNotFoundError) and not _has_working_directory():
        return InputError("the working directory has been removed")
    if isinstance(error, OSError):
        return JobError(_detail(error))
    if isinstance(error, UnicodeEncodeError) and error.encoding == "utf-8":
        return InputError(f"a name is not valid UTF-8: {error.object[:_LONGEST_DETAIL]!r}")
    if isinstance(error, SystemError) and "exception set" in str(error):  # Python 3.11, without room for its own stack
        return JobError(f"probably {_MEMORY}: {error}")
    if isinstance(error, ValueError) and str(error).startswith("embedded null"):
        return InputError("a name holds a zero byte")
    return None


def _has_working_directory() -> bool:
    try:
        os.getcwd()
    except FileNotFoundError:
        return False
    return True


def _causes(error: BaseException) -> Iterator[BaseException]:
    """Yield the error and those that led to it, the latest first."""
    seen = set()
    cause: BaseException | None = error
    while cause is not None and id(cause) not in seen:
        seen.add(id(cause))
        yield cause
        cause = cause.__cause__ or cause.__context__


def _shortage(error: BaseException) -> str | None:
    if isinstance(error, InputError | JobError):  # it may quote anything
        return None
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":  # torch's
        return _MEMORY
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    return next((shortage for words, shortage in _BY_TEXT.items() if words in text), None)


def _detail(error: BaseException) -> str:
    """Return the part of a message that says what was asked for."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    sentences = [sentence for line in str(error).splitlines() for sentence in line.split(". ") if sentence]
    telling = [sentence for sentence in sentences if "to allocate" in sentence]
    telling += [sentence for sentence in sentences if any(words in sentence for words in _BY_TEXT)]
    return next(iter(telling + sentences), "")[:_LONGEST_DETAIL].rstrip(".")


def _is_from_own_code(error: BaseException) -> bool:
    """Whether it has passed through no model."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return all(module.partition(".")[0] in _OWN_PACKAGES for module in modules)
