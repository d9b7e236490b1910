"""The findings of one run or two, arranged by label, as the report shows them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from psgpu.analysis.importance_file import LabelImportance
from psgpu.analysis.job_history import UNNAMED, LabelHistory
from psgpu.analysis.metrics import Metrics
from psgpu.analysis.quality import assess
from psgpu.analysis.report.run_findings import Choices, Findings
from psgpu.analysis.report.run_importance import RunImportance
from psgpu.analysis.scores import Scores
from psgpu.schema import Loss

Runs = Mapping[str, Findings]  # "A", and perhaps "B"


@dataclass(frozen=True)
class Label:
    """What is known about one label. Each dictionary is by run, and has the runs that know it."""

    name: str
    scores: dict[str, Scores]
    histories: dict[str, LabelHistory]
    importances: dict[str, tuple[RunImportance, LabelImportance]]
    why_no_scores: list[str]
    why_unweighted: list[str]

    @cached_property
    def results(self) -> dict[str, Metrics]:
        return {run: assess(scores) for run, scores in self.scores.items()}

    @property
    def loss(self) -> Loss:
        measured = [label for _, label in self.importances.values()]
        sources: list[Scores | LabelHistory | LabelImportance] = [*self.scores.values(), *self.histories.values()]
        return next((source.loss for source in [*sources, *measured]), "binary")


def labels_of(runs: Runs, choices: Choices) -> list[Label]:
    """Those that have been dumped come first."""
    names = {run: _label_names(findings, choices) for run, findings in runs.items()}
    own_names = {run: {name: name for name in listed} for run, listed in names.items()}  # by the name in the report
    if len(runs) == 2 and _differ_in_name_only(names["A"], names["B"]):
        first_names = [listed[0] for listed in names.values() if listed[0] != UNNAMED]
        for run, (first, *others) in names.items():
            own_names[run] = {" / ".join(first_names): first} | {name: name for name in others}

    labels = []
    for name in dict.fromkeys(name for own in own_names.values() for name in own):
        label = Label(name, scores={}, histories={}, importances={}, why_no_scores=[], why_unweighted=[])
        for run, findings in runs.items():
            if name in own_names[run]:
                _add_findings(label, run, findings, own_names[run][name])
        labels.append(label)
    return labels


def _differ_in_name_only(a: list[str], b: list[str]) -> bool:
    """Two runs' first labels are taken to be one, unless a run has the other's among its own labels."""
    return bool(a and b) and a[0] not in b and b[0] not in a


def _label_names(findings: Findings, choices: Choices) -> list[str]:
    dumped = [*findings.scores, *findings.without_scores]
    return dumped if dumped and choices.is_one_label else list(dict.fromkeys([*dumped, *findings.job_labels]))


def _add_findings(label: Label, run: str, findings: Findings, name: str) -> None:
    if name in findings.scores:
        label.scores[run] = findings.scores[name]
    if name in findings.without_scores:
        label.why_no_scores.append(findings.without_scores[name])
    if name in findings.unweighted:
        label.why_unweighted.append(findings.unweighted[name])
    if history := findings.history_of(name):
        label.histories[run] = history
    if findings.importance:
        for measured in findings.importance.measured.labels:
            if measured.name == name:
                label.importances[run] = (findings.importance, measured)
