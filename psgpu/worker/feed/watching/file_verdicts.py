"""What is to be done with a complete file, given the ledger: nothing, or to train on it from some sample on."""

import os
from collections.abc import Iterable

from psgpu.checkpoint.records import TrainedFileRecord
from psgpu.data.fingerprints import pieces_for, read_fingerprint
from psgpu.data.paths import DataFile
from psgpu.errors import InputError
from psgpu.system.storage import Local, locate, reading
from psgpu.worker.feed.watching.turns import FileTurn, Gap
from psgpu.worker.ledger import Amendment, Ledger
from psgpu.worker.messages import Note


def judge(path: str, file: DataFile, ledger: Ledger, gone: Iterable[TrainedFileRecord]) -> FileTurn | Gap:
    """`path` is the file's real one, and `gone` are the trained files that are no longer there.

    Raises InputError if training on it might count samples twice.
    """
    entry = TrainedFileRecord(
        path=path,
        size=file.size,
        modified=file.modified,
        fingerprint=file.fingerprint,
        inode=_inode(path),
        number=ledger.files_begun,
        samples=0,
        finished=False,
    )
    earlier = ledger.files.get(path)
    if earlier is None:
        return _judge_unknown(file, entry, ledger, gone)

    entry = entry._replace(number=earlier.number, samples=earlier.samples)
    is_same = (earlier.size, earlier.fingerprint) == (file.size, file.fingerprint)
    if is_same and earlier.finished:  # it was only touched
        return Gap(amendment=Amendment(added=(entry._replace(finished=True),)))
    if is_same or not earlier.samples or _has_grown(file, earlier):
        return FileTurn(file=file, entry=entry, continues_pass=is_same and path == ledger.current)
    raise InputError(
        f"{file.path}: rewritten after {earlier.samples:,} of its samples were trained, which may be in it still. "
        "Give new data a new name."
    )


def _judge_unknown(
    file: DataFile, entry: TrainedFileRecord, ledger: Ledger, gone: Iterable[TrainedFileRecord]
) -> FileTurn | Gap:
    old = _renamed_from(file, entry.inode, ledger) or next((old for old in gone if _is_moved_copy(file, old)), None)
    if old and entry.inode and _inode(old.path) == entry.inode:
        raise InputError(f"{file.path}: a hard link to {old.path}, which was trained")
    if old:
        moved = old._replace(path=entry.path, inode=entry.inode)
        note = Note(f"{file.path} is taken for {old.path}, which was trained and has moved")
        return Gap(amendment=Amendment(removed=(old.path,), added=(moved,)), event=note)
    if ledger.forgotten_until and file.modified <= ledger.forgotten_until:
        raise InputError(
            f"{file.path}: it is as old as trained files that the job has forgotten since they were deleted, and may "
            "be one of them. If it is not, touch it."
        )
    return FileTurn(file=file, entry=entry)


def _renamed_from(file: DataFile, inode: int, ledger: Ledger) -> TrainedFileRecord | None:
    """It may have grown before that, as a log does before it is rotated. A deleted file's inode is used again."""
    for old in ledger.files.values():
        if inode and old.inode == inode:
            is_unchanged = (old.size, old.modified, old.fingerprint) == (file.size, file.modified, file.fingerprint)
            if is_unchanged or _has_grown(file, old):
                return old
    return None


def _is_moved_copy(file: DataFile, gone: TrainedFileRecord) -> bool:
    """A move to another file system keeps the name or the time. One within a store need keep neither."""
    if (gone.size, gone.fingerprint) != (file.size, file.fingerprint):
        return False
    location = locate(file.path)
    return gone.modified == file.modified or locate(gone.path).name == location.name or not isinstance(location, Local)


def _inode(path: str) -> int:
    """Return 0 for a file that has none, or is gone."""
    try:
        return os.stat(path).st_ino if isinstance(locate(path), Local) else 0
    except OSError:
        return 0


def _has_grown(file: DataFile, earlier: TrainedFileRecord) -> bool:
    """Whether it begins with what it was."""
    if file.size <= earlier.size:
        return False
    location = locate(file.path)
    with reading(location):
        return read_fingerprint(location, earlier.size, pieces_for(location)) == earlier.fingerprint
