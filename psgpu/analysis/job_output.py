"""The output directory of psgpu-train or psgpu-predict, and the dumps in it."""

import json
from collections.abc import Sequence

from psgpu.dump.dump_reader import Dump
from psgpu.dump.output_directory import DUMP, EPOCH, MARKS, PHASES, SUMMARY, split_dump_folder
from psgpu.errors import InputError
from psgpu.system.storage import Location, locate, reading


def as_output(path: str) -> Location | None:
    """The directory that the path names, if it is a job's output."""
    location = locate(path)
    return location if _is_output(location) else None


def output_around(dump: Dump) -> Location | None:
    """The output directory in whose dump/PHASE or dump/PHASE/epoch-N all of the dump's files lie, if there is one."""
    outputs = set()
    for folder in {locate(file.path).absolute().parent for file in dump.files}:
        split = split_dump_folder(folder)
        if split is None:
            return None
        outputs.add(split[0])
    output = outputs.pop()
    return output if not outputs and _is_output(output) else None


def main_dump_of(output: Location, phases: Sequence[str] = PHASES) -> Location | None:
    """The dump of the first of the phases that has one; of several epochs, that of the one whose model was kept."""
    for phase in phases:
        folder = output / DUMP / phase
        with reading(folder):
            names = [name for name in folder.names() if not name.startswith(".")]
        epochs = [int(match[1]) for match in map(EPOCH.fullmatch, names) if match]
        if epochs:
            best = _best_epoch(output)
            return folder / f"epoch-{best if best in epochs else max(epochs)}"
        if names:
            return folder
    return None


def _is_output(location: Location) -> bool:
    with reading(location):
        return location.kind == "directory" and any((location / name).kind == "file" for name in MARKS)


def _best_epoch(output: Location) -> object:
    """None unless the job has ended, and was told to stop early."""
    file = output / SUMMARY
    with reading(file):
        if file.kind != "file":
            return None
        content = file.read()
    try:
        return json.loads(content).get("best_epoch")
    except (ValueError, AttributeError, RecursionError):
        raise InputError(
            f"{file}: damaged, so the epoch that was kept is unknown. Name a directory in dump/."
        ) from None
