"""A base and its deltas: finding them, and applying a delta to tables."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext

from psgpu.checkpoint import manifest
from psgpu.checkpoint.contents import rows_of
from psgpu.checkpoint.manifest import Checkpoint
from psgpu.checkpoint.row_files import read_key_file
from psgpu.errors import InputError
from psgpu.system.pace import Pace
from psgpu.table.sparse_table import Table


def with_ancestors(stored: Checkpoint) -> list[Checkpoint]:
    """Return what must be loaded, in order, to get the stored tables: for a delta, its base and all deltas up to it."""
    chain = [stored.require("checkpoint", "base", "delta")]
    while chain[-1].manifest.kind == "delta":
        chain.append(_parent_of(chain[-1]))
    return chain[::-1]


def _parent_of(delta: Checkpoint) -> Checkpoint:
    name = delta.directory.name
    if not name.isdecimal():
        raise InputError(f"{delta.directory} is a delta, and is not among the numbered publications that it follows")
    directory = manifest.numbered(delta.directory.parent, int(name) - 1)
    if not (directory / manifest.MANIFEST).kind:
        raise InputError(f"{delta.directory} is a delta, and the publication before it, {directory}, is missing")
    parent = manifest.open_checkpoint(directory).require("base", "delta")
    if parent.manifest.id != delta.manifest.parent:
        raise InputError(f"{delta.directory} follows another publication than {directory}")
    return parent


def apply_delta(
    delta: Checkpoint,
    tables: Mapping[int, Table],
    pace: Pace,
    position: tuple[int, int] = (0, 1),
    writing: AbstractContextManager[object] | None = None,
) -> None:
    """Change the tables of shard I of N in place, in short turns. Each holds the lock `writing`, if there is one."""
    lock = writing or nullcontext()
    for record in delta.manifest.tables:
        table = tables[record.id]
        step = pace.rows_per_turn(table.layout.words)
        for name in record.deleted:
            for keys in read_key_file(delta.directory, delta.file(name)):
                for start in pace.over(range(0, len(keys), step)):
                    with lock:
                        table.store.remove(keys[start : start + step])
        for batch in rows_of(delta, table.config, position):
            for start in pace.over(range(0, len(batch.keys), step)):
                with lock:
                    table.restore(batch.part(slice(start, start + step)))
