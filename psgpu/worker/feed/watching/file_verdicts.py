"""What is to be done with a complete file, given the ledger: nothing, or to train on it from some sample on.

A verdict does not depend on which file of a rotation is judged first.
"""

import contextlib
import itertools
from collections.abc import Mapping

from psgpu.checkpoint.records import TrainedFileRecord
from psgpu.data.lookout import Sighting
from psgpu.data.paths import HEAD_BYTES, describe_found
from psgpu.errors import InputError
from psgpu.system.storage import Local, locate
from psgpu.worker.feed.watching.file_content import FileContent, Likeness, inode_of
from psgpu.worker.feed.watching.rotated_names import log_of
from psgpu.worker.feed.watching.turns import FileTurn, Gap
from psgpu.worker.ledger import Amendment, Ledger
from psgpu.worker.messages import Note

Listing = Mapping[str, Sighting]  # all files that are there, by real path


def judge(content: FileContent, ledger: Ledger, listing: Listing) -> FileTurn | Gap:
    """After a gap that changes whose path it is, the file must be judged again.

    Raises InputError if training on it might count samples twice.
    """
    file = content.file
    earlier = ledger.files.get(content.path)
    if earlier and (likeness := content.likeness(earlier)) is not Likeness.OTHER:
        is_same = likeness is Likeness.SAME
        entry = content.entry(number=earlier.number, samples=earlier.samples, finished=is_same and earlier.finished)
        if entry.finished:  # it was only touched
            return Gap(amendment=Amendment(placed=(entry,)))
        return FileTurn(file=file, entry=entry, continues_pass=is_same and content.path == ledger.current)

    if move := _move_to(content, ledger, listing):
        return move
    if earlier:
        if not earlier.samples or _is_elsewhere(earlier, ledger, listing) or _is_rotated_out(earlier, listing):
            return Gap(amendment=Amendment(vacated=(earlier.path,)))
        raise InputError(
            f"{file.path}: rewritten after {earlier.samples:,} of its samples were trained, which may be in it still. "
            "Give new data a new name."
        )
    _refuse_partial_copy(content, ledger, listing)
    if ledger.forgotten_until and file.modified <= ledger.forgotten_until:
        raise InputError(
            f"{file.path}: it is as old as trained files that the job has forgotten since they were deleted, and may "
            "be one of them. If it is not, touch it."
        )
    return FileTurn(file=file, entry=content.entry(number=ledger.files_begun, samples=0, finished=False))


def _move_to(content: FileContent, ledger: Ledger, listing: Listing) -> Gap | None:
    """Return the gap that gives a trained file this path, if the content is one's."""
    for old in itertools.chain(ledger.files.values(), reversed(ledger.gone.values())):
        if old.path == content.path and old.number not in ledger.gone:
            continue
        if not content.has_head_of(old) or (likeness := content.likeness(old)) is Likeness.OTHER:
            continue
        if old.number not in ledger.gone and _is_at(old.path, old, listing):
            _refuse_second_name(content, old)
            continue
        if not _has_come_from(content, old, likeness, listing):
            continue
        moved = old._replace(path=content.path, inode=content.inode)
        if likeness is Likeness.SAME and content.compression != old.compression:
            moved = content.entry(number=old.number, samples=old.samples, finished=old.finished)
        left = () if old.number in ledger.gone else (old.path,)
        note = Note(f"{content.file.path} is taken for {old.path}, which was trained and has moved")
        return Gap(amendment=Amendment(vacated=left, placed=(moved,)), event=None if old.path == moved.path else note)
    return None


def _refuse_second_name(content: FileContent, old: TrainedFileRecord) -> None:
    """The trained file is still in its place. Other copies than those that a rotation makes are new files."""
    if content.inode and inode_of(old.path) == content.inode:
        raise InputError(f"{content.file.path}: a hard link to {old.path}, which was trained")
    if _is_compressed_since(content, old) or log_of(content.path) == log_of(old.path):
        raise InputError(f"{content.file.path}: a copy of {old.path}, which was trained")


def _refuse_partial_copy(content: FileContent, ledger: Ledger, listing: Listing) -> None:
    """A rotation's copy lacks the log's end while it is being made, or if the log has grown since."""
    log = log_of(content.path)
    if log == content.path:
        return
    in_place = _content_at(log, listing)
    for old in itertools.chain(ledger.files.values(), ledger.gone.values()):
        if old.path != log:
            continue
        if old.head_size == HEAD_BYTES and content.has_head_of(old):
            is_copy = content.likeness(old) is Likeness.OTHER  # any other is a move, or new data that repeats it
        else:
            is_copy = in_place is not None and in_place.has_head_of(old) and content.is_start_of(in_place)
        if is_copy:
            raise InputError(f"{content.file.path}: a copy of the beginning of {log}, which was trained")


def _has_come_from(content: FileContent, old: TrainedFileRecord, likeness: Likeness, listing: Listing) -> bool:
    """Equal content is not enough, as new data may repeat that of a deleted file, and get its inode too."""
    location = locate(content.path)
    has_same_inode = content.inode != 0 and content.inode == old.inode
    return (
        log_of(location.name) == log_of(locate(old.path).name)
        or _is_compressed_since(content, old)
        or old.path in listing  # another file has its name, as in any rotation
        or (likeness is Likeness.CONTINUED and has_same_inode)
        or (likeness is Likeness.SAME and (content.file.modified == old.modified or not isinstance(location, Local)))
    )


def _is_compressed_since(content: FileContent, old: TrainedFileRecord) -> bool:
    return bool(content.compression) and not old.compression


def _is_at(path: str, old: TrainedFileRecord, listing: Listing) -> bool:
    """Whether the file of that path begins with the trained one's content."""
    content = _content_at(path, listing)
    with contextlib.suppress(InputError):  # that is reported in its own turn
        return content is not None and content.likeness(old) is not Likeness.OTHER
    return False


def _content_at(path: str, listing: Listing) -> FileContent | None:
    if found := listing.get(path):
        with contextlib.suppress(InputError):  # that is reported in its own turn
            (file,) = describe_found({found.location: found.status})
            return FileContent(path, file)
    return None


def _is_elsewhere(old: TrainedFileRecord, ledger: Ledger, listing: Listing) -> bool:
    """The file that has its content need not be complete yet."""
    known = {(file.path, file.size, file.modified) for file in ledger.files.values()}
    changed = [path for path, file in listing.items() if (path, file.status.size, file.status.modified) not in known]
    return any(_is_at(path, old, listing) for path in changed if path != old.path)


def _is_rotated_out(old: TrainedFileRecord, listing: Listing) -> bool:
    """A rotation deletes its oldest file. So that is what became of this one if all that are left are newer."""
    log = log_of(old.path)
    rotation = [file for path, file in listing.items() if log_of(path) == log]
    return log in listing and len(rotation) > 1 and all(file.status.modified > old.modified for file in rotation)
