"""The processes that share the work on a job's tables."""

from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any, Protocol, TypeVar

Result = TypeVar("Result")

_THREADS = 4
_CONTACT_SECONDS = 0.5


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
    task does not run into the deadline of a collective.
    """
    team.gather_objects(None)
    pool = ThreadPoolExecutor(_THREADS, "tables")
    futures = {number: pool.submit(tasks[number]) for number in range(team.rank, len(tasks), team.size)}
    try:
        while True:
            done, pending = wait(futures.values(), timeout=_CONTACT_SECONDS, return_when=FIRST_EXCEPTION)
            for future in done:
                future.result()  # raises a task's error at once
            own_results = None if pending else {number: future.result() for number, future in futures.items()}
            results_by_rank = team.gather_objects(own_results)
            if None not in results_by_rank:
                return [results_by_rank[number % team.size][number] for number in range(len(tasks))]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
