"""numba's cache on disk, made safe to lose: a fault of it costs the time to compile, and nothing else.

numba raises if it cannot write a file, and runs whatever machine code it finds in one. So each file that it has written
gets a *seal*, an empty file whose name ends in the content's checksum, and numba is only shown files that have one.
"""

import contextlib
import glob
import os
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba.core.compiler_lock import global_compiler_lock

from psgpu.errors import warn

_has_warned = False


def guard_cache(dispatcher: Any, without_cache: Callable[[], Any]) -> None:
    """Let a caching dispatcher survive its cache. `without_cache` makes another one for the same function."""
    load_or_compile = dispatcher.compile

    def compile_guarded(types: tuple[Any, ...]) -> Any:
        with global_compiler_lock:  # or another thread could find a file that is not sealed yet
            try:
                _remove_unless_sealed(_files_of(dispatcher))
                load_or_compile(types)
                if dispatcher.stats.cache_misses[types]:
                    _seal(_files_of(dispatcher))
            except OSError as error:
                warn_once(f"{dispatcher.stats.cache_path}: {error.strerror or error}. Kernels cannot be cached")
                if types not in dispatcher.overloads:
                    other = without_cache()
                    other.compile(types)
                    dispatcher.add_overload(other.overloads[types])
            return load_or_compile(types)  # it has the kernel by now

    dispatcher.compile = compile_guarded  # numba calls it at a kernel's first call


def warn_once(trouble: str) -> None:
    """What troubles one kernel usually troubles all."""
    global _has_warned
    if not _has_warned:
        _has_warned = True
        warn(f"{trouble}, which only costs time. NUMBA_CACHE_DIR chooses the cache's directory.")


def _files_of(dispatcher: Any) -> list[Path]:
    """Return the files that numba has written for a kernel. Their names begin with MODULE.FUNCTION-LINE."""
    function = dispatcher.py_func
    module = Path(function.__code__.co_filename).stem
    start = f"{module}.{function.__qualname__}-".replace("<", "").replace(">", "")
    index_and_code = glob.escape(os.path.join(dispatcher.stats.cache_path, start)) + "*.nb[ic]"
    return [Path(path) for path in glob.glob(index_and_code)]


def _seal_of(file: Path) -> Path:
    return file.with_name(f"{file.name}.crc-{zlib.crc32(file.read_bytes()):08x}")


def _seal(files: list[Path]) -> None:
    for file in files:
        with contextlib.suppress(FileNotFoundError):  # another process has found it unsealed
            _seal_of(file).touch()


def _is_sealed(file: Path) -> bool:
    with contextlib.suppress(FileNotFoundError):  # another process has removed it
        if _seal_of(file).exists():
            return True
        if glob.glob(glob.escape(str(file)) + ".crc-*"):  # else its writer has not come to seal it
            warn_once(f"{file} is damaged. Its kernel is compiled again")
    return False


def _remove_unless_sealed(files: list[Path]) -> None:
    """They go together, as the index names the others."""
    if not all(map(_is_sealed, files)):
        for file in files:
            file.unlink(missing_ok=True)
