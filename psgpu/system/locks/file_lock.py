"""The lock of a file system: `flock` on a file, which the system frees when the process ends, however it does.

NFS forwards the locks of files to its server, and keeps those of directories to each machine. The holder writes its
name into the file, and removes the file as it leaves. So whoever has locked a file must see that it is still there.
"""

import contextlib
import errno
import fcntl
import os
import pathlib
import weakref

from psgpu.errors import InputError, warn
from psgpu.system.locks.holder import Holder, Lock, Rival
from psgpu.system.storage import Local

_MOST_RECORD_BYTES = 1 << 20
_REMOVED = b"removed\n"  # written to a file without a name, as NFS may show that name to others for a while yet
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


class FileLock(Lock):
    def __init__(self, guarded: Local, holder: Holder, file: Local) -> None:
        super().__init__(guarded, holder)
        # The process may change its directory meanwhile. A ".." stays in the path, as it may follow a link.
        self._file = Local(str(pathlib.Path(file.path).absolute()))
        self._is_inside = file == guarded / file.name
        self._file_handle: int | None = None
        self._directory_handle: int | None = None
        self._record: bytes | None = None  # what the file holds, while it is this process's
        _all_locks.add(self)

    def try_to_take(self) -> Rival | None:
        try:
            rival = self._lock_file() or self._lock_directory()
        except BaseException:
            self.release()
            raise
        if rival:
            self.release()
        return rival

    def confirm(self) -> None:
        if self._record is not None:
            with contextlib.suppress(OSError):  # a file that somebody has removed is no other writer's
                self._is_lost |= self._file.read() != self._record
        self.check()

    def release(self) -> None:
        if self._file_handle is not None and self._record is not None:
            with contextlib.suppress(OSError):  # a file that stays does no harm
                if self._is_named(self._file_handle) and _read(self._file_handle) == self._record:
                    has_other_name = os.fstat(self._file_handle).st_nlink > 1  # in a copy by hard links
                    os.unlink(self._file.path)
                    _write(self._file_handle, b"" if has_other_name else _REMOVED)
        for handle in self._handles():
            with contextlib.suppress(OSError):
                fcntl.flock(handle, fcntl.LOCK_UN)  # a child that was forked just now may still have the handle
        self.close_handles()

    def close_handles(self) -> None:
        """In a forked child, this leaves the lock to the parent."""
        handles = self._handles()
        self._file_handle = None
        self._directory_handle = None
        self._record = None
        for handle in handles:
            with contextlib.suppress(OSError):
                os.close(handle)

    def _handles(self) -> list[int]:
        return [handle for handle in (self._file_handle, self._directory_handle) if handle is not None]

    def _lock_file(self) -> Rival | None:
        try:
            if os.access(self._file.parent.path, os.W_OK):
                return self._lock_to_write()
            return self._lock_to_read()
        except OSError as error:
            if error.errno not in (*_NO_ROOM, *_NO_LOCKS):  # a server on a full disk must still start and serve
                raise
            warn(f"{self._file}: {error.strerror}, so nothing keeps other machines from writing to {self._guarded}")
            return None

    def _lock_to_write(self) -> Rival | None:
        try:
            handle = self._file_handle = os.open(self._file.path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        except PermissionError:
            if rival := self._lock_to_read():
                return rival
            if self._file_handle is None:
                raise
            raise InputError(f"{self._file} is left from another user's process, which has ended. Remove it.") from None
        if not _try_lock(handle, fcntl.LOCK_EX):
            holder = _holder_of(handle)
            if not self._holder.replaces(holder):
                return Rival(holder, is_alive=True)
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._file.path)  # its lock stays with the file that it has open
            return Rival(holder, is_alive=False)
        if not self._is_named(handle) or _read(handle) == _REMOVED:
            return Rival(Holder(), is_alive=False)
        with contextlib.suppress(OSError):  # so that all who share the directory can take over after a kill
            os.fchmod(handle, os.stat(self._file.parent.path).st_mode & 0o666)
        with contextlib.suppress(OSError):  # on a full disk, the holder has no name
            _write(handle, self._holder.new_record())
        self._record = _read(handle)
        return None

    def _lock_to_read(self) -> Rival | None:
        """Who cannot write there need only know that nobody else does."""
        if not self._file.kind:
            return None
        handle = self._file_handle = os.open(self._file.path, os.O_RDONLY)
        return None if _try_lock(handle, fcntl.LOCK_SH) else Rival(_holder_of(handle), is_alive=True)

    def _lock_directory(self) -> Rival | None:
        """The first release's servers and jobs lock the directory itself."""
        if not self._is_inside:
            return None
        self._directory_handle = os.open(self._guarded.path, os.O_RDONLY)
        kind = fcntl.LOCK_SH if self._holder.servers else fcntl.LOCK_EX  # shared with the run that it may replace
        with contextlib.suppress(OSError):  # not every file system can lock a directory
            if not _try_lock(self._directory_handle, kind):
                return Rival(Holder(role="a running server or job on this machine"), is_alive=True)
        return None

    def _is_named(self, handle: int) -> bool:
        """Whether the lock's path leads to that file. NFS would answer a `stat` from its cache, unlike an `open`."""
        try:
            with self._file.open() as named:
                return os.path.sameopenfile(named.fileno(), handle)
        except FileNotFoundError:
            return False


def _try_lock(handle: int, kind: int) -> bool:
    try:
        fcntl.flock(handle, kind | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):  # the second is how SMB says it
        return False
    return True


def _holder_of(handle: int) -> Holder:
    try:
        return Holder.from_record(_read(handle))
    except OSError:  # SMB lets nobody read a locked file
        return Holder()


def _read(handle: int) -> bytes:
    return os.pread(handle, _MOST_RECORD_BYTES, 0)


def _write(handle: int, record: bytes) -> None:
    os.ftruncate(handle, 0)
    os.pwrite(handle, record, 0)
    os.fsync(handle)  # so that other machines can read it


def _leave_to_parent() -> None:
    for lock in list(_all_locks):
        lock.close_handles()


_all_locks: weakref.WeakSet[FileLock] = weakref.WeakSet()
os.register_at_fork(after_in_child=_leave_to_parent)
