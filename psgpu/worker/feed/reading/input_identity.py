"""Telling whether parsing some files would give what it gave before."""

import inspect
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec
import xxhash

from psgpu.data.paths import DataFile
from psgpu.native.source_digest import source_digest
from psgpu.system.storage import Local, locate
from psgpu.worker.feed.reading import collector
from psgpu.worker.job_plan import DataPlan
from psgpu.worker.job_state import Phase

_THREADS = 16  # asking about a remote file is mostly waiting


class Identity(NamedTuple):
    """Two hashes. They are apart so that the passes of changed files replace the old ones, and do not pile up."""

    request: str  # of the files' paths and of every setting that a parsed pass depends on
    content: str  # of those, of the files' present state, and of the code that parses them


def identify(
    data: DataPlan, phase: Phase, dumped_slots: Sequence[str], slots_with_values: Sequence[str], workers: int
) -> Identity | None:
    """Return None if that cannot be told."""
    files = data.files[phase]
    if any(file.command for file in files):  # it may sample, or read other files
        return None
    schema = data.columns.schema
    # Jobs that differ only in their tables' widths share a cache.
    tables = [table.slots for table in schema.tables]
    columns = replace(data.columns_of(phase), schema=replace(schema, tables=()))
    settings = [
        data.format,
        columns,
        tables,
        dumped_slots,
        slots_with_values,
        data.pass_size,
        data.max_bad_lines,
        workers,
    ]
    settings.append(data.selections.get(phase))
    try:
        request = _hash([settings, [(locate(file.path).real(), file.encoding) for file in files]])
        code = [source_digest(inspect.getfile(source)) for source in (type(data.format), collector)]
        with ThreadPoolExecutor(_THREADS) as pool:
            states = list(pool.map(_state, files))
    except OSError:  # if a file is at fault, reading it says so
        return None
    however_named = [replace(file, path="", name="") for file in files]
    return Identity(request, content=_hash([request, code, however_named, states]))


def _state(file: DataFile) -> Any:
    location = locate(file.path)
    if not isinstance(location, Local):
        return location.status()
    status = os.stat(location.path)
    # The second time also moves if a tool has changed the content and put the first time back.
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _hash(value: Any) -> str:
    plain = msgspec.to_builtins(value, order="deterministic", enc_hook=repr)
    return xxhash.xxh3_128_hexdigest(ascii(plain).encode())
