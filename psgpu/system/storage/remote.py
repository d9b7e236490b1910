"""Files behind a URI of one of pyarrow's file systems."""

import contextlib
import functools
import io
from typing import Any

from psgpu.errors import InputError
from psgpu.system.storage.location import Location, Status

_LARGEST_OBJECT_COPY = 5 * 10**9  # that S3 makes in one call


@functools.cache
def _file_system(root: str) -> tuple[Any, str]:
    """pyarrow's file system for the URI of a bucket or a host, and the path of that root within it."""
    import pyarrow.fs

    try:
        system, path = pyarrow.fs.FileSystem.from_uri(root)
    except (ValueError, NotImplementedError, ImportError, OSError) as error:
        raise InputError(f"{root}: {error}") from None
    return system, path


class Remote(Location):
    """A store without renames or appends, in which a file appears when it is closed."""

    def status(self) -> Status | None:
        system, path = self._resolve()
        info = system.get_file_info(path)
        if info.type.name == "NotFound":
            return None
        return Status(kind=info.type.name.lower(), size=info.size or 0, modified=info.mtime_ns or 0)

    def names(self) -> list[str]:
        from pyarrow.fs import FileSelector

        system, path = self._resolve()
        return [info.base_name for info in system.get_file_info(FileSelector(path, allow_not_found=True))]

    def open(self) -> Any:
        system, path = self._resolve()
        return io.BufferedReader(system.open_input_file(path), buffer_size=1 << 16)

    def create(self) -> contextlib.AbstractContextManager[Any]:
        system, path = self._resolve()
        return contextlib.closing(system.open_output_stream(path, compression=None))

    def replace(self, data: bytes) -> None:
        system, path = self._resolve()
        if system.type_name == "hdfs":  # unlike the others, it shows a file while it is written, and can rename
            partial = self.parent / f".{self.name}.partial"
            with partial.create() as file:
                file.write(data)
            _, partial_path = partial._resolve()
            system.move(partial_path, path)
        else:
            with self.create() as file:
                file.write(data)

    def share_as(self, target: Location) -> None:
        system, path = self._resolve()
        status = self.status()
        if isinstance(target, Remote) and status and status.size <= _LARGEST_OBJECT_COPY:
            target_system, target_path = target._resolve()
            if target_system is system:
                system.copy_file(path, target_path)  # within the store
                return
        super().share_as(target)

    def make_directory(self) -> None:
        system, path = self._resolve()
        system.create_dir(path)

    def remove(self) -> None:
        system, path = self._resolve()
        kind = self.kind
        if kind == "directory":
            system.delete_dir(path)
        elif kind:
            system.delete_file(path)

    def _resolve(self) -> tuple[Any, str]:
        """pyarrow's file system, and this location's path within it."""
        scheme, _, host, *rest = self.path.split("/", 3)
        system, root = _file_system(f"{scheme}//{host}/{self.query}")
        return system, "/".join([root.rstrip("/"), *rest])
