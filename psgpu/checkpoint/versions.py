"""The versions of the stored formats, and the steps that bring an old record up to date.

An upgrade happens in memory, each time a record is read. Only a server rewrites old files, those of its directory.
"""

from collections.abc import Callable
from dataclasses import dataclass

from psgpu.checkpoint.records import Json
from psgpu.errors import InputError


@dataclass(frozen=True)
class StoredFormat:
    """Versions count from 1. The first upgrade turns a record of version 1 into one of version 2, and so on."""

    upgrades: tuple[Callable[[Json], Json], ...] = ()

    @property
    def version(self) -> int:
        """The newest that this psgpu reads and writes."""
        return len(self.upgrades) + 1

    def check(self, version: object, source: object) -> int:
        """Return a file's version, or raise if this psgpu cannot read it."""
        if type(version) is not int or version < 1:
            raise InputError(f"{source}: damaged: its format version is {version!r}")
        if version > self.version:
            raise InputError(
                f"{source}: format version {version}; this psgpu reads up to version {self.version}. Upgrade it."
            )
        return version

    def upgrade(self, content: Json, version: int) -> Json:
        """Return a record of that version as the newest version would have written it."""
        for step in self.upgrades[version - 1 :]:
            content = step(content)
        return content


def _manifest_1_to_2(content: Json) -> Json:
    """Version 2 adds a model's `details` and a table's `changes`. Their absence means what version 1 meant."""
    return content


def _manifest_2_to_3(content: Json) -> Json:
    """Version 3 adds the `steps` of a job that has stopped within a pass. Their absence means that it has not."""
    return content


def _manifest_3_to_4(content: Json) -> Json:
    """Version 4 adds the `precision` of a publication's rows, float32 if absent, and a watching job's `ledger`."""
    return content


def _directory_1_to_2(content: Json) -> Json:
    """Version 1 has no record to upgrade: `server/directory/old_directory.py` reads its rows, to be stored anew."""
    raise InputError("a data directory of version 1 has no catalog")


# Of checkpoints and publications.
MANIFEST_FORMAT = StoredFormat(upgrades=(_manifest_1_to_2, _manifest_2_to_3, _manifest_3_to_4))
JOURNAL_FORMAT = StoredFormat()  # of a job with --watch
DIRECTORY_FORMAT = StoredFormat(upgrades=(_directory_1_to_2,))  # of a server's catalog and segments
