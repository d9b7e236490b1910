"""psgpu-dump

Each subcommand is a function, whose docstring is its help. It imports what it needs, so that --help is quick.
"""

import argparse
import math
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, get_args

from psgpu.analysis.change_terms import TOLERANCE
from psgpu.cli.command import LastCounts, Parser
from psgpu.cli.dump_tables import print_diff, print_fields, print_metrics, print_parameters
from psgpu.cli.printer import print_json
from psgpu.errors import InputError, warn
from psgpu.schema import Loss
from psgpu.system.machine import keep_freed_memory
from psgpu.system.storage import locate, reading, writing

if TYPE_CHECKING:
    from psgpu.analysis.report.run_findings import RunFiles
    from psgpu.dump.dump_reader import Dump

_DESCRIPTION = """\
Analyse a dump: the values that a job has written for each sample, such as its
label, its prediction and its city. Each such value is a field. psgpu-train and
psgpu-predict write those that --dump-fields names. Paddle's dumps are read too.

Examples:
  psgpu-dump report out --by city --output report.html
  psgpu-dump metrics out --group user
  psgpu-dump diff out-before out-after"""
_DUMP = "a dump's file, directory or glob"
_RUN = f"a job's output directory, or {_DUMP}"


def run() -> None:
    keep_freed_memory()
    _parser().dispatch()


def _parser() -> Parser:
    top = Parser(
        description=_DESCRIPTION,
        epilog="psgpu-dump COMMAND --help lists a command's options.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )

    report = top.subcommand(_report)
    report.add_argument("a", metavar="A", help=_RUN)
    report.add_argument("b", metavar="B", nargs="?", default=None, help="another run, to compare with A")
    report.add_argument("--output", required=True, metavar="FILE", help="the page to write, such as report.html")
    _add_breakdowns(report)
    report.add_argument(
        "--importance",
        action="append",
        metavar="PATH",
        help="the output of psgpu-predict --importance, or the importance.json in it; for two runs, give it twice "
        "(default: the one in the run's output directory)",
    )
    _add_label(report, label="each label in the dump")
    _add_names(report)

    metrics = top.subcommand(_metrics)
    metrics.add_argument("paths", nargs="+", metavar="PATH", help=_RUN)
    _add_breakdowns(metrics)
    _add_json(metrics)
    _add_label(metrics)
    _add_names(metrics)

    diff = top.subcommand(_diff)
    diff.add_argument("a", metavar="A", help=f"the run before: {_RUN}")
    diff.add_argument("b", metavar="B", help="the run after, on the same samples")
    _add_breakdowns(diff)
    _add_json(diff)
    _add_label(diff)
    diff.add_argument("--top", type=int, metavar="N", help="how many segments and samples to list (default: 10)")
    diff.add_argument(
        "--tolerance",
        type=float,
        metavar="X",
        help=f"values that differ by at most X count as equal (default: {TOLERANCE:g})",
    )

    for profile in (top.subcommand(_fields), top.subcommand(_params)):
        profile.add_argument("paths", nargs="+", metavar="PATH", help=f"{_DUMP}, such as out/dump/train")
        _add_json(profile)
        _add_names(profile)

    convert = top.subcommand(_convert)
    convert.add_argument("paths", nargs="+", metavar="PATH", help=f"{_DUMP}, such as out/dump/eval")
    convert.add_argument("--output", required=True, metavar="FILE", help="the file to write")
    convert.add_argument("--to", choices=["parquet", "csv"], help="its format (default: by the end of its name)")
    _add_names(convert)
    return top


def _add_breakdowns(command: Parser) -> None:
    command.add_argument(
        "--by",
        action=LastCounts,
        default=None,
        metavar="FIELD",
        help="also measure each segment: the samples of one value, such as a city",
    )
    command.add_argument(
        "--group",
        default=None,
        metavar="FIELD",
        help="add GAUC: the mean of the AUCs within each value, such as a user",
    )


def _add_json(command: Parser) -> None:
    command.add_argument("--json", action="store_true", help="print JSON, with all digits")


def _add_label(command: Parser, label: str = "label") -> None:
    """`label` describes the default."""
    command.add_argument("--label", metavar="FIELD", help=f"the true values, such as label_buy (default: {label})")
    command.add_argument(
        "--prediction", metavar="FIELD", help="the model's output, such as prediction_buy (default: prediction)"
    )
    command.add_argument(
        "--loss",
        choices=get_args(Loss),
        help="binary for clicks, or squared for any numbers (default: the job's, or binary)",
    )
    command.add_argument(
        "--show",
        metavar="FIELD",
        help="for aggregated logs: each sample stands for this many impressions, and its label is their click rate "
        "(default: the job's, if its labels count clicks)",
    )


def _add_names(command: Parser) -> None:
    command.add_argument(
        "--names",
        default=[],
        type=lambda text: text.split(","),
        metavar="A,B",
        help="the fields' names, for a dump that has none (--dump-format values)",
    )


def _report(
    a: str,
    b: str | None,
    names: list[str],
    output: str,
    by: str | None,
    group: str | None,
    importance: Sequence[str] = (),
    label: str | None = None,
    prediction: str | None = None,
    loss: Loss | None = None,
    show: str | None = None,
) -> None:
    """Write an HTML page on one run or two: metrics, learning curves, feature importance and the worst segments."""
    from psgpu.analysis.report.page_frame import is_report
    from psgpu.analysis.report.run_findings import Choices

    try:
        from psgpu.analysis.report.page import make_report
    except ImportError:
        raise InputError("a report needs an extra: pip install 'psgpu[report]'") from None

    _check_group(group, loss or "binary")
    runs = [run for run in (a, b) if run]
    if importance and len(importance) != len(runs):
        raise InputError(f"give --importance {'once for each run: first for A, then for B' if b else 'once'}")
    files = [_run_files(run, names, importance[i] if importance else None) for i, run in enumerate(runs)]
    path = locate(output)
    with reading(path):
        if path.kind and not is_report(path):
            raise InputError(f"{output} exists already, and is not a report; choose another --output")
    page = make_report(files, Choices(label=label, prediction=prediction, loss=loss, by=by, group=group, show=show))
    with writing(path):
        path.parent.make_directory()
        path.replace(page.encode(errors="backslashreplace"))
    print(f"wrote {output}")


def _metrics(
    paths: list[str],
    names: list[str],
    by: str | None,
    group: str | None,
    label: str = "label",
    prediction: str = "prediction",
    json: bool = False,
    show: str | None = None,
    loss: Loss | None = None,
) -> None:
    """Print the exact AUC, logloss and calibration, overall and by segment."""
    from psgpu.analysis.job_labels import job_label
    from psgpu.analysis.quality import assess
    from psgpu.analysis.scores import read_scores

    dump = _dump_at(paths, names)
    job = job_label(dump, label, show)
    loss = loss or job.loss or "binary"
    _check_group(group, loss)
    result = assess(read_scores(dump, label, prediction, by=by, group=group, show=job.show, loss=loss))
    if loss == "binary" and result["auc"] is None:
        warn(f"one class only: {'every' if result['clicks'] else 'no'} instance has a click, so AUC is undefined")
    elif group and result["gauc"] is None:
        warn("no group has both classes, so GAUC is undefined")
    if json:
        print_json(result)
    else:
        print_metrics(result)


def _diff(
    a: str,
    b: str,
    by: str | None,
    group: str | None,
    label: str = "label",
    prediction: str = "prediction",
    loss: Loss | None = None,
    show: str | None = None,
    json: bool = False,
    tolerance: float = TOLERANCE,
    top: int = 10,
) -> None:
    """Print what changed from run A to run B on the same samples, with confidence intervals."""
    from psgpu.analysis.comparison import compare
    from psgpu.analysis.gauc_change import FEWEST_GROUPS
    from psgpu.analysis.job_labels import job_label

    if not (0 <= tolerance < math.inf and top >= 0):
        raise InputError("--tolerance and --top must be finite and at least 0")
    dumps = (_dump_at([a]), _dump_at([b]))
    job_a, job_b = (job_label(dump, label, show) for dump in dumps)
    if not loss and job_a.loss and job_b.loss and job_a.loss != job_b.loss:
        raise InputError(f"the label's loss is {job_a.loss} in {a} and {job_b.loss} in {b}. Choose one with --loss.")
    loss = loss or job_a.loss or job_b.loss or "binary"
    _check_group(group, loss)
    diff = compare(
        dumps,
        label,
        prediction,
        by=by,
        tolerance=tolerance,
        top=top,
        group=group,
        loss=loss,
        shows=(job_a.show, job_b.show),
    )
    if loss == "binary" and diff["auc"] is None:
        warn("the joined instances have one class only, so AUC is undefined")
    elif group and diff["gauc"] is None:
        warn("no group has both classes, so GAUC is undefined")
    elif group and diff["gauc"]["interval"] is None:
        warn(f"fewer than {FEWEST_GROUPS} groups have both classes, so the change of GAUC has no interval")
    if json:
        print_json(diff)
    else:
        print_diff(diff)


def _fields(paths: list[str], names: list[str], json: bool = False) -> None:
    """Print each field's distribution, and find NaN, units that are always 0, and features without a value."""
    from psgpu.analysis.profiles import STATISTICS, profile_fields
    from psgpu.dump.dump_reader import Dump

    dump = Dump(paths, names)
    fields = profile_fields(dump)
    if not fields:
        raise InputError(f"{dump.name} has no instances")
    if json:
        print_json({"fields": fields})
    else:
        print_fields(fields, STATISTICS)


def _params(paths: list[str], names: list[str], json: bool = False) -> None:
    """Print the norm of each parameter of --dump-param, and how far it has moved in training."""
    from psgpu.analysis.parameter_drift import profile_parameters
    from psgpu.dump.dump_reader import Dump

    dump = Dump(paths, names)
    series = profile_parameters(dump)
    if not series:
        raise InputError(f"{dump.name} has no parameter lines. psgpu-train writes them with --dump-param.")
    if json:
        print_json({"params": series})
    else:
        print_parameters(series)


def _convert(paths: list[str], names: list[str], output: str, to: str | None = None) -> None:
    """Write the dump as one Parquet or CSV file, with a row for each sample."""
    from psgpu.dump.conversion import convert
    from psgpu.dump.dump_reader import Dump

    path = locate(output)
    if to is None:
        to = path.name.rpartition(".")[2].lower()
    if to not in ("parquet", "csv"):
        raise InputError(f"--output {output} ends in neither .parquet nor .csv; give --to")
    instances = convert(Dump(paths, names), path, to)
    print(f"wrote {instances:,} instances to {output}")


def _check_group(group: str | None, loss: Loss) -> None:
    if group and loss != "binary":
        raise InputError(f"--group: GAUC needs a binary label, and this one's loss is {loss}")


def _dump_at(paths: Sequence[str], names: Sequence[str] = ()) -> "Dump":
    """An output directory stands for its main dump."""
    from psgpu.analysis.job_output import as_output, main_dump_of
    from psgpu.dump.dump_reader import Dump

    dump_paths = []
    for path in paths:
        output = as_output(path)
        if output is None:
            dump_paths.append(path)
        elif folder := main_dump_of(output):
            print(f"reading {folder}", file=sys.stderr)
            dump_paths.append(str(folder))
        else:
            raise InputError(f"{path} has no dump. A job writes one with --dump-fields label,prediction.")
    return Dump(dump_paths, names)


def _run_files(path: str, names: Sequence[str], importance: str | None) -> "RunFiles":
    """A report needs no dump in an output directory."""
    from psgpu.analysis.job_output import as_output, main_dump_of, output_around
    from psgpu.analysis.report.run_findings import RunFiles

    output = as_output(path)
    main = main_dump_of(output) if output else None
    dump = _dump_at([path], names) if output is None or main else None
    training = main_dump_of(output, ["train"]) if output else None
    training_dump = None if training == main else training
    if dump and output is None:
        output = output_around(dump)
    return RunFiles(dump, output, locate(importance) if importance else None, training_dump, names)
