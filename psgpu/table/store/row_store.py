"""What a table asks of the place where its rows lie: memory, or memory in front of a disk."""

import abc
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from psgpu.table.layout import Keys, Layout, StoredRows
from psgpu.table.row_operation import RowOperation
from psgpu.table.store.packed_rows import Packed

Result = TypeVar("Result")

ROWS_PER_LOCK = 1 << 14  # work on the whole table lets readers in after this many rows
REGIONS = 4096


class Write(NamedTuple):
    """The circumstances of a write. A store on disk keeps the first three with the rows."""

    writer: str = ""  # a job's id, or "client"
    sender: str = ""  # of a push, with its sequence
    sequence: int = 0
    check: Callable[[StoredRows, int], None] | None = None  # gets the rows and the number of new keys; raises to refuse


PLAIN_WRITE = Write()


class FrozenRows(abc.ABC):
    """Rows as they were at one instant, whatever has been written since. One thread at a time may take them."""

    @abc.abstractmethod
    def __len__(self) -> int:
        """How many have not been taken yet."""

    @abc.abstractmethod
    def take(self, limit: int) -> StoredRows:
        """Up to `limit` further rows, and at least one if any are left."""


class RowStore(abc.ABC):
    """It is safe for any number of readers beside one writer. A reader sees a write's rows all before or all after it.

    A function that is given `Packed` rows may be running under the store's lock. It must not call the store, change
    the rows or keep a view of them.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @property
    @abc.abstractmethod
    def keys_with_embedx(self) -> int: ...

    @property
    @abc.abstractmethod
    def changed_rows(self) -> int:
        """How many of the rows have been written since `track_changes`."""

    @property
    def reads_disk(self) -> bool:
        """Whether rows may be on disk alone."""
        return False

    def regions(self, keys: Keys) -> NDArray[np.uint16]:
        """A number below REGIONS for each key. Keys whose numbers are close are quicker to read together."""
        return np.zeros(len(keys), np.uint16)

    @abc.abstractmethod
    def nbytes(self, new_keys: int = 0, with_embedx: int = 0) -> int:
        """The memory that it uses, or would use with that many more keys, of which some have embedx."""

    @abc.abstractmethod
    def read(self, keys: Keys, use: Callable[[Packed], Result]) -> Result:
        """Call `use` with the keys' rows, and return its result."""

    @abc.abstractmethod
    def scan(self, cursor: int, limit: int, use: Callable[[Keys, Packed], Result]) -> tuple[Result, int]:
        """Call `use` with up to `limit` keys and their rows. Returns its result, and the cursor for the next ones.

        The first cursor is 0, and so is the one after the last row. If nothing is written, each row comes once.
        """

    def walk(self, limit: int, use: Callable[[Keys, Packed], Result]) -> Iterator[Result]:
        """For the writer: yield the results of a whole scan. An empty table has an empty batch too."""
        result, cursor = self.scan(0, limit, use)
        yield result
        while cursor:
            result, cursor = self.scan(cursor, limit, use)
            yield result

    @abc.abstractmethod
    def put(self, stored: StoredRows, write: Write) -> None:
        """Replace or create rows. Of two with one key, the later counts. If this raises, nothing has changed."""

    @abc.abstractmethod
    def update(self, keys: Keys, change: Callable[[Packed], StoredRows], write: Write, *, may_fail: bool) -> None:
        """Put what `change` makes of the keys' present rows. It may raise only if it `may_fail`."""

    @abc.abstractmethod
    def remove(self, keys: Keys) -> None:
        """Delete those of the keys that exist."""

    @abc.abstractmethod
    def apply(self, operation: RowOperation) -> None:
        """Change every row. Readers go on, and may see some rows before it and some after."""

    @abc.abstractmethod
    def expect(self, count: int) -> None:
        """Give the index its size for that many keys at once, which is quicker than growing to it."""

    @abc.abstractmethod
    def track_changes(self) -> None:
        """Begin to note which rows are written, and forget those so far. An operation is not a write."""

    @abc.abstractmethod
    def freeze(self, changed_only: bool) -> FrozenRows:
        """All rows, or those written since `track_changes`. It counts as a write. Drop the result to end its cost."""
