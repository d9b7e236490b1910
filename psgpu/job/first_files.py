"""The files from which a job with `--watch` learns how its data is written. It waits until there is one."""

import contextlib
import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from psgpu.data.detect.format_options import TABLES
from psgpu.data.lookout import Lookout, Reminder, Sighting
from psgpu.data.paths import DataFile, NoSamples, describe_found, natural_order
from psgpu.errors import InputError, listing, warn
from psgpu.job.resolve.data_source import DataSource, inspect_data
from psgpu.job.resolve.request import Request
from psgpu.worker.job_state import Phase

_MOST_FILES = 32  # that are inspected together, or tried before the options are blamed


def wait_for_first_files(request: Request) -> DataSource:
    """Inspect complete files whose first rows can be read. That is not done again, as they may change at any time.

    If there are files with content and none of them can be read, the job is refused, as its options are the likely
    cause. But a resumed job waits if it has trained on none of them, as they may be the very ones that it has skipped.
    """
    paths = request.paths[Phase.TRAIN]
    lookout = Lookout(paths, request.not_data, request.options.settle_seconds)
    trained = _trained_sizes(request)
    unusable: set[Sighting] = set()
    reminder = Reminder(request.options.timeout, at_once=True)
    while True:
        lookout.look()
        known = [file for path, file in lookout.files.items() if trained.get(path) == file.status.size]
        others = [file for file in lookout.files.values() if lookout.is_complete(file)]
        candidates = [file for file in dict.fromkeys([*_by_name(known), *_by_name(others)]) if file not in unusable]
        blames_options = request.dry_run or not request.start.resumes or bool(known)
        if source := _readable(request, [file for file in candidates if file.status.size], blames_options):
            return source
        unusable.update(candidates)

        has_changed = any(file.has_changed() for file in candidates)
        is_settling = len(others) < len(lookout.files) and reminder.seconds < request.options.settle_seconds + 1
        if not (has_changed or is_settling) and reminder.take_if_due():
            reason = "; ".join([f"no file with samples in {listing(paths, 8)}", *lookout.reasons_to_wait()])
            if request.dry_run:
                raise InputError(reason)
            warn(f"waiting to start: {reason}")
        time.sleep(lookout.seconds_to_next_look)


def _trained_sizes(request: Request) -> dict[str, int]:
    progress = request.start.resumed.manifest.progress if request.start.resumed else None
    return {file.path: file.size for file in progress.ledger.files} if progress and progress.ledger else {}


def _by_name(files: Sequence[Sighting]) -> list[Sighting]:
    return sorted(files, key=lambda file: natural_order(file.location.path))


def _readable(request: Request, candidates: Sequence[Sighting], blames_options: bool) -> DataSource | None:
    """Features are guessed better from several files. But one bad file must not keep the others waiting."""
    if len(candidates) > 1 and not request.start.resumes:
        with contextlib.suppress(InputError):
            return _inspected(request, candidates[:_MOST_FILES])
    faults = []
    for file in candidates:
        try:
            return _inspected(request, [file])
        except NoSamples:
            continue
        except InputError as fault:
            if not file.has_changed():  # else it has another turn once it has settled
                faults.append(fault)
        if blames_options and len(faults) == _MOST_FILES:
            break
    if faults and blames_options:
        raise faults[0]
    if faults:
        warn(f"waiting to start, as no file can be read: {faults[0]}")
    return None


def _inspected(request: Request, found: Sequence[Sighting]) -> DataSource:
    with _warning_only_on_success():
        return inspect_first_files(request, describe_found({file.location: file.status for file in found}))


def inspect_first_files(request: Request, files: list[DataFile]) -> DataSource:
    if request.start.resumes and request.options.format in TABLES:
        (file,) = files
        return _inspect_any_table(request, file)
    return inspect_data(request, {Phase.TRAIN: files})


def _inspect_any_table(request: Request, file: DataFile) -> DataSource:
    """A job trains on tables of every kind, so the one that is left may be of another than its first was."""
    options = request.options
    assert options.format
    if file.container:
        for_file = replace(options, format="parquet", delimiter=None, quote=None, escape=None, columns=())
    else:
        for_file = replace(options, format="csv")
    source = inspect_data(replace(request, options=for_file), {Phase.TRAIN: [file]})
    return replace(source, options=options, format=replace(source.format, name=options.format))


@contextlib.contextmanager
def _warning_only_on_success() -> Iterator[None]:
    held: list[logging.LogRecord] = []

    def hold(record: logging.LogRecord) -> bool:
        held.append(record)
        return False

    logger = logging.getLogger("psgpu")
    logger.addFilter(hold)
    try:
        yield
    finally:
        logger.removeFilter(hold)
    for record in held:
        logger.handle(record)
