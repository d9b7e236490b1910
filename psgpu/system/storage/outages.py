"""Waiting for a remote store that fails or is silent."""

import contextlib
import random
import re
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from psgpu.errors import JobError, warn

Result = TypeVar("Result")

_DEFAULT_TIMEOUT_SECONDS = 300.0
_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 2.0
_WARNING_SECONDS = 10.0  # into an outage
_AFTERMATH_SECONDS = 2.0  # what begins this soon after an outage was given up, such as cleaning up, is tried only once
_LEFT_OVER_SECONDS = 60.0  # a thread that makes a request still later has other work than the job's
_NEVER = -float("inf")
_KEPT_FAILING = "the store kept failing"
_SHORTEST_SILENCE_SECONDS = 3.0
_LONGEST_SILENCE_SECONDS = 30.0

# pyarrow tells the cause only in the text of an OSError. Whatever S3's client reports may pass, unless it is a refusal.
_FAILURE = re.compile(
    r"AWS Error "
    r"|Please try again|Please reduce your request rate"  # S3 about single keys, when many are deleted
    r"|google::cloud::Status\((UNAVAILABLE|DEADLINE_EXCEEDED|INTERNAL|RESOURCE_EXHAUSTED)"
)
_REFUSAL = re.compile(
    r"AWS Error (ACCESS_DENIED|NO_SUCH_BUCKET|NO_SUCH_KEY|RESOURCE_NOT_FOUND|INVALID_\w+|MISSING_\w+|\w*SIGNATURE\w*)"
    r"|HTTP status (30\d|40[0-7]|41\d|501)"
    r"|curlCode: (1|3|51|58|60|77),"  # a malformed address, or a certificate that is not trusted
)

_timeouts: list[float] = []  # of the jobs that run in this process
# The threads that a job has started and left running, each with when the job ended.
_left_over: weakref.WeakKeyDictionary[threading.Thread, float] = weakref.WeakKeyDictionary()
_failing: dict[str, str] = {}  # the store's last answer about each file that has not succeeded since


class StoreError(JobError):
    """A remote store has failed. It is neither an OSError nor a ValueError, which readers take for damage."""


@contextlib.contextmanager
def store_timeout(seconds: float) -> Iterator[None]:
    """Set how long all threads of this process wait for a remote store that fails or is silent.

    Threads that begin within the outermost of these contexts give up when it ends, so as not to hold up the exit.
    A JobError that leaves it during an outage names that too, as whoever waited for the data may have given up first.
    """
    earlier_threads = set(threading.enumerate())
    if not _timeouts:
        _failing.clear()
    _timeouts.append(seconds)
    try:
        yield
    except JobError as error:
        _name_outage_in(error)
        raise
    finally:
        _timeouts.remove(seconds)
        if not _timeouts:
            abandon_threads(set(threading.enumerate()) - earlier_threads)


def abandon_threads(threads: Iterable[threading.Thread]) -> None:
    """Nobody needs their results. So they wait for no store that fails, unless a job is still running."""
    _left_over.update(dict.fromkeys(threads, time.monotonic()))


def _name_outage_in(error: JobError) -> None:
    failures = list(_failing.items())
    if failures and not isinstance(error, StoreError) and _KEPT_FAILING not in str(error):
        subject, cause = next((failure for failure in failures if failure[0] in str(error)), failures[0])
        error.args = (f"{str(error).rstrip('.')}. Meanwhile {_KEPT_FAILING}: {subject}: {cause}",)


def timeout_seconds() -> float:
    return next(reversed(_timeouts), _DEFAULT_TIMEOUT_SECONDS)


def silence_seconds(attempts: int = 1) -> float:
    """How long a request may go without a byte, so that half of the timeout has room for that many attempts."""
    half = timeout_seconds() / 2
    seconds = min(max(half / attempts, _SHORTEST_SILENCE_SECONDS), _LONGEST_SILENCE_SECONDS, half)
    return max(seconds, 1.0)  # S3's client counts whole seconds


def is_outage(error: OSError) -> bool:
    """Whether the same request may succeed later."""
    if isinstance(error, ConnectionError | TimeoutError):
        return True
    return bool(_FAILURE.search(str(error))) and not _REFUSAL.search(str(error))


def cause_of(error: OSError) -> str:
    """The store's own words, in one line."""
    first_line = (error.strerror or str(error)).partition("\n")[0]
    return first_line.rstrip(" :.")


def outage_error(subject: object, error: OSError) -> StoreError:
    return StoreError(
        f"{subject}: {_KEPT_FAILING}, and the timeout of {timeout_seconds():g} s is over: {cause_of(error)}"
    )


class Retries:
    """Repeats the requests to one store. All threads share it, so that an outage is told of and waited for once."""

    def __init__(self) -> None:
        self._warned_at = _NEVER
        self._gave_up_at = _NEVER
        self._interrupted_at = _NEVER

    def run(self, subject: object, attempt: Callable[[], Result]) -> Result:
        """Call `attempt` until it succeeds. A refusal is raised at once, and StoreError after the timeout."""
        try:
            return self._repeat(subject, attempt)
        except KeyboardInterrupt:  # or the cleaning up that follows would wait for the same outage
            self._interrupted_at = time.monotonic()
            raise

    def _repeat(self, subject: object, attempt: Callable[[], Result]) -> Result:
        began = time.monotonic()
        timeout = timeout_seconds()
        failing_since = None
        pause = _FIRST_PAUSE_SECONDS
        while True:
            try:
                result = attempt()
                _failing.pop(str(subject), None)
                return result
            except OSError as error:
                if not is_outage(error):
                    _failing.pop(str(subject), None)
                    raise
                _failing[str(subject)] = cause_of(error)
                now = time.monotonic()
                if failing_since is None:
                    failing_since = max(began, now - silence_seconds())  # a long transfer went well until then
                seconds_left = failing_since + timeout - now
                if seconds_left <= 0:
                    self._gave_up_at = now
                if began < self._gave_up_at + _AFTERMATH_SECONDS:
                    raise outage_error(subject, error) from None
                if began < self._interrupted_at + _AFTERMATH_SECONDS:
                    raise StoreError(f"{subject}: Ctrl-C came while the store failed: {cause_of(error)}") from None
                if not _timeouts and began < _left_over.get(threading.current_thread(), _NEVER) + _LEFT_OVER_SECONDS:
                    raise StoreError(f"{subject}: the job ended while the store failed: {cause_of(error)}") from None
                if now - failing_since >= _WARNING_SECONDS and now - self._warned_at >= timeout:
                    self._warned_at = now
                    warn(f"{subject}: the store fails, and is tried for {seconds_left:.0f} s more: {cause_of(error)}")
            # Workers that failed together must not all come back together. The global generator is the user's.
            time.sleep(min(pause * random.SystemRandom().uniform(0.5, 1), seconds_left))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
