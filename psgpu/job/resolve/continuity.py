"""Whether a job fits the checkpoint that it comes from, and the servers that it is given."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, fields
from typing import Any

from psgpu.checkpoint.model_record import stored_options, stored_schema
from psgpu.checkpoint.records import DataFileRecord
from psgpu.client.connection import Shards
from psgpu.config import sections
from psgpu.config.options import flag
from psgpu.data.paths import DataFile
from psgpu.errors import InputError
from psgpu.schema import plain
from psgpu.worker.job_plan import Task

# A resumed job must keep these, which decide what it computes and writes. The schema is compared too.
_FIXED = """format parse_ins_id parse_content parse_logkey ins_id pass_size label show weight shuffle batch_size epochs
seed dense_optimizer dense_lr dense_lr_decay early_stop end_of_day list_separator"""


def fingerprints(files: dict[str, list[DataFile]]) -> dict[str, tuple[DataFileRecord, ...]]:
    return {
        phase: tuple(DataFileRecord(file.name, file.size, file.fingerprint) for file in own)
        for phase, own in files.items()
    }


def check_checkpoint(task: Task) -> None:
    if not (task.checkpoint and task.checkpoint.manifest.model):
        return
    source, stored = task.checkpoint.directory, task.checkpoint.manifest.model
    ours, theirs = task.schema, stored_schema(stored)
    if "progress" in task.parts:
        _check_data(task)
        _check_options(json.loads(json.dumps(asdict(task.config))), stored_options(stored), source)
    modes = {plain(feature.name): feature.key_mode for feature in theirs.features}
    for name, mode in ((feature.name, feature.key_mode) for feature in ours.features):
        if "tables" in task.parts and modes.get(plain(name), mode) != mode:
            raise InputError(
                f'the keys of slot "{name}" are {mode} here and {modes[plain(name)]} in {source}. See --raw-keys.'
            )
    compared = {
        name: (getattr(ours, name), getattr(theirs, name))
        for name in ("dense", "dense_features", "sparse", "dense_transform", "tables")
    }
    compared["data_norm"] = bool(task.config.data_norm), bool(stored_options(stored)["data_norm"])
    for name, (our, their) in compared.items() if "dense" in task.parts else ():
        if repr(our).lower() != repr(their).lower():
            raise InputError(f"the model in {source} has {name} {str(their)[:300]}, and this job has {str(our)[:300]}")


def _check_data(task: Task) -> None:
    now = fingerprints(task.files)
    for phase in ("train", "eval"):
        ours, theirs = ({name: rest for name, *rest in data.get(phase, ())} for data in (now, task.state.data))
        changes = [
            f"{name} is {'missing' if name not in ours else 'changed'}"
            for name in theirs
            if ours.get(name) != theirs[name]
        ]
        changes += [f"{name} is new" for name in ours if name not in theirs]
        changes += ["the files are in another order"] * (list(ours) != list(theirs))
        if changes:
            raise InputError(
                f"--resume: the --{phase} data is not what the job began with: {changes[0]}. "
                "--init-from starts a new job."
            )


def _check_options(ours: dict[str, Any], theirs: dict[str, Any], source: object) -> None:
    for options in (ours, theirs := json.loads(json.dumps(theirs))):
        options["model"] = os.path.basename(options["model"])  # its file may move
    whole = (field.name for section in (sections.Network, sections.Dump) for field in fields(section))
    for name in (*_FIXED.split(), *whole):
        if name != "dump_file_num" and ours[name] != theirs.get(name, ours[name]):
            raise InputError(f"--resume: {flag(name)} is {ours[name]}, and the job in {source} has {theirs[name]}")


def keeps_tables(task: Task, shards: Shards, job: str, addresses: Sequence[str]) -> bool:
    """Whether the servers' rows stay as they are. Refuses to drop or to build on rows without being told to."""
    config, wanted = task.config, task.checkpoint.manifest.id if task.checkpoint and "tables" in task.parts else None
    ids, resumes = {table.id for table in task.descriptor.tables}, "progress" in task.parts
    for address, reply in zip(addresses, shards.describe(), strict=True):
        keys = sum(table.keys for table in reply.tables if table.id in ids)
        own = config.resume and reply.writer == job and (resumes or config.tables != "keep")
        loaded = resumes and reply.checkpoint and not reply.writer  # restarted with --load, and unchanged
        if not keys or reply.checkpoint == wanted or own or loaded:
            continue
        writer = {"": "somebody else", "client": "a client"}.get(reply.writer, f"job {reply.writer[:8]}")
        if resumes:
            raise InputError(
                f"--resume: {writer} has written to server {address} since this job did, and resuming would undo that. "
                "Use empty servers, or start a new job with --init-from and --tables."
            )
        if not config.tables:
            raise InputError(
                f"server {address} holds {keys:,} keys already. Give --tables keep to train on them, "
                "or --tables replace."
            )
        if config.tables == "keep" and "tables" in (config.init_parts or ()):
            raise InputError(
                "--tables keep keeps the servers' rows, and --init-parts tables replaces them; give one of them"
            )
        return config.tables == "keep"
    return False
