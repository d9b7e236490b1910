"""Files behind a URI of one of pyarrow's file systems."""

import contextlib
import errno
import io
import os
import re
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar

from psgpu.errors import warn
from psgpu.system.storage.downloads import Download
from psgpu.system.storage.location import Location, Status
from psgpu.system.storage.outages import StoreError
from psgpu.system.storage.stores import Store, store_at
from psgpu.system.storage.uploads import Upload, send

Result = TypeVar("Result")

_LARGEST_OBJECT_COPY = 5 * 10**9  # that S3 makes in one call
_BUFFER_BYTES = 1 << 16  # as much as `peek` gives, and no less than the head of a data file
_SECOND = 10**9
_NOT_FOUND = re.compile("AWS Error (NO_SUCH_KEY|RESOURCE_NOT_FOUND)")


class Remote(Location):
    """A store without renames or appends, in which a file appears when it is closed. Requests outlast an outage."""

    def status(self) -> Status | None:
        info = self._request(lambda system, path: system.get_file_info(path))
        return None if info.type.name == "NotFound" else self._status_of(info)

    def names(self) -> list[str]:
        return list(self.listing(recursive=False))

    def files(self) -> dict[str, int]:
        below = self.listing(recursive=True)
        return {name: status.size for name, status in below.items() if status.kind != "directory"}

    def listing(self, recursive: bool) -> dict[str, Status]:
        """What is in this directory, or anywhere below it, by relative path. S3 gives 1,000 entries a request."""
        from pyarrow.fs import FileSelector

        def ask(system: Any, path: str) -> Any:
            return system.get_file_info(FileSelector(path, allow_not_found=True, recursive=recursive))

        _, own_path = self._resolve()
        entries: dict[str, Status] = {}
        # An object may have a directory's name. Some tools mark directories so, and the directory counts.
        for info in sorted(self._request(ask), key=lambda info: not info.is_file, reverse=True):
            name = info.path[len(own_path.rstrip("/")) + 1 :]
            has_empty_part = "" in name.split("/")
            if name not in entries and not has_empty_part:
                entries[name] = self._status_of(info)
            elif info.size:
                warn(f"{self.path}/{name} is passed over, as it has a directory's name or two slashes in a row")
        return entries

    def open(self) -> Any:
        return io.BufferedReader(Download(*self._resolve(), subject=self), _BUFFER_BYTES)

    def read(self) -> bytes:
        """Unlike a file that is open, one that is removed meanwhile raises FileNotFoundError."""

        def read_all(system: Any, path: str) -> bytes:
            with system.open_input_file(path) as file:
                return bytes(file.read())

        try:
            return self._request(read_all)
        except OSError as error:
            if _NOT_FOUND.search(str(error)):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT)) from None
            raise

    @contextlib.contextmanager
    def create(self) -> Iterator[Any]:
        with self._appearing_whole() as place, Upload(*place._resolve(), subject=self) as file:
            yield file
            file.commit()

    def replace(self, data: bytes) -> None:
        with self._appearing_whole() as place:
            send(*place._resolve(), subject=self, size=len(data), read=lambda count, start: data[start : start + count])

    def share_as(self, target: Location) -> None:
        store, path = self._resolve()
        status = self.status()
        if isinstance(target, Remote) and status and status.size <= _LARGEST_OBJECT_COPY:
            target_store, _ = target._resolve()
            if target_store is store:
                target._request(lambda system, target_path: system.copy_file(path, target_path))
                return
        super().share_as(target)

    def make_directory(self) -> None:
        self._request(lambda system, path: system.create_dir(path))

    def remove(self) -> None:
        def delete(system: Any, path: str) -> None:
            kind = system.get_file_info(path).type.name  # each time, as an attempt that got no answer may have worked
            if kind == "Directory":
                system.delete_dir(path)
            elif kind != "NotFound":
                system.delete_file(path)

        self._request(delete)

    @contextlib.contextmanager
    def _appearing_whole(self) -> Iterator[Self]:
        """Yield where to write this file. Unlike the other stores, HDFS shows a file meanwhile, and can rename."""
        store, path = self._resolve()
        if store.type_name != "hdfs":
            yield self
            return
        partial = self.parent / f".{self.name}.partial"
        try:
            yield partial
            partial._request(lambda system, partial_path: system.move(partial_path, path))
        except BaseException:
            with contextlib.suppress(OSError, StoreError):
                partial.remove()
            raise

    def _status_of(self, info: Any) -> Status:
        store, _ = self._resolve()
        modified = max(0, info.mtime_ns or 0)
        if store.type_name == "s3":  # its listings may have fractions of a second, which its headers lack
            modified -= modified % _SECOND
        return Status(kind=info.type.name.lower(), size=info.size or 0, modified=modified)

    def _request(self, attempt: Callable[[Any, str], Result]) -> Result:
        """Call `attempt` with pyarrow's file system and this location's path, again and again during an outage."""
        store, path = self._resolve()
        return store.patiently(self, lambda: attempt(store.system(), path))

    def _resolve(self) -> tuple[Store, str]:
        """The store, and this location's path within its file system."""
        scheme, _, host, *key = self.path.split("/", 3)
        store = store_at(f"{scheme}//{host}/{self.query}")
        return store, store.path_of("".join(key))
