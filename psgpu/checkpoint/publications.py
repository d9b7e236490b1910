"""A base and its deltas: finding them, and applying a delta to tables."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext

from psgpu.checkpoint import manifest
from psgpu.checkpoint.contents import rows_of
from psgpu.checkpoint.manifest import Checkpoint
from psgpu.checkpoint.rows.row_files import read_key_file
from psgpu.errors import InputError
from psgpu.system.pace import Pace
from psgpu.system.storage import Location, reading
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


def check_followable(root: Location, option: str) -> None:
    """Raise if the directory holds something else than publications. It may be empty, or not there yet."""
    if reason := why_unfollowable(root):
        raise InputError(f"{option}: {reason}")


def why_unfollowable(root: Location) -> str | None:
    """It raises only if the directory cannot be read."""
    advice = "Give the directory that --publish names."
    with reading(root):
        if root.kind == "file":
            return f"{root} is a file. {advice}"
        is_single = (root / manifest.MANIFEST).kind
        is_job_output = manifest.complete_numbers(root / "checkpoint") and not manifest.complete_numbers(root)
    if is_single or is_job_output:
        found = "one checkpoint or publication" if is_single else "a job's output"
        return f"{root} is {found}. {advice}"
    return None


def apply_delta(
    delta: Checkpoint,
    tables: Mapping[int, Table],
    pace: Pace,
    position: tuple[int, int] = (0, 1),
    writing: AbstractContextManager[object] | None = None,
) -> None:
    """Change the tables of shard I of N in place, in short turns. Each holds the lock `writing`, if there is one."""
    precision = delta.manifest.precision
    for table in tables.values():
        if table.layout.serving and table.precision != precision:  # its rows would be rounded in silence
            raise InputError(f"{delta.directory} is in {precision}, and follows rows in {table.precision}")
    lock = writing or nullcontext()
    for record in delta.manifest.tables:
        table = tables[record.id]
        step = pace.rows_per_turn(table.layout.words)
        for name in record.deleted:
            for keys in read_key_file(delta.directory, delta.file(name)):
                for start in pace.over(range(0, len(keys), step)):
                    with lock:
                        table.store.remove(keys[start : start + step])
        for batch in pace.making(rows_of(delta, table.config, position)):
            for start in pace.over(range(0, len(batch.keys), step)):
                with lock:
                    table.restore(batch.part(slice(start, start + step)))
