"""What `psgpu-table inspect` prints, of stored or of served tables."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, cast

import numpy as np

from psgpu.checkpoint.contents import rows_of
from psgpu.checkpoint.manifest import open_checkpoint
from psgpu.checkpoint.model_record import stored_schema
from psgpu.checkpoint.unfinished import warn_of_unfinished_pass
from psgpu.cli.printer import print_json, print_table
from psgpu.client.credentials import Credentials
from psgpu.client.pull_push import as_keys
from psgpu.client.row_transfer import scan_rows
from psgpu.client.shards import Shards
from psgpu.config.sections import Service
from psgpu.config.table_config import RowPrecision, TableConfig
from psgpu.errors import counted
from psgpu.schema import Schema
from psgpu.table.layout import StoredRows
from psgpu.table.survey import AGE_RANGES, SCORE_RANGES, look_up, survey

_TIMEOUT_SECONDS = 60  # of one call to a server


class InspectedTable(NamedTuple):
    config: TableConfig
    rows: Iterable[StoredRows]  # they must be read before the next table is asked for
    serving_precision: RowPrecision | None  # of a publication's or a replica's rows
    slot_names: dict[int, str]  # by the number that rows record; empty where no schema is known


def stored_tables(checkpoint: str) -> Iterator[InspectedTable]:
    stored = open_checkpoint(checkpoint).require("checkpoint", "base", "delta")
    warn_of_unfinished_pass(stored)
    schema = stored_schema(stored.manifest.model) if stored.manifest.model else None
    for table in stored.descriptor().tables:
        names = slot_names(schema, table.id) if schema else {}
        yield InspectedTable(table, rows_of(stored, table), stored.serving_precision, names)


def served_tables(service: Service) -> Iterator[InspectedTable]:
    with Shards(service.servers, _TIMEOUT_SECONDS, Credentials.of(service)) as shards:
        for table in shards.descriptor().tables:
            rows = (batch for shard in range(len(service.servers)) for batch in scan_rows(shards, shard, table.id))
            precision = cast(RowPrecision | None, shards.table(table.id).serving_precision or None)
            yield InspectedTable(table, rows, precision, slot_names={})


def slot_names(schema: Schema, table: int) -> dict[int, str]:
    """Return the names of a table's features by their number. Those that rows cannot tell apart are joined."""
    numbers = schema.slot_numbers()
    names = defaultdict(list)
    for feature in schema.features:
        if feature.table == table:
            as_in_a_row = int(np.float32(numbers[feature.name]))
            names[as_in_a_row].append(feature.name)
    return {number: " or ".join(own) for number, own in names.items()}


def print_rows(tables: Iterable[InspectedTable], keys: list[int]) -> None:
    rows_by_table = {}
    for table in tables:
        rows = look_up(table.config, table.rows, as_keys(keys).tolist())
        for key, row in rows.items():
            if row and row["slot"] in table.slot_names:
                rows[key] = {"slot_name": table.slot_names[row["slot"]], **row}
        rows_by_table[str(table.config.id)] = rows
    print_json({"tables": rows_by_table})


def print_surveys(tables: Iterable[InspectedTable], as_json: bool) -> None:
    surveys = [(table, _named_survey(table)) for table in tables]
    if as_json:
        print_json({"tables": {str(table.config.id): counts for table, counts in surveys}})
        return
    for table, counts in surveys:
        _print_survey(table.config.id, counts, with_ages=table.serving_precision is None)  # publications store none


def _named_survey(table: InspectedTable) -> dict[str, Any]:
    counts = survey(table.config, table.rows, table.serving_precision)
    for number, slot in counts["slots"].items():
        if int(number) in table.slot_names:
            counts["slots"][number] = {"name": table.slot_names[int(number)], **slot}
    return counts


def _print_survey(table_id: int, table: dict[str, Any], with_ages: bool) -> None:
    share = table["keys_with_embedx"] / max(1, table["keys"])
    print(f"table {table_id}: {counted(table['keys'], 'key')}, {share:.1%} with embedx, {table['bytes']:,} bytes")
    header = ["slot", "keys", "embedx", f"score {SCORE_RANGES[0]}", *SCORE_RANGES[1:]]
    if with_ages:
        header += [f"days unseen {AGE_RANGES[0]}", *AGE_RANGES[1:]]
    slots = [(slot.get("name", number), slot) for number, slot in table["slots"].items()]
    rows = []
    for name, slot in [*slots, ("all", table)]:
        ages = slot["unseen_days"].values() if with_ages else ()
        rows.append([name, slot["keys"], slot["keys_with_embedx"], *slot["score"].values(), *ages])
    print_table(header, rows)
