"""All that a report says about one run, from one reading of its dump and from the files beside it."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from psgpu.analysis.importance_file import IMPORTANCE, Importance, read_importance
from psgpu.analysis.instance_store import InstanceStore
from psgpu.analysis.job_history import UNNAMED, LabelHistory, read_history
from psgpu.analysis.parameter_drift import ParameterReader, Series
from psgpu.analysis.scores import ScoreReader, Scores
from psgpu.dump.dump_block import ID, PARAMETERS, AllFields, DumpBlock
from psgpu.dump.dump_reader import Dump
from psgpu.dump.shown_text import visible
from psgpu.errors import InputError, warn
from psgpu.schema import Loss
from psgpu.system.storage import Location, reading

_LABEL = "label"
_PREDICTION = "prediction"


class RunFiles(NamedTuple):
    """There is a dump, an output directory, or both."""

    dump: Dump | None
    output: Location | None
    importance: Location | None  # the file or its directory, if the user has named one


@dataclass(frozen=True, kw_only=True)
class Choices:
    """The user's. With one of the first three, the report is of that label alone, and else of all."""

    label: str | None = None
    prediction: str | None = None
    loss: Loss | None = None
    by: str | None = None
    group: str | None = None

    @property
    def is_one_label(self) -> bool:
        return bool(self.label or self.prediction or self.loss)


@dataclass
class Findings:
    """The dictionaries are by the label's name, with the first label first."""

    name: str
    has_output: bool
    histories: dict[str, LabelHistory]
    importance: Importance | None
    has_dump: bool = False
    scores: dict[str, Scores] = field(default_factory=dict)
    without_scores: dict[str, str] = field(default_factory=dict)  # why a dumped label has none
    parameters: Series = field(default_factory=dict)
    instances: InstanceStore | None = None  # if there is another dump to compare with

    @property
    def job_labels(self) -> list[str]:
        """The names that the job has given its labels, as far as they are known."""
        measured = [label.name for label in self.importance.labels] if self.importance else []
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
        has_output=files.output is not None,
        histories=read_history(files.output) if files.output else {},
        importance=_read_importance(files),
    )
    if files.dump:
        findings.has_dump = True
        findings.instances = None if shares is None else InstanceStore(files.dump, shares)
        _read_dump(files.dump, choices, findings)
    return findings


def _read_importance(files: RunFiles) -> Importance | None:
    place = files.importance or files.output
    if place is None:
        return None
    with reading(place):
        file = place / IMPORTANCE if place.kind == "directory" else place
        if files.importance is None and file.kind is None:
            return None
    return read_importance(file)


def _read_dump(dump: Dump, choices: Choices, findings: Findings) -> None:
    store = findings.instances
    parameters = ParameterReader()
    readers: dict[str, ScoreReader] = {}
    for block in dump.blocks(_wanted(choices, is_compared=store is not None)):
        parameters.add(block)
        if not len(block.lines):
            continue
        if not readers:
            readers = _score_readers(dump, block, choices, findings)
        labelled = [reader.add(block) for reader in readers.values()]
        if store is not None:
            store.add(block, labelled[0])
    if not readers:
        raise InputError(f"{dump.name} has no instances")
    findings.parameters = parameters.finish()
    for name, reader in readers.items():
        try:
            findings.scores[name] = reader.finish()
        except InputError as error:  # no instance has this label
            findings.without_scores[name] = str(error)
    if not findings.scores:
        raise InputError(next(iter(findings.without_scores.values())))
    for reason in findings.without_scores.values():
        warn(reason)
    _drop_unnamed_copy(findings.scores)


def _wanted(choices: Choices, is_compared: bool) -> Container[str]:
    named = {name for name in (choices.label, choices.prediction, choices.by, choices.group) if name}
    if is_compared:
        return AllFields(besides={*named, ID, PARAMETERS})
    return AllFields(besides={*named, PARAMETERS}, prefixes=(_LABEL, _PREDICTION))


def _score_readers(dump: Dump, first_block: DumpBlock, choices: Choices, findings: Findings) -> dict[str, ScoreReader]:
    readers = {}
    for name, fields in _fields_by_label(first_block.names, choices, findings.job_labels).items():
        loss = choices.loss or _known_loss(findings, name) or _apparent_loss(first_block, fields.label)
        group = choices.group if loss == "binary" else None
        ids = findings.instances is not None
        readers[name] = ScoreReader(dump, fields.label, fields.prediction, choices.by, group, ids=ids, loss=loss)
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
    measured = findings.importance.labels if findings.importance else ()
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
