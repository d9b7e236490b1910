"""The sections of the report, in their order. Importing this needs matplotlib."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from psgpu.analysis.change_terms import TOLERANCE
from psgpu.analysis.comparison import Pairing, pair_instances
from psgpu.analysis.field_differences import compare_fields
from psgpu.analysis.instance_store import share_count
from psgpu.analysis.metrics import Metrics
from psgpu.analysis.report import charts, metric_tables
from psgpu.analysis.report.importance_bars import importance_table
from psgpu.analysis.report.label_findings import Label, Runs, labels_of
from psgpu.analysis.report.markup import Html, chart_grid, code, element, join, note, users_text
from psgpu.analysis.report.page_frame import whole_page
from psgpu.analysis.report.run_findings import Choices, RunFiles, read_findings
from psgpu.dump.dump_reader import share_values
from psgpu.errors import InputError, warn


def make_report(files: Sequence[RunFiles], choices: Choices) -> str:
    """The page for one or two runs, which it calls A and B. Each dump is read once."""
    dumps = [run.dump for run in files if run.dump]
    shares = share_count(dumps) if len(dumps) == 2 else None
    if len(dumps) == 2:
        share_values(dumps[0], dumps[1])
    runs = {name: read_findings(run, choices, shares) for name, run in zip("AB", files, strict=False)}
    labels = labels_of(runs, choices)
    if not labels:
        raise InputError(f"{runs['A'].name} has neither a dump nor metrics. A job writes a dump with --dump-fields.")
    if choices.group and not any(label.scores and label.loss == "binary" for label in labels):
        warn("--group has no effect, as no binary label has been dumped")
    if choices.by and not any(label.scores for label in labels):
        warn("--by has no effect without a dump of labels and predictions")

    parts = list(_opening(runs, labels))
    for label in labels:
        parts += _label_sections(label, runs, choices)
    parts += _parameter_sections(runs)
    parts += _what_else(runs, labels, choices)
    return whole_page(join(parts))


def _opening(runs: Runs, labels: Sequence[Label]) -> Iterator[Html]:
    for run, findings in runs.items():
        mark = [element("b", run, class_=run), ": "] if len(runs) == 2 else []
        yield element("p", *mark, element("bdi", findings.name))
    stores = [findings.instances for findings in runs.values() if findings.instances]
    if len(stores) == 2:
        field = compare_fields(stores[0], stores[1], TOLERANCE, np.empty(0, np.uint64)).first_different
        yield note("The first dumped field in which they differ: ", users_text(field) if field else "none", ".")
    dumped = {label.name: label.results for label in labels if label.results}
    if len(dumped) > 1:
        yield element("h3", "Labels, each with its section below")
        yield metric_tables.overview_table(dumped, names_runs=len(runs) == 2)


def _label_sections(label: Label, runs: Runs, choices: Choices) -> Iterator[Html]:
    names_runs = len(runs) == 2
    kind = "binary label" if label.loss == "binary" else "label with a squared loss"
    yield element("h2", users_text(label.name), " ", element("small", kind))
    yield from (note(reason, ".") for reason in label.why_no_scores)
    yield from (note(element("b", reason, ".")) for reason in label.why_unweighted)
    if not label.scores and not label.why_no_scores and any(findings.has_dump for findings in runs.values()):
        fields = users_text(f"label_{label.name},prediction_{label.name}")
        yield note("For its metrics, add ", fields, " to the job's ", code("--dump-fields"), ".")

    pairing = None
    if len({scores.loss for scores in label.scores.values()}) == 2:
        yield note("The runs have trained this label with different losses, and are not compared.")
    elif len(label.scores) == 2:
        yield element("h3", "B against A")
        try:
            pairing = pair_instances(label.scores["A"], label.scores["B"])
        except InputError as error:
            warn(str(error))
            yield note(str(error), ".")
        else:
            if pairing.a.shows is None and any(scores.shows is not None for scores in label.scores.values()):
                yield note("Only one run has impressions, so this comparison counts each sample once.")
            yield metric_tables.changes_table(pairing)
    if label.results:
        yield element("h3", "Metrics")
        yield metric_tables.metrics_table(label.results, names_runs)
    yield from _learning_section(label, names_runs)
    if label.scores:
        yield element("h3", "Predictions")
        yield note("Calibration groups the samples by their predictions. It is right where it follows the grey line.")
        same_loss = {run: scores for run, scores in label.scores.items() if scores.loss == label.loss}
        draw = charts.click_charts if label.loss == "binary" else charts.value_charts
        yield chart_grid(draw(same_loss, names_runs))
    for run, (importance, measured) in label.importances.items():
        yield element("h3", "Importance of the features", f" in {run}" if names_runs else "")
        yield importance_table(importance, measured)
    if choices.by:
        yield from _segment_sections(choices.by, label.results, pairing, names_runs)


def _learning_section(label: Label, names_runs: bool) -> Iterator[Html]:
    """A prediction's history has an evaluation and no training, and so no section."""
    histories = {run: history for run, history in label.histories.items() if history.has_training}
    if not histories:
        return
    if len(histories) == 2 and histories["A"] == histories["B"]:  # such as two epochs of one job
        del histories["B"]
        names_runs = False
    yield element("h3", "Learning curves")
    if any(len(curve.values) > 1 for history in histories.values() for curve in history.curves.values()):
        yield note(
            "Training covers the epoch so far, or with ",
            code("--watch"),
            " the newest samples. If it improves while evaluation gets worse, the model overfits.",
        )
        yield chart_grid(charts.learning_charts(histories, names_runs))
    else:
        yield note("Training was measured only once, which makes no curve. More ", code("--epochs"), " give one.")


def _segment_sections(
    by: str, results: Mapping[str, Metrics], pairing: Pairing | None, names_runs: bool
) -> Iterator[Html]:
    if pairing:
        yield element("h3", "B against A, by ", users_text(by))
        yield metric_tables.changed_segments_table(pairing)
    for run, result in results.items():
        yield element("h3", "Worst segments", f" of {run}" if names_runs else "", ", by ", users_text(by))
        yield metric_tables.worst_segments_table(result)


def _parameter_sections(runs: Runs) -> Iterator[Html]:
    drawn = []
    for run, findings in runs.items():
        drawn += charts.drift_charts(run if len(runs) == 2 else None, findings.parameters)
    if drawn:
        yield element("h2", "Parameter drift")
        series = [points for findings in runs.values() for points in findings.parameters.values()]
        if all(point["drift"] == 0 for points in series for point in points):
            yield note("No parameter moves, as in any evaluation. The dump of training is in dump/train.")
        yield chart_grid(drawn)


def _what_else(runs: Runs, labels: Sequence[Label], choices: Choices) -> Iterator[Html]:
    """How to get each section that the report lacks."""
    found = runs.values()
    has_dump = any(findings.has_dump for findings in found)
    hints = []
    if not has_dump:
        hints.append(note("Metrics and segments: run the job with ", code("--dump-fields label,prediction"), "."))
    if has_dump and not choices.by:
        hints.append(note("Segments: give ", code("--by FIELD"), ", for a field that the job has dumped."))
    if not all(findings.output for findings in found):
        hints.append(note("Learning curves: leave the dump in the output directory of psgpu-train."))
    if not any(label.importances for label in labels):
        flag = code("--importance")
        hints.append(note("Importance: run psgpu-predict with ", flag, ", and give its output here with ", flag, "."))
    if not any(findings.parameters for findings in found):
        hints.append(note("Parameter drift: run the job with ", code("--dump-param"), "."))
    if hints:
        yield element("h2", "To see more")
        yield from hints
