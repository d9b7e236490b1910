"""psgpu-table

Each subcommand is a function, whose docstring is its help. It imports what it needs, so that --help is quick.
"""

import contextlib
import dataclasses
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from psgpu.checkpoint.manifest import open_checkpoint
from psgpu.checkpoint.unfinished import warn_of_unfinished_pass
from psgpu.cli.command import Parser
from psgpu.cli.printer import print_json, print_table
from psgpu.config.life_cycle import Shrinking
from psgpu.config.paddle.descriptor import check_same_layouts, read_descriptor
from psgpu.config.paddle.thresholds import with_thresholds
from psgpu.config.sections import Service
from psgpu.config.table_config import TableConfig
from psgpu.errors import InputError
from psgpu.system.storage import Local, locate

if TYPE_CHECKING:
    from psgpu.table.layout import StoredRows

_TIMEOUT_SECONDS = 60  # of one call to a server


def run() -> None:
    _parser().dispatch()


def _parser() -> Parser:
    top = Parser(description="Look into, convert and maintain stored and served tables.")

    inspect = top.subcommand(_inspect)
    _add_checkpoint_or_servers(inspect)
    inspect.add_argument("--key", action="extend", nargs="+", type=int, help="show these keys' rows")
    inspect.add_argument("--json", action="store_true")

    verify = top.subcommand(_verify)
    verify.add_argument("checkpoint", metavar="CHECKPOINT")

    shrink = top.subcommand(_shrink)
    _add_checkpoint_or_servers(shrink)
    shrink.add_argument("--dry-run", action="store_true", help="only count")
    shrink.add_argument("--fleet-desc", metavar="FILE", help="take the thresholds from here")
    shrink.add_options(Shrinking)
    shrink.add_argument("--output", metavar="CHECKPOINT", help="the new checkpoint")

    export = top.subcommand(_export)
    export.add_argument("checkpoint", metavar="CHECKPOINT")
    export.add_argument("--to", required=True, choices=["paddle", "parquet", "onnx"])
    export.add_argument("--output", required=True, metavar="PATH")
    export.add_argument("--model", metavar="FILE.py:Class", help="for onnx: where the model's class is now")

    imports = top.subcommand(_import)
    imports.add_argument("path", metavar="PATH", help="a saved model, or one table's directory")
    imports.add_argument("--fleet-desc", required=True, metavar="FILE")
    imports.add_argument("--output", required=True, metavar="CHECKPOINT")
    imports.add_argument("--skip-other-widths", action="store_true", help="leave out Dymf rows of another mf_dim")

    reshard = top.subcommand(_reshard)
    reshard.add_argument("directories", nargs="+", metavar="DIR", help="every shard's --data-dir")
    reshard.add_argument("--output", required=True, nargs="+", metavar="DIR", help="one for each new shard, in order")
    return top


def _add_checkpoint_or_servers(command: Parser) -> None:
    command.add_argument("checkpoint", nargs="?", default=None, metavar="CHECKPOINT", help="or give --servers")
    command.add_options(Service)


def _check_one_source(checkpoint: str | None, service: Service) -> None:
    if bool(checkpoint) == bool(service.servers):
        raise InputError("give either a CHECKPOINT or --servers")


def _inspect(checkpoint: str | None, key: list[int] | None = None, json: bool = False, **service_options: Any) -> None:
    """Count the keys by slot, score and age, or show single rows."""
    from psgpu.client.pull_push import as_keys
    from psgpu.table.survey import look_up, survey

    service = Service(**service_options)
    _check_one_source(checkpoint, service)
    tables = _stored_tables(checkpoint) if checkpoint else _served_tables(service)
    if key:
        print_json({"tables": {str(table.id): look_up(table, rows, as_keys(key).tolist()) for table, rows in tables}})
        return
    precision = open_checkpoint(checkpoint).serving_precision if checkpoint else None
    surveys = {str(table.id): survey(table, rows, precision) for table, rows in tables}
    if json:
        print_json({"tables": surveys})
        return
    for table_id, counts in surveys.items():
        _print_survey(table_id, counts)


def _stored_tables(checkpoint: str) -> Iterator[tuple[TableConfig, Iterable["StoredRows"]]]:
    from psgpu.checkpoint.contents import rows_of

    stored = open_checkpoint(checkpoint).require("checkpoint", "base", "delta")
    warn_of_unfinished_pass(stored)
    for table in stored.descriptor().tables:
        yield table, rows_of(stored, table)


def _served_tables(service: Service) -> Iterator[tuple[TableConfig, Iterable["StoredRows"]]]:
    """Each table's rows must be read before the next table is asked for."""
    from psgpu.client.credentials import Credentials
    from psgpu.client.row_transfer import scan_rows
    from psgpu.client.shards import Shards

    with Shards(service.servers, _TIMEOUT_SECONDS, Credentials.of(service)) as shards:
        for table in shards.descriptor().tables:
            yield table, (rows for shard in range(len(service.servers)) for rows in scan_rows(shards, shard, table.id))


def _print_survey(table_id: str, table: dict[str, Any]) -> None:
    from psgpu.table.survey import AGE_RANGES, SCORE_RANGES

    share = table["keys_with_embedx"] / max(1, table["keys"])
    print(f"table {table_id}: {table['keys']:,} keys, {share:.1%} with embedx, {table['bytes']:,} bytes")
    score_header = [f"score {SCORE_RANGES[0]}", *SCORE_RANGES[1:]]
    age_header = [f"days unseen {AGE_RANGES[0]}", *AGE_RANGES[1:]]
    slots = table["slots"] | {"all": table}
    rows = [
        [name, slot["keys"], slot["keys_with_embedx"], *slot["score"].values(), *slot["unseen_days"].values()]
        for name, slot in slots.items()
    ]
    print_table(["slot", "keys", "embedx", *score_header, *age_header], rows)


def _verify(checkpoint: str) -> None:
    """Read every file, and compare it with its checksum."""
    from psgpu.server.directory.data_directory import is_data_directory, verify

    root = locate(checkpoint)
    if isinstance(root, Local) and is_data_directory(root):
        print(f"{root}: a sound data directory of {verify(root)}")
        return
    stored = open_checkpoint(checkpoint)
    stored.verify()
    keys = sum(table.keys for table in stored.manifest.tables)
    size = sum(file.size for file in stored.manifest.files)
    print(f"{stored.directory}: a sound {stored.manifest.kind} of {keys:,} keys in {size:,} bytes")


def _shrink(
    checkpoint: str | None,
    dry_run: bool = False,
    fleet_desc: str | None = None,
    output: str | None = None,
    **options: Any,
) -> None:
    """Decay show and click, and delete stale keys: into a new checkpoint, or on the servers."""
    from psgpu.client.maintenance import Tables

    shrinking = Shrinking(**{field.name: options.pop(field.name, None) for field in dataclasses.fields(Shrinking)})
    service = Service(**options)
    _check_one_source(checkpoint, service)
    if checkpoint:
        if dry_run == bool(output):
            raise InputError("give either --output, for the new checkpoint, or --dry-run")
        deleted = _shrink_stored(checkpoint, fleet_desc, shrinking, output)
    else:
        if output or fleet_desc or shrinking.thresholds():
            raise InputError(
                "--output, --fleet-desc and thresholds are for a checkpoint; servers shrink in place, by their own"
            )
        with Tables(**vars(service)) as tables:
            deleted = tables.shrink(dry_run)
    for table, count in deleted.items():
        print(f"table {table}: {'would delete' if dry_run else 'deleted'} {count:,} keys")


def _shrink_stored(checkpoint: str, fleet_desc: str | None, shrinking: Shrinking, output: str | None) -> dict[int, int]:
    """Returns the number of deleted keys by table id. Without an output, it only counts."""
    from psgpu.checkpoint.copies import shrink_checkpoint

    stored = open_checkpoint(checkpoint).require("checkpoint")
    warn_of_unfinished_pass(stored)
    if fleet_desc:
        descriptor = read_descriptor(fleet_desc)
        check_same_layouts(stored.descriptor(), descriptor, checkpoint, fleet_desc)
    else:
        descriptor = stored.descriptor()
    return shrink_checkpoint(stored, with_thresholds(descriptor, shrinking), locate(output) if output else None)


def _export(checkpoint: str, to: str, output: str, model: str | None = None) -> None:
    """Write the tables as Paddle's text or as Parquet, or the dense model as ONNX and print its description."""
    if to == "onnx":
        _export_dense_model(checkpoint, output, model)
    elif model is not None:
        raise InputError(f"--model has no effect with --to {to}, which writes the tables alone")
    else:
        _export_tables(checkpoint, to, output)


def _export_dense_model(checkpoint: str, output: str, model: str | None) -> None:
    stored = open_checkpoint(checkpoint).require("checkpoint", "base", "delta")
    warn_of_unfinished_pass(stored)
    from psgpu.scoring.onnx_export import export_onnx  # it loads torch, which a wrong path need not wait for

    with contextlib.redirect_stdout(sys.stderr):  # a user's model may print
        description = export_onnx(stored, locate(output), model)
    print_json(description)


def _export_tables(checkpoint: str, to: str, output: str) -> None:
    from psgpu.checkpoint.copies import atomic_output, export_parquet
    from psgpu.checkpoint.paddle.paddle_tables import check_exportable, export_tables

    stored = open_checkpoint(checkpoint)
    warn_of_unfinished_pass(stored)
    if to == "parquet":
        stored.require("checkpoint", "base", "delta")
        with atomic_output(locate(output)) as place:
            export_parquet(stored, place)
    else:
        stored.require("checkpoint")
        check_exportable(stored)  # before the output's parent is made
        with atomic_output(locate(output)) as place:
            export_tables(stored, place)
    print(f"wrote {sum(table.keys for table in stored.manifest.tables):,} keys to {output}")


def _import(path: str, fleet_desc: str, output: str, skip_other_widths: bool = False) -> None:
    """Make a checkpoint of Paddle's saved text tables."""
    from psgpu.checkpoint.copies import check_new
    from psgpu.checkpoint.paddle.paddle_tables import import_tables

    check_new(locate(output))
    imported = import_tables(locate(path), read_descriptor(fleet_desc), locate(output), skip_other_widths)
    print(f"wrote {sum(table.keys for table in imported.manifest.tables):,} keys to {output}")


def _reshard(directories: list[str], output: list[str]) -> None:
    """Copy stopped servers' data into directories for another number of shards."""
    from psgpu.server.directory.reshard import reshard

    keys = reshard(directories, output)
    print(f"wrote {keys:,} keys into {len(output)} shards")
