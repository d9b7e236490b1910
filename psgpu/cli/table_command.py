"""psgpu-table

Each subcommand is a function, whose docstring is its help. It imports what it needs, so that --help is quick.
"""

import argparse
import contextlib
import dataclasses
import sys
from typing import Any

from psgpu.checkpoint.manifest import open_checkpoint
from psgpu.checkpoint.unfinished import warn_of_unfinished_pass
from psgpu.cli.command import Parser
from psgpu.cli.help_layout import HelpPage
from psgpu.cli.help_texts import TRAIN
from psgpu.cli.printer import print_json
from psgpu.config.life_cycle import Shrinking
from psgpu.config.paddle.descriptor import check_same_layouts, read_descriptor
from psgpu.config.paddle.thresholds import with_thresholds
from psgpu.config.sections import Service
from psgpu.errors import InputError, counted
from psgpu.system.storage import Local, locate

_PAGE = HelpPage(
    usage="COMMAND",
    summary="Look into, check, convert and clean up embedding tables: those that a job has saved, or a server's.",
    examples=(
        "psgpu-table inspect out",
        "psgpu-table export out --to parquet --output embeddings.parquet",
        "psgpu-table shrink out --delete-threshold 2 --dry-run",
    ),
    terms={
        **{term: TRAIN.terms[term] for term in ("key", "row", "table", "score", "dense model", "publication")},
        "slot": "a column of the data, such as city",
        "embedx, embed_w": "a row's embedding vector, and the single weight beside it",
        "show, click": "how often a key has occurred in training, and how often with the label 1",
    },
    groups={},
)
_SAVED = "a training job's --output, or one numbered checkpoint"
_SAVED_OR_PUBLISHED = f"{_SAVED} or publication"


def run() -> None:
    _parser().dispatch()


def _parser() -> Parser:
    top = Parser(
        description=_PAGE.description(with_terms=True),
        epilog="COMMAND --help lists a command's options.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )

    inspect = top.subcommand(_inspect)
    _add_checkpoint_or_servers(inspect, _SAVED_OR_PUBLISHED)
    inspect.add_argument(
        "--key",
        action="extend",
        nargs="+",
        type=int,
        help="print these keys' weights and counts as JSON. psgpu.hash_keys gives the key of a value",
    )
    inspect.add_argument("--json", action="store_true", help="print the counts as JSON")

    verify = top.subcommand(_verify)
    verify.add_argument("checkpoint", metavar="CHECKPOINT", help=f"{_SAVED_OR_PUBLISHED}, or a server's --data-dir")

    shrink = top.subcommand(_shrink)
    _add_checkpoint_or_servers(shrink, _SAVED)
    shrink.add_argument("--output", metavar="CHECKPOINT", help="a new directory for the result")
    shrink.add_argument("--dry-run", action="store_true", help="only count the keys that would be deleted")
    shrink.add_argument("--fleet-desc", metavar="FILE", help="take the thresholds from this file of Paddle's settings")
    shrink.add_options("Deleting rare and old keys", Shrinking)

    export = top.subcommand(_export)
    export.add_argument("checkpoint", metavar="CHECKPOINT", help=_SAVED_OR_PUBLISHED)
    export.add_argument(
        "--to",
        required=True,
        choices=["paddle", "parquet", "onnx"],
        help="parquet: each key with its weights and counts. paddle: the tables as Paddle saves them, from a "
        "checkpoint. onnx: the nn.Module without the tables; its inputs and outputs are printed",
    )
    export.add_argument("--output", required=True, metavar="PATH", help="the new file or directory")
    export.add_argument(
        "--model", metavar="FILE.py:Class", help="for onnx: where the model's class is now, if it has moved"
    )

    imports = top.subcommand(_import)
    imports.add_argument("path", metavar="PATH", help="a model that Paddle has saved, or one table's directory in it")
    imports.add_argument(
        "--fleet-desc", required=True, metavar="FILE", help="Paddle's file of the settings that it was trained with"
    )
    imports.add_argument("--output", required=True, metavar="CHECKPOINT", help="a new directory for the result")
    imports.add_argument(
        "--skip-other-widths",
        action="store_true",
        help="where Paddle's rows differ in width (Dymf), leave out those whose mf_dim is not the table's",
    )

    reshard = top.subcommand(_reshard)
    reshard.add_argument("directories", nargs="+", metavar="DIR", help="the --data-dir of every present server")
    reshard.add_argument(
        "--output", required=True, nargs="+", metavar="DIR", help="one for each new server, in the order of --shard"
    )
    return top


def _add_checkpoint_or_servers(command: Parser, what: str) -> None:
    command.add_argument("checkpoint", nargs="?", default=None, metavar="CHECKPOINT", help=f"{what}; or give --servers")
    command.add_options("Using servers that are running", Service)


def _check_one_source(checkpoint: str | None, service: Service) -> None:
    if bool(checkpoint) == bool(service.servers):
        raise InputError("give either a CHECKPOINT or --servers")


def _inspect(checkpoint: str | None, key: list[int] | None = None, json: bool = False, **service_options: Any) -> None:
    """Count each feature's embeddings, by how much and how lately they were trained, or print single ones."""
    service = Service(**service_options)
    _check_one_source(checkpoint, service)
    from psgpu.cli.table_inspection import print_rows, print_surveys, served_tables, stored_tables

    tables = stored_tables(checkpoint) if checkpoint else served_tables(service)
    if key:
        print_rows(tables, key)
    else:
        print_surveys(tables, json)


def _verify(checkpoint: str) -> None:
    """Check that no file is damaged: read each, and compare it with its checksum."""
    from psgpu.server.directory.data_directory import is_data_directory, verify

    root = locate(checkpoint)
    if isinstance(root, Local) and is_data_directory(root):
        print(f"{root}: a sound data directory of {verify(root)}")
        return
    stored = open_checkpoint(checkpoint)
    stored.verify()
    keys = sum(table.keys for table in stored.manifest.tables)
    size = sum(file.size for file in stored.manifest.files)
    print(f"{stored.directory}: a sound {stored.manifest.kind} of {counted(keys, 'key')} in {size:,} bytes")


def _shrink(
    checkpoint: str | None,
    dry_run: bool = False,
    fleet_desc: str | None = None,
    output: str | None = None,
    **options: Any,
) -> None:
    """Delete rare and stale keys, and decay the others' counts: into a new checkpoint, or on the servers."""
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
        print(f"table {table}: {'would delete' if dry_run else 'deleted'} {counted(count, 'key')}")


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
    """Write the embeddings as Parquet or as Paddle's text, or the dense model as ONNX."""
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
    print(f"wrote {counted(sum(table.keys for table in stored.manifest.tables), 'key')} to {output}")


def _import(path: str, fleet_desc: str, output: str, skip_other_widths: bool = False) -> None:
    """Make a checkpoint of the tables that PaddlePaddle has saved as text."""
    from psgpu.checkpoint.copies import check_new
    from psgpu.checkpoint.paddle.paddle_tables import import_tables

    check_new(locate(output))
    imported = import_tables(locate(path), read_descriptor(fleet_desc), locate(output), skip_other_widths)
    print(f"wrote {counted(sum(table.keys for table in imported.manifest.tables), 'key')} to {output}")


def _reshard(directories: list[str], output: list[str]) -> None:
    """Divide the tables of stopped servers among another number of servers."""
    from psgpu.server.directory.reshard import reshard

    keys = reshard(directories, output)
    print(f"wrote {counted(keys, 'key')} into {counted(len(output), 'shard')}")
