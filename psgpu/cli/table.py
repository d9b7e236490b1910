"""psgpu-table"""

from collections.abc import Iterator
from typing import Any

from psgpu.checkpoint.manifest import open_checkpoint
from psgpu.cli.command import Parser, run_command
from psgpu.config.paddle.descriptor import check_layouts, read_descriptor
from psgpu.config.sections import Service
from psgpu.errors import InputError
from psgpu.system.storage import locate


def main() -> None:
    run_command(_parser().dispatch)


def _parser() -> Parser:
    top = Parser(description="Look into, convert and maintain stored and served tables.")
    inspect, verify, shrink, export, imports, reshard = map(
        top.subcommand, (_inspect, _verify, _shrink, _export, _import, _reshard)
    )
    for command in (inspect, shrink):
        command.add_argument("checkpoint", nargs="?", default=None, metavar="CHECKPOINT", help="or give --servers")
        command.add_options(Service)
    for command in (verify, export):
        command.add_argument("checkpoint", metavar="CHECKPOINT")
    inspect.add_argument("--key", action="extend", nargs="+", type=int, help="show these keys' rows")
    inspect.add_argument("--json", action="store_true")
    shrink.add_argument("--dry-run", action="store_true", help="only count")
    shrink.add_argument("--fleet-desc", metavar="FILE", help="take the thresholds from here")
    shrink.add_argument("--output", metavar="CHECKPOINT", help="the new checkpoint")
    export.add_argument("--to", required=True, choices=["paddle", "parquet"])
    export.add_argument("--output", required=True, metavar="PATH")
    imports.add_argument("path", metavar="PATH", help="a saved model, or one table's directory")
    imports.add_argument("--fleet-desc", required=True, metavar="FILE")
    imports.add_argument("--output", required=True, metavar="CHECKPOINT")
    imports.add_argument("--skip-other-widths", action="store_true", help="leave out Dymf rows of another mf_dim")
    reshard.add_argument("directories", nargs="+", metavar="DIR", help="every shard's --data-dir")
    reshard.add_argument("--output", required=True, nargs="+", metavar="DIR", help="one for each new shard, in order")
    return top


def _service(checkpoint: str | None, options: dict[str, Any]) -> Service:
    service = Service(**options)
    if bool(checkpoint) == bool(service.servers):
        raise InputError("give either a CHECKPOINT or --servers")
    return service


def _inspect(checkpoint: str | None, key: list[int] | None = None, json: bool = False, **options: Any) -> None:
    """Count the keys by slot, score and age, or show single rows."""
    from psgpu.cli.printer import print_json, print_table
    from psgpu.client.pull_push import as_keys
    from psgpu.table.survey import AGE_RANGES, SCORE_RANGES, look_up, survey

    tables = _rows(checkpoint, _service(checkpoint, options))
    found = {
        str(table.id): look_up(table, rows, as_keys(key).tolist()) if key else survey(table, rows)
        for table, rows in tables
    }
    if json or key:
        return print_json({"tables": found})
    for number, table in found.items():
        share = table["keys_with_embedx"] / max(1, table["keys"])
        print(f"table {number}: {table['keys']:,} keys, {share:.1%} with embedx, {table['bytes']:,} bytes")
        header = [
            "slot",
            "keys",
            "embedx",
            f"score {SCORE_RANGES[0]}",
            *SCORE_RANGES[1:],
            f"days unseen {AGE_RANGES[0]}",
            *AGE_RANGES[1:],
        ]
        slots = (table["slots"] | {"all": table}).items()
        print_table(
            header,
            (
                [name, s["keys"], s["keys_with_embedx"], *s["score"].values(), *s["unseen_days"].values()]
                for name, s in slots
            ),
        )


def _rows(checkpoint: str | None, service: Service) -> Iterator[tuple[Any, Any]]:
    from psgpu.checkpoint.contents import rows_of
    from psgpu.client.connection import Shards
    from psgpu.client.credentials import Credentials
    from psgpu.client.row_transfer import scan_rows

    if checkpoint:
        stored = open_checkpoint(checkpoint).require("checkpoint", "base", "delta")
        yield from ((table, rows_of(stored, table)) for table in stored.descriptor().tables)
        return
    with Shards(service.servers, 60, Credentials.of(service)) as shards:
        for table in shards.descriptor().tables:
            yield table, (rows for shard in range(len(service.servers)) for rows in scan_rows(shards, shard, table.id))


def _verify(checkpoint: str) -> None:
    """Read every file, and compare it with its checksum."""
    stored = open_checkpoint(checkpoint)
    stored.verify()
    keys, size = sum(table.keys for table in stored.manifest.tables), sum(file.size for file in stored.manifest.files)
    print(f"{stored.directory}: a sound {stored.manifest.kind} of {keys:,} keys in {size:,} bytes")


def _shrink(
    checkpoint: str | None,
    dry_run: bool = False,
    fleet_desc: str | None = None,
    output: str | None = None,
    **options: Any,
) -> None:
    """Decay show and click, and delete stale keys: into a new checkpoint, or on the servers."""
    from psgpu.checkpoint.copies import shrink_checkpoint
    from psgpu.client.maintenance import Tables

    service = _service(checkpoint, options)
    if checkpoint:
        if dry_run == bool(output):
            raise InputError("give either --output, for the new checkpoint, or --dry-run")
        stored = open_checkpoint(checkpoint).require("checkpoint")
        descriptor = read_descriptor(fleet_desc) if fleet_desc else stored.descriptor()
        check_layouts(stored.descriptor(), descriptor, checkpoint, str(fleet_desc))
        check_layouts(descriptor, stored.descriptor(), str(fleet_desc), checkpoint)
        deleted = shrink_checkpoint(stored, descriptor, locate(output) if output else None)
    elif output or fleet_desc:
        raise InputError(
            "--output and --fleet-desc are for a checkpoint; servers shrink in place, by their own descriptor"
        )
    else:
        with Tables(**vars(service)) as tables:
            deleted = tables.shrink(dry_run)
    for table, count in deleted.items():
        print(f"table {table}: {'would delete' if dry_run else 'deleted'} {count:,} keys")


def _export(checkpoint: str, to: str, output: str) -> None:
    """Write the tables as Paddle's text, or as Parquet."""
    from psgpu.checkpoint.copies import appearing, export_parquet
    from psgpu.checkpoint.paddle_tables import export_tables

    stored = open_checkpoint(checkpoint).require("checkpoint", *(("base", "delta") if to == "parquet" else ()))
    with appearing(locate(output)) as place:
        (export_parquet if to == "parquet" else export_tables)(stored, place)
    print(f"wrote {sum(table.keys for table in stored.manifest.tables):,} keys to {output}")


def _import(path: str, fleet_desc: str, output: str, skip_other_widths: bool = False) -> None:
    """Make a checkpoint of Paddle's saved text tables."""
    from psgpu.checkpoint.copies import check_new
    from psgpu.checkpoint.paddle_tables import import_tables

    check_new(locate(output))
    imported = import_tables(locate(path), read_descriptor(fleet_desc), locate(output), skip_other_widths)
    print(f"wrote {sum(table.keys for table in imported.manifest.tables):,} keys to {output}")


def _reshard(directories: list[str], output: list[str]) -> None:
    """Copy stopped servers' data into directories for another number of shards."""
    from psgpu.server.reshard import reshard

    print(f"wrote {reshard(directories, output):,} keys into {len(output)} shards")


if __name__ == "__main__":
    main()
