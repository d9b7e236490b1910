"""psgpu-dump

Each subcommand is a function, whose docstring is its help. It imports what it needs, so that --help is quick.
"""

import math
from collections.abc import Sequence
from typing import Any, get_args

from psgpu.cli.command import Parser
from psgpu.cli.printer import print_json, print_pairs, print_table
from psgpu.errors import InputError, warn
from psgpu.schema import Loss
from psgpu.system.machine import keep_freed_memory
from psgpu.system.storage import locate, reading, writing


def run() -> None:
    keep_freed_memory()
    _parser().dispatch()


def _parser() -> Parser:
    top = Parser(description="Analyse the dumps of psgpu and of Paddle. A PATH is a file, a directory or a glob.")

    metrics = top.subcommand(_metrics)
    _add_paths(metrics)
    _add_score_fields(metrics)
    _add_group(metrics)
    _add_names(metrics)
    metrics.add_argument("--json", action="store_true")
    metrics.add_argument("--show", metavar="FIELD", help="the label is a click rate among this many shows")
    metrics.add_argument("--loss", choices=get_args(Loss), help="the label's, as in training (default: binary)")

    diff = top.subcommand(_diff)
    diff.add_argument("a", metavar="A")
    diff.add_argument("b", metavar="B")
    _add_score_fields(diff)
    diff.add_argument("--json", action="store_true")
    diff.add_argument("--tolerance", type=float, metavar="X", help="largest difference that is none (default: 1e-6)")
    diff.add_argument("--top", type=int, metavar="N", help="segments, instances and ids to list (default: 10)")

    for profile in (top.subcommand(_fields), top.subcommand(_params)):
        _add_paths(profile)
        _add_names(profile)
        profile.add_argument("--json", action="store_true")

    convert = top.subcommand(_convert)
    _add_paths(convert)
    _add_names(convert)
    convert.add_argument("--output", required=True, metavar="FILE")
    convert.add_argument("--to", choices=["parquet", "csv"], help="(default: by the output's name)")

    report = top.subcommand(_report)
    report.add_argument("a", metavar="A")
    report.add_argument("b", metavar="B", nargs="?", default=None)
    _add_score_fields(report)
    _add_group(report)
    _add_names(report)
    report.add_argument("--output", required=True, metavar="FILE")
    return top


def _add_paths(command: Parser) -> None:
    command.add_argument("paths", nargs="+", metavar="PATH")


def _add_score_fields(command: Parser) -> None:
    command.add_argument("--label", default="label", metavar="FIELD", help="(default: label)")
    command.add_argument("--prediction", default="prediction", metavar="FIELD", help="(default: prediction)")
    command.add_argument("--by", default=None, metavar="FIELD", help="also for each of its values; may be content")


def _add_group(command: Parser) -> None:
    command.add_argument("--group", default=None, metavar="FIELD", help="add GAUC over its values, such as users")


def _add_names(command: Parser) -> None:
    command.add_argument(
        "--names", default=[], type=lambda text: text.split(","), metavar="A,B", help="fields of a values-only dump"
    )


def _metrics(
    paths: list[str],
    names: list[str],
    label: str,
    prediction: str,
    by: str | None,
    group: str | None,
    json: bool = False,
    show: str | None = None,
    loss: Loss = "binary",
) -> None:
    """Exact AUC, logloss and the others: in all, by group and by segment."""
    from psgpu.analysis.quality import assess
    from psgpu.analysis.scores import read_scores
    from psgpu.dump.dump_reader import Dump

    if group and loss != "binary":
        raise InputError(f"--group does not go with --loss {loss}: GAUC needs a binary label")
    result = assess(read_scores(Dump(paths, names), label, prediction, by=by, group=group, show=show, loss=loss))
    if loss == "binary" and result["auc"] is None:
        warn(f"one class only: {'every' if result['clicks'] else 'no'} instance has a click, so AUC is undefined")
    elif group and result["gauc"] is None:
        warn("no group has both classes, so GAUC is undefined")
    if json:
        print_json(result)
        return
    print_pairs(result)
    segments = result.get("segments")
    if segments:
        _print_section(list(segments[0]), [list(segment.values()) for segment in segments])


def _diff(
    a: str,
    b: str,
    label: str,
    prediction: str,
    by: str | None,
    json: bool = False,
    tolerance: float = 1e-6,
    top: int = 10,
) -> None:
    """What changed from run A to run B, instance by instance."""
    from psgpu.analysis.comparison import compare
    from psgpu.dump.dump_reader import Dump

    if not (0 <= tolerance < math.inf and top >= 0):
        raise InputError("--tolerance and --top must be finite and at least 0")
    diff = compare((Dump(a), Dump(b)), label, prediction, by=by, tolerance=tolerance, top=top)
    if diff["auc"] is None:
        warn("the joined instances have one class only, so AUC is undefined")
    if json:
        print_json(diff)
    else:
        _print_diff(diff)


def _print_diff(diff: dict[str, Any]) -> None:
    metrics = []
    for name in ("auc", "logloss"):
        metric = diff[name]
        values = [metric["a"], metric["b"]] if metric else [None, None]
        metrics.append([name, *values, *_change_and_interval(metric)])
    segments = []
    for segment in diff["segments"]:
        auc_change = segment["auc"]["change"] if segment["auc"] else None
        segments.append([segment["segment"], segment["samples"], auc_change, *_change_and_interval(segment["logloss"])])
    left_out = [
        [reason, ids["count"], " ".join(ids["examples"])] for reason, ids in diff["ids"].items() if ids["count"]
    ]
    moved = [[instance["ins_id"], instance["label"], instance["a"], instance["b"]] for instance in diff["instances"]]
    different_fields = [
        [name, field["different"], field["largest"], field["example"]]
        for name, field in diff["fields"].items()
        if field["different"]
    ]

    verdict = "" if left_out or different_fields else ": no change"
    print(f"{diff['samples']:,} joined instances{verdict}")
    _print_section(["metric", "A", "B", "change", "95% from", "to"], metrics)
    _print_section(["ids left out", "count", "examples"], left_out)
    _print_section(["segment", "samples", "auc change", "logloss change", "95% from", "to"], segments)
    _print_section(["moved most", "label", "A", "B"], moved)
    _print_section(["field", "instances that differ", "largest difference", "example"], different_fields)
    if different_fields:
        print(f"\nfirst field that differs: {diff['first_different_field']}")
    if diff["fields_in_one_run"]:
        print(f"\nfields in one run only: {', '.join(diff['fields_in_one_run'])}")


def _change_and_interval(metric: dict[str, Any] | None) -> list[float | None]:
    if metric is None:
        return [None, None, None]
    low, high = metric["interval"] or (None, None)
    return [metric["change"], low, high]


def _print_section(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """Print a blank line and a table, if it has rows."""
    if rows:
        print()
        print_table(header, rows)


def _fields(paths: list[str], names: list[str], json: bool = False) -> None:
    """Each field's distribution, NaN, dead units and empty slots."""
    from psgpu.analysis.profiles import STATISTICS, profile_fields
    from psgpu.dump.dump_reader import Dump

    dump = Dump(paths, names)
    fields = profile_fields(dump)
    if not fields:
        raise InputError(f"{dump.name} has no instances")
    if json:
        print_json({"fields": fields})
        return
    columns = ["kind", "instances", "empty", "nan", "inf"]
    rows = []
    for name, field in fields.items():
        narrowest, widest = field["width"]
        width = str(widest) if narrowest == widest else f"{narrowest}-{widest}"
        statistics = ["" if field["kind"] == "keys" else field[statistic] for statistic in STATISTICS]
        rows.append([name, width, *(field[column] for column in columns), len(field["dead_units"]), *statistics])
    print_table(["field", "width", *columns, "dead units", *STATISTICS], rows)


def _params(paths: list[str], names: list[str], json: bool = False) -> None:
    """Each parameter's norm, and its drift over the batches."""
    from psgpu.analysis.profiles import profile_parameters
    from psgpu.dump.dump_reader import Dump

    dump = Dump(paths, names)
    series = profile_parameters(dump)
    if not series:
        raise InputError(f"{dump.name} has no parameter lines. psgpu-train writes them with --dump-param.")
    if json:
        print_json({"params": series})
        return
    rows = []
    for name, points in series.items():
        first = points[0]
        last = points[-1]
        first_bad_batch = next((point["batch"] for point in points if point["not_finite"]), "none")
        rows.append([name, first["size"], len(points), first["norm"], last["norm"], last["drift"], first_bad_batch])
    print_table(["parameter", "size", "batches", "first norm", "last norm", "drift", "first batch with NaN"], rows)


def _convert(paths: list[str], names: list[str], output: str, to: str | None = None) -> None:
    """Write the instances as one Parquet or CSV file."""
    from psgpu.dump.conversion import convert
    from psgpu.dump.dump_reader import Dump

    path = locate(output)
    if to is None:
        to = path.name.rpartition(".")[2].lower()
    if to not in ("parquet", "csv"):
        raise InputError(f"--output {output} ends in neither .parquet nor .csv; give --to")
    instances = convert(Dump(paths, names), path, to)
    print(f"wrote {instances:,} instances to {output}")


def _report(
    a: str, b: str | None, names: list[str], output: str, label: str, prediction: str, by: str | None, group: str | None
) -> None:
    """One HTML page of metrics, curves, worst segments and parameter drift, for one run or two."""
    from psgpu.analysis.report import is_report, make_report
    from psgpu.dump.dump_reader import Dump

    dumps = [Dump(run, names) for run in (a, b) if run]
    path = locate(output)
    with reading(path):
        if path.kind and not is_report(path):
            raise InputError(f"{output} exists already, and is not a report; choose another --output")
    page = make_report(dumps, label, prediction, by=by, group=group)
    with writing(path):
        path.parent.make_directory()
        path.replace(page.encode(errors="backslashreplace"))
    print(f"wrote {output}")
