"""Long work beside the serving of pulls."""

import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")


class Pace:
    """Work in short turns with pauses between them, so that no pull waits long for a lock or the interpreter."""

    def __init__(self, share: float | None) -> None:
        """`share` is the part of the time to work in. None is full speed."""
        self._share = share

    def rows(self, words: int) -> int:
        """For one turn."""
        return max(16, (1 << 16 if self._share else 1 << 19) // words)

    def over(self, items: Iterable[Item]) -> Iterator[Item]:
        for item in items:
            began = time.thread_time()
            yield item
            if self._share:
                time.sleep((time.thread_time() - began) * (1 / self._share - 1))
