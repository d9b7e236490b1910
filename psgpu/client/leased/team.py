"""The processes that share the work on a job's tables."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple, Protocol, TypeVar

from psgpu.errors import InputError, JobError, LeaseError, ServiceError
from psgpu.rpc.wire import ServerRestarted

Result = TypeVar("Result")

_THREADS = 4
_CONTACT_SECONDS = 0.5
_SHARED_ERRORS = (ServerRestarted, LeaseError, ServiceError, JobError, InputError)  # subclasses before their bases


class _Outcome(NamedTuple):
    """Of one member's tasks."""

    results: dict[int, Any]  # by the task's number
    errors: list[tuple[int, str]]  # each with its class's place in _SHARED_ERRORS


class Team(Protocol):
    """A job's workers, as one of them sees them."""

    rank: int
    size: int

    def gather_objects(self, own: Any) -> list[Any]:
        """Wait for all members, and return what each gave, by rank."""


class Alone:
    """A team of one process."""

    rank = 0
    size = 1

    def gather_objects(self, own: Any) -> list[Any]:
        return [own]


def run_once(team: Team, task: Callable[[], Result]) -> Result:
    """Run a task on the first member, and return its result on all."""
    return run_shared(team, [task])[0]


def run_shared(team: Team, tasks: Sequence[Callable[[], Result]]) -> list[Result]:
    """Run each task on one member, and return all results, in order, on every member.

    No task starts before all members have made this call. They then exchange a message twice a second, so that a long
    task does not run into the deadline of a collective. If a task raises one of psgpu's errors, no further task starts
    on its member, and all members raise the same error once none is running. So they can go on together.
    """
    team.gather_objects(None)
    pool = ThreadPoolExecutor(_THREADS, "tables")
    futures = {number: pool.submit(tasks[number]) for number in range(team.rank, len(tasks), team.size)}
    try:
        while True:
            outcomes = team.gather_objects(_wait_for_outcome(futures))
            if None not in outcomes:
                break
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    errors = [error for outcome in outcomes for error in outcome.errors]
    if errors:
        kind, message = max(errors, key=lambda error: error[0])  # a restart, which may pass, counts last
        raise _SHARED_ERRORS[kind](message)
    return [outcomes[number % team.size].results[number] for number in range(len(tasks))]


def _wait_for_outcome(futures: Mapping[int, Future[Any]]) -> _Outcome | None:
    """Return None if a task is still running after a short time. An error that is not psgpu's is raised at once."""
    running = [future for future in futures.values() if not future.done()]
    wait(running, timeout=_CONTACT_SECONDS, return_when=FIRST_EXCEPTION)
    ended = {number: future for number, future in futures.items() if future.done()}
    outcome = _Outcome(results={}, errors=[])
    for number, future in ended.items():
        if future.cancelled():
            continue
        try:
            outcome.results[number] = future.result()
        except _SHARED_ERRORS as error:
            kind = next(place for place, shared in enumerate(_SHARED_ERRORS) if isinstance(error, shared))
            outcome.errors.append((kind, str(error)))
    if outcome.errors:
        for future in futures.values():
            future.cancel()  # this leaves those alone that have begun
    return outcome if len(ended) == len(futures) else None
