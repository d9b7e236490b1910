"""The manifest of a checkpoint, a publication or a snapshot of version 1. A directory that has one is complete."""

import math
import os
from dataclasses import dataclass

from psgpu.checkpoint.files.checked_files import read_file, verify_file
from psgpu.checkpoint.files.checked_json import read_json, write_json
from psgpu.checkpoint.manifest_checks import check_manifest
from psgpu.checkpoint.records import (
    FileRecord,
    Kind,
    Manifest,
    ModelRecord,
    ProgressRecord,
    manifest_from_json,
    manifest_to_json,
    manifest_version,
)
from psgpu.checkpoint.versions import MANIFEST_FORMAT
from psgpu.config.paddle.descriptor import Descriptor, parse_descriptor
from psgpu.config.table_config import RowPrecision
from psgpu.errors import InputError
from psgpu.system.storage import Location, locate, reading, writing

MANIFEST = "manifest.json"
CATALOG = "catalog.json"  # what a server's data directory has in its place
DESCRIPTOR = "fleet_desc.prototxt"
FEED = "data_feed.prototxt"
ROOT_SCOPE = "root_scope.safetensors"
OPTIMIZER = "optimizer.safetensors"
STATISTICS = "statistics.safetensors"
_FORMAT = "psgpu-checkpoint"
_DEVIATIONS = 4  # a shard's number of keys is very rarely more than this many standard deviations above the mean
_OWN_SUFFIXES = (".arrow", ".safetensors", ".prototxt", ".partial")


@dataclass(frozen=True, kw_only=True)
class Metadata:
    """The fields of a `Manifest` that its writer chooses. The rest follow from the files."""

    kind: Kind = "checkpoint"
    sequence: int = 0
    parent: str = ""
    precision: RowPrecision = "fp32"
    model: ModelRecord | None = None
    progress: ProgressRecord | None = None


@dataclass(frozen=True)
class Checkpoint:
    """A complete directory of any kind. Its files are checked against their checksums when they are read."""

    directory: Location
    manifest: Manifest

    @property
    def serving_precision(self) -> RowPrecision | None:
        """That of a publication's rows. None for the other kinds, whose rows can be trained."""
        return self.manifest.precision if self.manifest.kind in ("base", "delta") else None

    def has(self, name: str) -> bool:
        return any(file.name == name for file in self.manifest.files)

    def file(self, name: str) -> FileRecord:
        for file in self.manifest.files:
            if file.name == name:
                return file
        raise InputError(f"{self.directory} has no {name}")

    def read(self, name: str) -> bytes:
        return read_file(self.directory, self.file(name))

    def text(self, name: str) -> str:
        try:
            return self.read(name).decode()
        except UnicodeDecodeError:
            raise InputError(f"{self.directory / name}: damaged: it is not UTF-8") from None

    def descriptor(self) -> Descriptor:
        descriptor = parse_descriptor(self.text(DESCRIPTOR), str(self.directory / DESCRIPTOR))
        described = sorted(table.id for table in descriptor.tables)
        listed = sorted(table.id for table in self.manifest.tables)
        if listed != described:
            raise InputError(
                f"{self.directory / MANIFEST}: damaged: it lists the tables {listed}, and {DESCRIPTOR} has {described}"
            )
        return descriptor

    def expected_keys(self, shards: int) -> dict[int, int]:
        """The number of keys that each of that many shards should make room for, by table id.

        A snapshot has the rows of one shard only, so its keys are not divided.
        """
        if self.manifest.kind == "snapshot":
            shards = 1
        expected = {}
        for table in self.manifest.tables:
            if table.keys:
                mean = table.keys // shards
                deviation = math.isqrt(mean)  # at most, as keys fall on the shards at random
                expected[table.id] = min(table.keys, mean + _DEVIATIONS * deviation)
        return expected

    def verify(self) -> None:
        for file in self.manifest.files:
            verify_file(self.directory, file)

    def require(self, *kinds: Kind) -> "Checkpoint":
        """Return this checkpoint if it is of one of these kinds, and raise if not."""
        if self.manifest.kind not in kinds:
            wanted = " or a ".join(dict.fromkeys(kinds))
            raise InputError(f"{self.directory} is a {self.manifest.kind}, and this needs a {wanted}")
        return self


def numbered(root: Location, number: int) -> Location:
    return root / f"{number:06d}"


def complete_numbers(root: Location, after: int = -1) -> list[int]:
    """List, in rising order, the numbers above `after` whose directory under `root` has a manifest."""
    with reading(root):
        numbers = sorted(int(name) for name in root.names() if name.isdecimal() and int(name) > after)
        return [number for number in numbers if (numbered(root, number) / MANIFEST).kind]


def next_number(root: Location) -> int:
    return max(complete_numbers(root), default=0) + 1


def begin(directory: Location) -> Location:
    """Make and return an empty staging directory. Once it is filled, `commit` turns it into `directory`."""
    with writing(directory):
        if (directory / MANIFEST).kind:
            raise InputError(f"{directory} exists already, and is never rewritten")
        if any(not name.endswith(_OWN_SUFFIXES) for name in directory.names()):
            raise InputError(f"{directory} is in the way, and is not psgpu's")
        directory.remove()  # what is left of one that was being discarded
        directory.staging().remove()
        directory.staging().make_directory()
    return directory.staging()


def commit(directory: Location, manifest: Manifest) -> Checkpoint:
    """Add the manifest to the files in the staging directory, and make them appear as `directory`."""
    write_json(directory.staging() / MANIFEST, _FORMAT, manifest_version(manifest), manifest_to_json(manifest))
    with writing(directory):
        directory.commit_staging()
    return Checkpoint(directory, manifest)


def discard(directory: Location) -> None:
    with writing(directory):
        (directory / MANIFEST).remove()  # first, so that what a crash leaves is not taken for complete
        directory.remove()


def open_checkpoint(path: str | os.PathLike[str] | Location) -> Checkpoint:
    """Open one checkpoint, or the newest complete one under a directory or under its `checkpoint/`."""
    root = locate(path)
    with reading(root):
        if (root / MANIFEST).kind:
            return _open(root)
        for parent in (root, root / "checkpoint"):
            numbers = complete_numbers(parent)
            if numbers:
                return _open(numbered(parent, numbers[-1]))
        if (root / CATALOG).kind:
            raise InputError(f"{root} is a server's data directory, and no checkpoint. psgpu.Tables.save makes one.")
        reason = "holds no complete checkpoint" if root.kind else "no such directory"
        raise InputError(f"{root}: {reason}")


def _open(directory: Location) -> Checkpoint:
    file = directory / MANIFEST
    content = read_json(file, _FORMAT, MANIFEST_FORMAT, what="the manifest of a psgpu checkpoint")
    manifest = manifest_from_json(content, file)
    check_manifest(manifest, file)
    return Checkpoint(directory, manifest)
