"""Finding the publications of a directory that make up one state of the tables."""

from psgpu.checkpoint import manifest
from psgpu.checkpoint.manifest import Checkpoint
from psgpu.errors import InputError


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
