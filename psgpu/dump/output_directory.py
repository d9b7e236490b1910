"""The names in a job's output directory that both the job and the readers of its dumps know."""

import re

from psgpu.system.storage import Location, locate

JOB_ID = "job.id"
JOB_OPTIONS = "job.toml"
SUMMARY = "summary.json"
HISTORY = "metrics.jsonl"
PREDICTIONS = "predictions.parquet"
DUMP = "dump"
DUMP_VALUES = "dump-values"  # with the same folders as DUMP

MARKS = (JOB_ID, HISTORY)  # the files by which an output directory is known
PHASES = ("eval", "train")  # the folders of DUMP, the more telling first
EPOCH = re.compile(r"epoch-([0-9]{1,9})")  # their folders, if there are several epochs


def split_dump_folder(folder: Location) -> tuple[Location, str] | None:
    """For OUT/dump/PHASE or OUT/dump/PHASE/epoch-N, or a link to one, return OUT and the path under dump/."""
    for form in (folder.absolute(), locate(folder.real())):
        phase = form.parent if EPOCH.fullmatch(form.name) else form
        if phase.name in PHASES and phase.parent.name == DUMP:
            return phase.parent.parent, phase.name if phase == form else f"{phase.name}/{form.name}"
    return None
