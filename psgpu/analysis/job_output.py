"""The output directory of psgpu-train or psgpu-predict, and the dumps in it."""

import json
import re

from psgpu.dump.dump_reader import Dump
from psgpu.errors import InputError
from psgpu.system.storage import Location, locate, reading

HISTORY = "metrics.jsonl"
_SUMMARY = "summary.json"
_MARKS = ("job.id", HISTORY)  # the files by which an output directory is known
_PHASES = ("eval", "train")  # in the order of preference
_EPOCH = re.compile(r"epoch-([0-9]{1,9})")


def as_output(path: str) -> Location | None:
    """The directory that the path names, if it is a job's output."""
    location = locate(path)
    return location if _is_output(location) else None


def output_around(dump: Dump) -> Location | None:
    """The output directory in whose dump/PHASE or dump/PHASE/epoch-N all of the dump's files lie, if there is one."""
    outputs = set()
    for folder in {locate(file.path).absolute().parent for file in dump.files}:
        phase = folder.parent if _EPOCH.fullmatch(folder.name) else folder
        if phase.name not in _PHASES or phase.parent.name != "dump":
            return None
        outputs.add(phase.parent.parent)
    output = outputs.pop()
    return output if not outputs and _is_output(output) else None


def main_dump_of(output: Location) -> Location | None:
    """The dump of the evaluation, or else of training; of several epochs, that of the one whose model was kept."""
    for phase in _PHASES:
        folder = output / "dump" / phase
        with reading(folder):
            names = [name for name in folder.names() if not name.startswith(".")]
        epochs = [int(match[1]) for match in map(_EPOCH.fullmatch, names) if match]
        if epochs:
            best = _best_epoch(output)
            return folder / f"epoch-{best if best in epochs else max(epochs)}"
        if names:
            return folder
    return None


def _is_output(location: Location) -> bool:
    with reading(location):
        return location.kind == "directory" and any((location / name).kind == "file" for name in _MARKS)


def _best_epoch(output: Location) -> object:
    """None unless the job has ended, and was told to stop early."""
    file = output / _SUMMARY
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
