"""The files from which a job with `--watch` learns how its data is written. It waits until there is one."""

import contextlib
import logging
import time
from collections.abc import Iterator, Sequence

from psgpu.data.lookout import Lookout, Sighting
from psgpu.data.paths import DataFile, NoSamples, describe_found, natural_order
from psgpu.errors import InputError, listing, warn
from psgpu.job.resolve.data_source import inspect_data
from psgpu.job.resolve.request import Request
from psgpu.worker.job_state import Phase

_MOST_FILES = 32  # that are inspected together, or tried before the options are blamed
_LONGEST_SILENCE_SECONDS = 3600


def wait_for_first_files(request: Request) -> list[DataFile]:
    """Return complete files whose first rows can be read.

    If there are files with content and none of them can be read, the job is refused, as its options are the likely
    cause. But a resumed job waits if it has trained on none of them, as they may be the very ones that it has skipped.
    """
    paths = request.paths[Phase.TRAIN]
    lookout = Lookout(paths, request.not_data, request.options.settle_seconds)
    trained = _trained_sizes(request)
    unusable: set[Sighting] = set()
    began = time.monotonic()
    note_after = 0.0
    while True:
        lookout.look()
        known = [file for path, file in lookout.files.items() if trained.get(path) == file.status.size]
        others = [file for file in lookout.files.values() if lookout.is_complete(file)]
        candidates = [file for file in dict.fromkeys([*_by_name(known), *_by_name(others)]) if file not in unusable]
        blames_options = request.dry_run or not request.start.resumes or bool(known)
        if files := _readable(request, [file for file in candidates if file.status.size], blames_options):
            return files
        unusable.update(candidates)

        waited = time.monotonic() - began
        is_settling = len(others) < len(lookout.files) and waited < request.options.settle_seconds + 1
        if waited >= note_after and not is_settling:
            reason = "; ".join([f"no file with samples in {listing(paths, 8)}", *lookout.reasons_to_wait()])
            if request.dry_run:
                raise InputError(reason)
            warn(f"waiting to start: {reason}")
            note_after = waited + min(max(waited, request.options.timeout), _LONGEST_SILENCE_SECONDS)
        time.sleep(lookout.seconds_to_next_look)


def _trained_sizes(request: Request) -> dict[str, int]:
    progress = request.start.resumed.manifest.progress if request.start.resumed else None
    return {file.path: file.size for file in progress.ledger.files} if progress and progress.ledger else {}


def _by_name(files: Sequence[Sighting]) -> list[Sighting]:
    return sorted(files, key=lambda file: natural_order(file.location.path))


def _readable(request: Request, candidates: Sequence[Sighting], blames_options: bool) -> list[DataFile]:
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
            faults.append(fault)
        if blames_options and len(faults) == _MOST_FILES:
            break
    if faults and blames_options:
        raise faults[0]
    if faults:
        warn(f"waiting to start, as no file can be read: {faults[0]}")
    return []


def _inspected(request: Request, found: Sequence[Sighting]) -> list[DataFile]:
    with _without_warnings():  # the job inspects the chosen files again, and warns then
        files = describe_found({file.location: file.status for file in found})
        inspect_data(request, {Phase.TRAIN: files})
    return files


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    def drop(record: logging.LogRecord) -> bool:
        return False

    logger = logging.getLogger("psgpu")
    logger.addFilter(drop)
    try:
        yield
    finally:
        logger.removeFilter(drop)
