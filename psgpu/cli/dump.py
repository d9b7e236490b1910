"""psgpu-dump"""

from typing import Any

from psgpu.cli.command import Parser, run_command
from psgpu.errors import InputError, warn
from psgpu.system.machine import keep_freed_memory
from psgpu.system.storage import locate, reading, writing


def main() -> None:
    keep_freed_memory()
    run_command(_parser().dispatch)


def _parser() -> Parser:
    top = Parser(description="Analyse the dumps of psgpu and of Paddle. A PATH is a file, a directory or a glob.")
    metrics, diff, fields, params, convert, report = map(
        top.subcommand, (_metrics, _diff, _fields, _params, _convert, _report)
    )
    for command in (metrics, fields, params, convert):
        command.add_argument("paths", nargs="+", metavar="PATH")
    for command in (diff, report):
        command.add_argument("a", metavar="A")
        command.add_argument("b", metavar="B", nargs="?" if command is report else None, default=None)
    for command in (metrics, diff, report):
        command.add_argument("--label", default="label", metavar="FIELD", help="(default: label)")
        command.add_argument("--prediction", default="prediction", metavar="FIELD", help="(default: prediction)")
        command.add_argument("--by", default=None, metavar="FIELD", help="also for each of its values; may be content")
    for command in (metrics, report):
        command.add_argument("--group", default=None, metavar="FIELD", help="add GAUC over its values, such as users")
    for command in (metrics, fields, params, convert, report):
        command.add_argument(
            "--names", default=[], type=lambda text: text.split(","), metavar="A,B", help="fields of a values-only dump"
        )
    for command in (metrics, diff, fields, params):
        command.add_argument("--json", action="store_true")
    for command in (convert, report):
        command.add_argument("--output", required=True, metavar="FILE")
    convert.add_argument("--to", choices=["parquet", "csv"], help="(default: by the output's name)")
    diff.add_argument("--tolerance", type=float, metavar="X", help="largest difference that is none (default: 1e-6)")
    diff.add_argument("--top", type=int, metavar="N", help="segments, instances and ids to list (default: 10)")
    return top


def _metrics(paths: list[str], names: list[str], json: bool = False, **fields: Any) -> None:
    """Exact AUC, logloss and the others: in all, by group and by segment."""
    from psgpu.analysis.quality import assess
    from psgpu.analysis.scores import read_scores
    from psgpu.cli.printer import print_json, print_pairs, print_table
    from psgpu.dump.dump_reader import Dump

    result = assess(read_scores(Dump(paths, names), **fields))
    if result["auc"] is None:
        warn(f"one class only: {'every' if result['clicks'] else 'no'} instance has a click, so AUC is undefined")
    elif result.get("gauc", 0) is None:
        warn("no group has both classes, so GAUC is undefined")
    if json:
        return print_json(result)
    print_pairs(result)
    if segments := result.get("segments"):
        print()
        print_table(list(segments[0]), (list(segment.values()) for segment in segments))


def _diff(a: str, b: str, json: bool = False, tolerance: float = 1e-6, top: int = 10, **fields: Any) -> None:
    """What changed from run A to run B, instance by instance."""
    from psgpu.analysis.comparison import compare
    from psgpu.cli.printer import print_json, print_table
    from psgpu.dump.dump_reader import Dump

    if not (0 <= tolerance < float("inf") and top >= 0):
        raise InputError("--tolerance and --top must be finite and at least 0")
    diff = compare((Dump(a), Dump(b)), tolerance=tolerance, top=top, **fields)
    if diff["auc"] is None:
        warn("the joined instances have one class only, so AUC is undefined")
    if json:
        return print_json(diff)

    def change(found: Any) -> list[Any]:
        return [found["a"], found["b"], found["change"], *(found["interval"] or [None] * 2)] if found else [None] * 5

    odd = [[name, found["count"], " ".join(found["examples"])] for name, found in diff["ids"].items() if found["count"]]
    different = [[name, *field.values()] for name, field in diff["fields"].items() if field["different"]]
    segments = [[s["segment"], s["samples"], change(s["auc"])[2], *change(s["logloss"])[2:]] for s in diff["segments"]]
    print(f"{diff['samples']:,} joined instances" + ("" if odd or different else ": no change"))
    for header, rows in (
        (
            ["metric", "A", "B", "change", "95% from", "to"],
            [[name, *change(diff[name])] for name in ("auc", "logloss")],
        ),
        (["ids left out", "count", "examples"], odd),
        (["segment", "samples", "auc change", "logloss change", "95% from", "to"], segments),
        (["moved most", "label", "A", "B"], [list(instance.values()) for instance in diff["instances"]]),
        (["field", "instances that differ", "largest difference", "example"], different),
    ):
        if rows:
            print()
            print_table(header, rows)
    if different:
        print(f"\nfirst field that differs: {diff['first_different_field']}")
    if diff["fields_in_one_run"]:
        print(f"\nfields in one run only: {', '.join(diff['fields_in_one_run'])}")


def _fields(paths: list[str], names: list[str], json: bool = False) -> None:
    """Each field's distribution, NaN, dead units and empty slots."""
    from psgpu.analysis.profiles import profile_fields
    from psgpu.cli.printer import print_json, print_table
    from psgpu.dump.dump_reader import Dump

    if not (fields := profile_fields(Dump(paths, names))):
        raise InputError(f"{' '.join(paths)} has no instances")
    if json:
        return print_json({"fields": fields})
    counts, numbers = ["kind", "instances", "empty", "nan", "inf"], ["mean", "std", "min", "p1", "p50", "p99", "max"]
    rows = (
        [name, "-".join(map(str, dict.fromkeys(f["width"]))), *map(f.get, counts), len(f["dead_units"])]
        + ["" if f["kind"] == "keys" else f[number] for number in numbers]
        for name, f in fields.items()
    )
    print_table(["field", "width", *counts, "dead units", *numbers], rows)


def _params(paths: list[str], names: list[str], json: bool = False) -> None:
    """Each parameter's norm, and its drift over the batches."""
    from psgpu.analysis.profiles import profile_parameters
    from psgpu.cli.printer import print_json, print_table
    from psgpu.dump.dump_reader import Dump

    if not (series := profile_parameters(Dump(paths, names))):
        raise InputError(f"{' '.join(paths)} has no parameter lines. psgpu-train writes them with --dump-param.")
    if json:
        return print_json({"params": series})
    rows = (
        [
            name,
            own[0]["size"],
            len(own),
            own[0]["norm"],
            own[-1]["norm"],
            own[-1]["drift"],
            next((p["batch"] for p in own if p["not_finite"]), "none"),
        ]
        for name, own in series.items()
    )
    print_table(["parameter", "size", "batches", "first norm", "last norm", "drift", "first batch with NaN"], rows)


def _convert(paths: list[str], names: list[str], output: str, to: str | None = None) -> None:
    """Write the instances as one Parquet or CSV file."""
    from psgpu.dump.arrow_tables import convert
    from psgpu.dump.dump_reader import Dump

    if (kind := to or locate(output).name.rpartition(".")[2].lower()) not in ("parquet", "csv"):
        raise InputError(f"--output {output} ends in neither .parquet nor .csv; give --to")
    print(f"wrote {convert(Dump(paths, names), locate(output), kind):,} instances to {output}")


def _report(a: str, b: str | None, names: list[str], output: str, **fields: Any) -> None:
    """One HTML page of metrics, curves, worst segments and parameter drift, for one run or two."""
    from psgpu.analysis.report import is_report, make_report
    from psgpu.dump.dump_reader import Dump

    dumps, path = [Dump(path, names) for path in (a, b) if path], locate(output)
    with reading(path):
        if path.kind and not is_report(path):
            raise InputError(f"{output} exists already, and is not a report; choose another --output")
    page = make_report(dumps, **fields)
    with writing(path):
        path.parent.make_directory()
        path.replace(page.encode(errors="backslashreplace"))
    print(f"wrote {output}")


if __name__ == "__main__":
    main()
