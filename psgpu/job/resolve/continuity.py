"""Whether a job fits the checkpoint that it comes from."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from psgpu.checkpoint.model_record import stored_options, stored_schema
from psgpu.checkpoint.records import DataFileRecord
from psgpu.config.job import JobOptions
from psgpu.config.options import declaration_of, flag
from psgpu.data.fingerprints import LOCAL_PIECES, REMOTE_PIECES, covers, pieces_for, read_fingerprint
from psgpu.data.paths import DataFile
from psgpu.errors import InputError, listing, warn
from psgpu.schema import Schema, plain
from psgpu.system.storage import locate, reading
from psgpu.worker.job_plan import JobPlan
from psgpu.worker.job_state import Phase

_MOST_SHOWN = 300  # characters of a value in a message


def describe_files(files: Mapping[Phase, Sequence[DataFile]]) -> dict[str, tuple[DataFileRecord, ...]]:
    """Return what a checkpoint keeps of the data, to notice a change."""
    return {
        phase.label: tuple(DataFileRecord(file.name, file.size, file.fingerprint) for file in own)
        for phase, own in files.items()
    }


def check_fits_checkpoint(plan: JobPlan) -> None:
    """Raise if what the job takes from its checkpoint would mean something else in this job."""
    checkpoint = plan.start.checkpoint
    if checkpoint is None or checkpoint.manifest.model is None:
        return
    source = checkpoint.directory
    earlier_options = stored_options(checkpoint.manifest.model)
    earlier_schema = stored_schema(checkpoint.manifest.model)
    if plan.start.resumes and not plan.watch:
        _check_same_data(plan.data.files, plan.state.data, saved_at=checkpoint.manifest.created)
    if plan.start.resumes:
        _check_fixed_options(plan.options, earlier_options, source)
    if plan.start.source_of("tables"):
        _check_same_keys(plan.schema, earlier_schema, source)
        _check_same_quantiles(plan.options["quantiles"], earlier_options["quantiles"], source)
    if plan.start.source_of("dense"):
        _check_labels_keep_their_places(plan.schema, earlier_schema, source)
        ours = _model_inputs(plan.schema, plan.model.data_norm)
        theirs = _model_inputs(earlier_schema, bool(earlier_options["data_norm"]))
        _check_same_inputs(ours, theirs, source)


def _check_same_data(
    files: Mapping[Phase, Sequence[DataFile]], theirs: Mapping[str, Sequence[DataFileRecord]], saved_at: float
) -> None:
    ours = {phase.label: own for phase, own in files.items()}
    for phase in ("train", "eval"):
        if change := _first_change(ours.get(phase, ()), theirs.get(phase, ())):
            raise InputError(
                f"--resume: the --{phase} data is not what the job began with: {change}. --init-from starts a new job."
            )
    newer = [file for own in ours.values() for file in own if file.modified / 1e9 > saved_at]
    if unsure := dict.fromkeys(file.name for file in newer if not covers(file.size, pieces_for(locate(file.path)))):
        warn(
            f"--resume: modified after the checkpoint: {listing(unsure, 12)}. They are taken for copies, as their "
            "sizes and the pieces that were compared are the same."
        )


def _first_change(now: Sequence[DataFile], before: Sequence[DataFileRecord]) -> str | None:
    files_now = {file.name: file for file in now}
    files_before = {file.name: file for file in before}
    for name, file in files_before.items():
        if name not in files_now:
            return f"{name} is missing"
        if not _has_same_content(files_now[name], file):
            return f"{name} is changed"
    for name in files_now:
        if name not in files_before:
            return f"{name} is new"
    if list(files_now) != list(files_before):
        return "the files are in another order"
    return None


def _has_same_content(file: DataFile, before: DataFileRecord) -> bool:
    if file.size != before.size:
        return False
    if file.fingerprint == before.fingerprint:
        return True
    # It may have been copied to or from a remote store, where a fingerprint has fewer pieces.
    path = locate(file.path)
    other_pieces = REMOTE_PIECES if pieces_for(path) == LOCAL_PIECES else LOCAL_PIECES
    with reading(path):
        return read_fingerprint(path, file.size, other_pieces) == before.fingerprint


def _check_fixed_options(ours: Mapping[str, Any], theirs: Mapping[str, Any], source: object) -> None:
    for field in fields(JobOptions):
        if not declaration_of(field).fixed:
            continue
        our_value = _comparable(field.name, ours[field.name])
        their_value = _comparable(field.name, theirs[field.name])
        if our_value != their_value:
            raise InputError(
                f"--resume: {flag(field.name)} is {_in_words(our_value)}, "
                f"and the job in {source} has {_in_words(their_value)}"
            )


def _in_words(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return str(value)


def _comparable(name: str, value: Any) -> Any:
    if name == "model":
        return os.path.basename(value)  # its file may have moved
    return json.loads(json.dumps(value))  # as a manifest gives it back: with lists for tuples


def _check_same_keys(ours: Schema, theirs: Schema, source: object) -> None:
    their_features = {plain(feature.name): feature for feature in theirs.features}
    for feature in ours.features:
        earlier = their_features.get(plain(feature.name), feature)
        if earlier.key_mode != feature.key_mode:
            option = "--quantiles" if "quantile" in (feature.key_mode, earlier.key_mode) else "--raw-keys"
            raise InputError(
                f'the keys of slot "{feature.name}" are {feature.key_mode} here and {earlier.key_mode} in {source}. '
                f"See {option}."
            )
        if plain(earlier.key_space) != plain(feature.key_space) and feature.key_mode != "raw":
            raise InputError(
                f'slot "{feature.name}" has the keys of "{feature.key_space}" here and those of "{earlier.key_space}" '
                f"in {source}. See --share."
            )


def _check_same_quantiles(ours: int | None, theirs: int | None, source: object) -> None:
    if ours and theirs and ours != theirs:
        raise InputError(
            f"--quantiles is {ours}, and the rows in {source} belong to buckets that were fitted for {theirs}"
        )


def _check_labels_keep_their_places(ours: Schema, theirs: Schema, source: object) -> None:
    """The model has an output for each place. A label of a new name may take any of them."""
    their_names = [plain(target.name) for target in theirs.targets]
    for place, target in enumerate(ours.targets):
        if plain(target.name) in their_names and their_names.index(plain(target.name)) != place:
            order = ",".join(earlier.name for earlier in theirs.targets)
            raise InputError(f'--label: "{target.name}" has another place in the model in {source}, which has {order}')


def _model_inputs(schema: Schema, data_norm: bool) -> dict[str, Any]:
    """Return all that decides what the dense weights are multiplied with, and what they give."""
    return {
        "dense": schema.dense,
        "dense_widths": tuple(feature.width for feature in schema.dense_features),
        "sparse": schema.sparse,
        "dense_transform": schema.dense_transform,
        "data_norm": data_norm,
        "sequences": {feature.name: feature.length for feature in schema.sequences},
        "tables": schema.tables,
        "pooling by mean for": tuple(feature.name for feature in schema.features if feature.pooling == "mean"),
        "key weights for": tuple(feature.name for feature in schema.features if feature.weights),
        "losses": tuple(target.loss for target in schema.targets),
    }


def _check_same_inputs(ours: Mapping[str, Any], theirs: Mapping[str, Any], source: object) -> None:
    for name in ours:
        our_text = str(ours[name])
        their_text = str(theirs[name])
        if our_text.lower() != their_text.lower():  # the case of a column's name does not count
            raise InputError(
                f"the model in {source} has {name} {their_text[:_MOST_SHOWN]}, "
                f"and this job has {our_text[:_MOST_SHOWN]}"
            )
