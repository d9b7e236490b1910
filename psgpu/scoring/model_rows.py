"""Where a model that is served has its rows: in this process, or on embedding servers."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from psgpu.checkpoint.contents import load_tables, rows_of, seeds_of
from psgpu.checkpoint.manifest import Checkpoint
from psgpu.checkpoint.publications import apply_delta
from psgpu.client.pull_push import Client
from psgpu.config.paddle.descriptor import Descriptor, check_layouts
from psgpu.errors import InputError, ServiceError
from psgpu.native.key_index import KeyIndex
from psgpu.rpc import wire
from psgpu.scoring.pooling import Pull
from psgpu.system.pace import Pace
from psgpu.table.layout import Keys
from psgpu.table.sparse_table import Flags, Table


class ModelRows(Protocol):
    def prepare(self, stored: Checkpoint) -> Callable[[Pace], Pull]:
        """Raise if its tables do not fit. Return the function that takes them in, which says how to pull from them."""


class OwnRows:
    """A base gets new tables, and whoever pulls from the old ones keeps those. A delta changes them in place."""

    def __init__(self) -> None:
        self._descriptor: Descriptor | None = None
        self._tables: Mapping[int, Table] = {}

    def prepare(self, stored: Checkpoint) -> Callable[[Pace], Pull]:
        descriptor = stored.descriptor()
        if stored.manifest.kind != "delta":
            return lambda _: self._load(stored, descriptor)
        assert self._descriptor, "a delta follows a base"
        check_layouts(descriptor, self._descriptor, str(stored.directory), "its base")
        return partial(self._apply, stored)

    def _load(self, stored: Checkpoint, descriptor: Descriptor) -> Pull:
        self._tables = load_tables(stored, descriptor)
        self._descriptor = descriptor
        return partial(_pull_from_tables, self._tables)

    def _apply(self, delta: Checkpoint, pace: Pace) -> Pull:
        apply_delta(delta, self._tables, pace)
        return partial(_pull_from_tables, self._tables)


class RowsOnServers:
    """The servers load or follow the tables themselves. They need not be there before the first publication is."""

    def __init__(self, connect: Callable[[], Client]) -> None:
        self._connect = connect
        self._client: Client | None = None

    def prepare(self, stored: Checkpoint) -> Callable[[Pace], Pull]:
        if self._client is None:
            self._client = self._connect()
        for table in stored.descriptor().tables:
            width = self._client.width(table.id)
            if width != table.width:
                raise InputError(
                    f"table {table.id} of {stored.directory} has {table.width} weights for a key, "
                    f"and that of --servers has {width}"
                )
        pull = partial(_pull_from_servers, self._client)
        return lambda _: pull


def pull_of_chosen_keys(stored: Checkpoint, keys: KeyIndex) -> Pull:
    """Read through the tables of a checkpoint or a base, and keep only these keys' rows. Others then seem absent."""
    seeds = seeds_of(stored)
    tables = {}
    for config in stored.descriptor().tables:
        table = Table(config, seeds.get(config.id, config.id))
        for rows in rows_of(stored, config):
            table.restore(rows.take(np.flatnonzero(keys.find(rows.keys.copy()) >= 0)))
        tables[config.id] = table
    return partial(_pull_from_tables, tables)


def _pull_from_tables(
    tables: Mapping[int, Table], table: int, keys: Keys, counts: bool
) -> tuple[NDArray[np.float32], Flags]:
    return tables[table].pull(keys, counts)


def _pull_from_servers(client: Client, table: int, keys: Keys, counts: bool) -> tuple[NDArray[np.float32], Flags]:
    try:
        return client.pull(keys, table, counts, found=True)
    except (ServiceError, InputError) as error:  # whatever they refuse is no fault of the request
        raise wire.Unavailable(f"the rows cannot be pulled: {error}") from None
