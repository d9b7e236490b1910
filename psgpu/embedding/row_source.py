"""Where the rows of a pass come from."""

from collections.abc import Mapping
from typing import Protocol

from psgpu.client.pull_push import highest_step
from psgpu.client.row_transfer import read_rows
from psgpu.client.shards import Shards
from psgpu.table.layout import Keys, Rows
from psgpu.table.sparse_table import Table


class RowSource(Protocol):
    def seed(self, table: int) -> int:
        """Return the seed of the table's initial values."""

    def steps(self, table: int) -> int:
        """Return how many steps the table has taken, if its rule counts them, and else 0."""

    def read(self, table: int, keys: Keys, rows: Rows) -> None:
        """Fill `rows` with a whole row for each key. An absent key gives its initial row."""


class LocalRows:
    """Tables in this process, with which the kernels are tested and timed apart from any server."""

    def __init__(self, tables: Mapping[int, Table]) -> None:
        self._tables = tables

    def seed(self, table: int) -> int:
        return self._tables[table].seed

    def steps(self, table: int) -> int:
        return self._tables[table].steps or 0

    def read(self, table: int, keys: Keys, rows: Rows) -> None:
        rows[:] = self._tables[table].read(keys)


class RemoteRows:
    def __init__(self, shards: Shards) -> None:
        self._shards = shards

    def seed(self, table: int) -> int:
        return self._shards.table(table).seed

    def steps(self, table: int) -> int:
        return highest_step(self._shards.descriptions, table)

    def read(self, table: int, keys: Keys, rows: Rows) -> None:
        read_rows(self._shards, table, keys, rows)
