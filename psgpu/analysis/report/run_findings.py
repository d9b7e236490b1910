"""All that a report says about one run, from one reading of its dump and from the files beside it."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from psgpu.analysis.instance_store import InstanceStore
from psgpu.analysis.job_history import UNNAMED, LabelHistory, read_history
from psgpu.analysis.job_labels import job_label
from psgpu.analysis.parameter_drift import ParameterReader, Series, profile_parameters
from psgpu.analysis.report.run_importance import RunImportance, find_importance
from psgpu.analysis.scores import ScoreReader, Scores
from psgpu.dump.dump_block import ID, PARAMETERS, AllFields, DumpBlock
from psgpu.dump.dump_reader import Dump
from psgpu.dump.shown_text import visible
from psgpu.errors import InputError, warn
from psgpu.schema import Loss
from psgpu.system.storage import Location

_LABEL = "label"
_PREDICTION = "prediction"


class RunFiles(NamedTuple):
    """There is a dump, an output directory, or both."""

    dump: Dump | None
    output: Location | None
    importance: Location | None  # the file or its directory, if the user has named one
    training_dump: Location | None = None  # where the parameters move, if that is not `dump`
    names: Sequence[str] = ()  # of the fields, where the dumps have values alone


@dataclass(frozen=True, kw_only=True)
class Choices:
    """The user's. With one of the first three, the report is of that label alone, and else of all."""

    label: str | None = None
    prediction: str | None = None
    loss: Loss | None = None
    by: str | None = None
    group: str | None = None
    show: str | None = None

    @property
    def is_one_label(self) -> bool:
        return bool(self.label or self.prediction or self.loss)


@dataclass
class Findings:
    """The dictionaries are by the label's name, with the first label first."""

    name: str
    output: Location | None
    histories: dict[str, LabelHistory]
    importance: RunImportance | None
    has_dump: bool = False  # of a label and its predictions
    scores: dict[str, Scores] = field(default_factory=dict)
    without_scores: dict[str, str] = field(default_factory=dict)  # why a dumped label has none
    unweighted: dict[str, str] = field(default_factory=dict)  # why a label's samples lack the job's weights
    parameters: Series = field(default_factory=dict)
    instances: InstanceStore | None = None  # if there is another dump to compare with

    @property
    def job_labels(self) -> list[str]:
        """The names that the job has given its labels, as far as they are known."""
        measured = [label.name for label in self.importance.measured.labels] if self.importance else []
        from_history = [] if measured and list(self.histories) == [UNNAMED] else self.histories
        return list(dict.fromkeys([*from_history, *measured]))

    def history_of(self, name: str) -> LabelHistory | None:
        """A history that names no label is the first label's."""
        is_first = self.job_labels[:1] == [name]
        return self.histories.get(name) or (self.histories.get(UNNAMED) if is_first else None)


class _Fields(NamedTuple):
    label: str
    prediction: str


def read_findings(files: RunFiles, choices: Choices, shares: int | None) -> Findings:
    """With `shares`, the instances are kept for a comparison."""
    findings = Findings(
        name=files.dump.name if files.dump else str(files.output),
        output=files.output,
        histories=read_history(files.output) if files.output else {},
        importance=find_importance(files.output, files.importance),
    )
    if files.dump:
        findings.instances = None if shares is None else InstanceStore(files.dump, shares)
        _read_dump(files.dump, choices, findings)
    if findings.parameters and files.training_dump:
        try:
            findings.parameters = profile_parameters(Dump(str(files.training_dump), files.names))
        except InputError as error:
            warn(f"{error}. So the parameters are those of the evaluation, where they do not move.")
    return findings


def _read_dump(dump: Dump, choices: Choices, findings: Findings) -> None:
    """A dump without labels is an error, unless its job has other things to show and no label was asked for."""
    needs_labels = choices.is_one_label or not findings.job_labels
    store = findings.instances
    parameters = ParameterReader()
    readers: dict[str, ScoreReader] | None = None
    for block in dump.blocks(_wanted(choices, findings)):
        parameters.add(block)
        if not len(block.lines):
            continue
        if readers is None:
            readers = _score_readers(dump, block, choices, findings, needs_labels)
        labelled = [reader.add(block) for reader in readers.values()]
        if store is not None and readers:
            store.add(block, labelled[0])
    findings.parameters = parameters.finish()
    if not readers and needs_labels:
        raise InputError(f"{dump.name} has no instances")
    if not readers:
        findings.instances = None
        return
    findings.has_dump = True
    for name, reader in readers.items():
        try:
            findings.scores[name] = reader.finish()
        except InputError as error:  # no instance has this label
            findings.without_scores[name] = str(error)
    if next(iter(readers)) not in findings.scores:  # only the instances with the first label have been kept
        findings.instances = None
    if not findings.scores and needs_labels:
        raise InputError(next(iter(findings.without_scores.values())))
    for reason in findings.without_scores.values():
        warn(reason)
    _drop_unnamed_copy(findings.scores)


def _wanted(choices: Choices, findings: Findings) -> Container[str]:
    named = {name for name in (choices.label, choices.prediction, choices.by, choices.group, choices.show) if name}
    named |= {history.show_column for history in findings.histories.values() if history.show_column}
    if findings.instances is not None:
        return AllFields(besides={*named, ID, PARAMETERS})
    return AllFields(besides={*named, PARAMETERS}, prefixes=(_LABEL, _PREDICTION))


def _score_readers(
    dump: Dump, first_block: DumpBlock, choices: Choices, findings: Findings, needs_labels: bool
) -> dict[str, ScoreReader]:
    readers = {}
    for name, fields in _fields_by_label(first_block.names, choices, findings.job_labels).items():
        if first_block.names and not needs_labels and not set(fields) <= set(first_block.names):
            continue  # without any names, the reader's error asks for --names
        job = job_label(dump, fields.label, choices.show)
        if job.why_unweighted:
            findings.unweighted[name] = job.why_unweighted
        loss = choices.loss or job.loss or _known_loss(findings, name) or _apparent_loss(first_block, fields.label)
        group = choices.group if loss == "binary" else None
        ids = findings.instances is not None
        readers[name] = ScoreReader(
            dump, fields.label, fields.prediction, choices.by, group, ids=ids, show=job.show, loss=loss
        )
    return readers


def _fields_by_label(dumped: Sequence[str], choices: Choices, job_labels: Sequence[str]) -> dict[str, _Fields]:
    """The plain fields are the first label's, which may have been dumped under its name too."""
    first = job_labels[0] if job_labels else UNNAMED
    plain = _Fields(choices.label or _LABEL, choices.prediction or _PREDICTION)
    if choices.is_one_label:
        return {first if plain.label == _LABEL else plain.label.removeprefix(f"{_LABEL}_"): plain}
    names = [name.removeprefix(f"{_LABEL}_") for name in dumped if name.startswith(f"{_LABEL}_")]
    pairs = {name: _Fields(f"{_LABEL}_{name}", f"{_PREDICTION}_{name}") for name in names}
    pairs = {name: fields for name, fields in pairs.items() if fields.prediction in dumped}
    has_plain = plain.label in dumped and plain.prediction in dumped
    return {first: plain} | pairs if has_plain or not pairs else pairs


def _known_loss(findings: Findings, name: str) -> Loss | None:
    if history := findings.history_of(name):
        return history.loss
    measured = findings.importance.measured.labels if findings.importance else ()
    return next((label.loss for label in measured if label.name == name), None)


def _apparent_loss(block: DumpBlock, label: str) -> Loss:
    """For a dump that no job's output describes. Paddle's labels may be -1 for no click."""
    labels = block.fields[label].values if label in block.fields else np.empty(0)
    outside = labels[(labels > 1) | ((labels < 0) & (labels != -1))]
    if not len(outside):
        return "binary"
    warn(f'{block.path}: "{visible(label)}" has the value {outside[0]:g}, so its loss is taken to be squared')
    return "squared"


def _drop_unnamed_copy(scores: dict[str, Scores]) -> None:
    """Where the first label's name is unknown, only its values can show that it has been dumped twice."""
    plain = scores.get(UNNAMED)
    if plain is not None and any(
        np.array_equal(plain.predictions, other.predictions) and np.array_equal(plain.labels, other.labels)
        for other in scores.values()
        if other is not plain
    ):
        del scores[UNNAMED]
