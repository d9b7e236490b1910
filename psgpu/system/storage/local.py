"""Files on this machine."""

import contextlib
import os
import shutil
import stat
from collections.abc import Iterator
from typing import Any, Self

from psgpu.system.storage.location import Location, Status


class Local(Location):
    """A path on this machine."""

    def absolute(self) -> Self:
        return type(self)(os.path.abspath(self.path))

    def real(self) -> str:
        return os.path.realpath(self.path)

    def free_bytes(self) -> int | None:
        return shutil.disk_usage(self.path).free if self.kind else self.parent.free_bytes()

    def share_as(self, target: Location) -> None:
        if isinstance(target, Local):
            with contextlib.suppress(OSError):  # it is on another file system, or on one without hard links
                os.link(self.real(), target.path)
                return
        super().share_as(target)

    def staging(self) -> Self:
        return self.parent / f".{self.name}.partial"

    def commit_staging(self) -> None:
        self.staging().sync()
        os.replace(self.staging().path, self.path)  # fails if a directory with content has the name
        self.parent.sync()

    def sync(self) -> int:
        """Flush this file or directory to the disk, and return its size."""
        handle = os.open(self.path, os.O_RDONLY)
        try:
            os.fsync(handle)
            return os.fstat(handle).st_size
        finally:
            os.close(handle)

    def status(self) -> Status | None:
        try:
            found = os.stat(self.path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        if stat.S_ISREG(found.st_mode):
            kind = "file"
        elif stat.S_ISDIR(found.st_mode):
            kind = "directory"
        else:
            kind = "other"
        return Status(kind=kind, size=found.st_size, modified=found.st_mtime_ns)

    def names(self) -> list[str]:
        return os.listdir(self.path) if self.kind == "directory" else []

    def open(self) -> Any:
        return open(self.path, "rb")

    @contextlib.contextmanager
    def create(self) -> Iterator[Any]:
        file = open(self.path, "wb")  # noqa: SIM115
        with self._removed_on_error(), file:
            yield file
            file.flush()
            os.fsync(file.fileno())

    @contextlib.contextmanager
    def create_whole(self) -> Iterator[Any]:
        # The name is this writer's own: an older run of a job may still be writing a file of the same name.
        partial = self.parent / f".{self.name}.{os.urandom(4).hex()}.partial"
        with partial._removed_on_error():
            with partial.create() as file:
                yield file
            os.replace(partial.path, self.path)
        self.parent.sync()

    def replace(self, data: bytes) -> None:
        with self.staging().create() as file:
            file.write(data)
        with self.staging()._removed_on_error():
            self.commit_staging()

    def make_directory(self) -> None:
        os.makedirs(self.path, exist_ok=True)

    def remove(self) -> None:
        if os.path.isdir(self.path) and not os.path.islink(self.path):
            shutil.rmtree(self.path)
        elif os.path.lexists(self.path):
            os.unlink(self.path)

    @contextlib.contextmanager
    def _removed_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            with contextlib.suppress(OSError):
                if stat.S_ISREG(os.lstat(self.path).st_mode):  # and no device or link
                    os.unlink(self.path)
            raise
