"""JSON files that name their format and its version, and carry their own checksum."""

import json

import xxhash

from psgpu.checkpoint.files.checked_files import replace_file
from psgpu.checkpoint.records import Json
from psgpu.checkpoint.versions import StoredFormat
from psgpu.errors import InputError
from psgpu.system.storage import Location


def write_json(file: Location, name: str, version: int, fields: Json) -> None:
    """The file appears whole or not at all. `name` is its format's."""
    content = {"format": name, "version": version, **fields}
    content["xxh3"] = _checksum(content)
    replace_file(file, json.dumps(content, indent=1).encode())


def read_json(file: Location, name: str, versions: StoredFormat, what: str) -> Json:
    """Return the content as the newest version would have written it. `what` says what the file should be."""
    try:
        content = json.loads(file.read())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{file}: damaged or unreadable: {error}") from None
    if not isinstance(content, dict) or content.get("format") != name:
        raise InputError(f"{file}: not {what}")
    version = versions.check(content.get("version"), file)
    stored_checksum = content.pop("xxh3", None)
    if stored_checksum != _checksum(content):
        raise InputError(f"{file}: damaged: its checksum is not the one it was written with")
    return versions.upgrade(content, version)


def _checksum(content: Json) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(content, sort_keys=True).encode())
