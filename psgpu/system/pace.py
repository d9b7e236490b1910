"""The pace of long work that runs beside the serving of pulls."""

import contextlib
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

Item = TypeVar("Item")

_LEAST_ROWS = 16


@dataclass(frozen=True, kw_only=True)
class Pace:
    """Work in short turns with pauses between them, so that no pull waits long for a lock or the interpreter."""

    turn_words: int  # the size of the rows that one turn handles
    pause_factor: float  # a pause lasts this many times the CPU time of the turn before it

    def rows_per_turn(self, row_words: int) -> int:
        return max(_LEAST_ROWS, self.turn_words // row_words)

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Pause after the work within the block."""
        began = time.thread_time()
        yield
        if self.pause_factor:
            time.sleep(self.pause_factor * (time.thread_time() - began))

    def over(self, items: Iterable[Item]) -> Iterator[Item]:
        """Yield the items, and pause after the caller's work on each."""
        for item in items:
            with self.turn():
                yield item

    def making(self, items: Iterator[Item]) -> Iterator[Item]:
        """Yield the items, none of which is None, and pause after the work of making each."""
        while True:
            with self.turn():
                item = next(items, None)
            if item is None:
                return
            yield item


FULL_SPEED = Pace(turn_words=1 << 19, pause_factor=0)  # before the server answers calls
BACKGROUND = Pace(turn_words=1 << 16, pause_factor=2)  # works a third of the time
