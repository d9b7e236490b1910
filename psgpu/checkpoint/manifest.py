"""A checkpoint's manifest. It is written last, so a directory that has one is complete."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import xxhash

from psgpu.checkpoint.files import StoredFile, read_file, replace_file, sync_directory, writing
from psgpu.config.descriptor import Descriptor, parse_descriptor
from psgpu.errors import InputError

VERSION = 1
MANIFEST = "manifest.json"
DESCRIPTOR = "fleet_desc.prototxt"
ROOT_SCOPE = "root_scope.safetensors"
_FORMAT = "psgpu-checkpoint"


@dataclass(frozen=True)
class StoredTable:
    id: int
    seed: int
    keys: int
    shards: tuple[str, ...]  # file names; file i holds the keys of shard i


@dataclass(frozen=True)
class Manifest:
    tables: tuple[StoredTable, ...]
    files: tuple[StoredFile, ...]
    model: dict[str, Any] | None = None  # its name and arguments, and the schema


@dataclass(frozen=True)
class Checkpoint:
    directory: Path
    manifest: Manifest

    def file(self, name: str) -> StoredFile:
        return next(file for file in self.manifest.files if file.name == name)

    def read(self, name: str) -> bytes:
        return read_file(self.directory, self.file(name))

    def descriptor(self) -> Descriptor:
        return parse_descriptor(self.read(DESCRIPTOR).decode(), str(self.directory / DESCRIPTOR))


def complete_checkpoints(root: Path) -> list[Path]:
    """The numbered directories under `root` that have a manifest, oldest first."""
    found = [path.parent for path in root.glob(f"*/{MANIFEST}") if path.parent.name.isdecimal()]
    return sorted(found, key=lambda path: int(path.name))


def commit(directory: Path, manifest: Manifest) -> None:
    content = {"format": _FORMAT, "version": VERSION, **asdict(manifest)}
    replace_file(directory / MANIFEST, json.dumps(content | {"xxh3": _checksum(content)}, indent=1).encode())
    with writing(directory):
        sync_directory(directory.parent)


def open_checkpoint(path: str | Path) -> Checkpoint:
    """One checkpoint, or the newest complete one under a job's `checkpoint/` or output directory."""
    root = Path(path)
    candidates = (
        [root]
        if (root / MANIFEST).is_file()
        else complete_checkpoints(root) or complete_checkpoints(root / "checkpoint")
    )
    if not candidates:
        raise InputError(f"{root}: {'holds no complete checkpoint' if root.exists() else 'no such directory'}")
    file = candidates[-1] / MANIFEST
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{file}: damaged or unreadable: {error}") from None
    if not isinstance(content, dict) or content.get("format") != _FORMAT:
        raise InputError(f"{file}: not the manifest of a psgpu checkpoint")
    if content.get("version") != VERSION:
        raise InputError(
            f"{file}: format version {content.get('version')}; this psgpu reads version {VERSION}. Upgrade it."
        )
    if content.pop("xxh3", None) != _checksum(content):
        raise InputError(f"{file}: damaged: its checksum is not the one it was written with")
    del content["format"], content["version"]
    content["tables"] = tuple(StoredTable(**table | {"shards": tuple(table["shards"])}) for table in content["tables"])
    content["files"] = tuple(StoredFile(**file) for file in content["files"])
    return Checkpoint(file.parent, Manifest(**content))


def _checksum(content: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(content, sort_keys=True).encode())
