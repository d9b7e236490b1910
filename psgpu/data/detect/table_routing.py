"""Which table holds each feature's rows."""

from collections.abc import Sequence
from dataclasses import replace

from psgpu.config.job import JobOptions
from psgpu.config.table_config import TableConfig
from psgpu.data.detect.names import Names
from psgpu.errors import InputError
from psgpu.schema import CVM_COLUMNS, Feature, TableSchema


def route_features(
    config: JobOptions, features: Sequence[Feature], tables: Sequence[TableConfig]
) -> tuple[Feature, ...]:
    """Return the features with their tables.

    That is the one from --table-slots or --slot-dim, or else the first that lists the feature in the descriptor, or
    else that of the feature whose keys it shares, or else the first.
    """
    chosen = _chosen_tables(config, [feature.name for feature in features], tables)
    routed = []
    for feature in features:
        of_key_space = chosen.get(feature.key_space, tables[0].id)
        own = chosen.get(feature.name, of_key_space)
        if own != of_key_space:
            dims = {table.id: table.embedx_dim for table in tables}
            raise InputError(
                f'--share: "{feature.name}" is in table {own} (embedx_dim {dims[own]}) and "{feature.shares}" in table '
                f"{of_key_space} (embedx_dim {dims[of_key_space]}). Features that share keys must be in one table."
            )
        routed.append(replace(feature, table=own))
    return tuple(routed)


def table_schema(table: TableConfig, features: Sequence[Feature], use_cvm: bool) -> TableSchema:
    first_weight = CVM_COLUMNS if use_cvm else 0
    return TableSchema(
        id=table.id,
        slots=tuple(feature.name for feature in features if feature.table == table.id and not feature.length),
        width=first_weight + table.width,
        embed_w=first_weight if table.embed else None,
        embedx=first_weight + 1 if table.embed else first_weight,
    )


def _chosen_tables(config: JobOptions, sparse: Sequence[str], tables: Sequence[TableConfig]) -> dict[str, int]:
    """Return the table ids of those slots for which the descriptor or an option names one."""
    chosen: dict[str, int] = {}
    for table in tables:
        for name in table.slots:
            chosen.setdefault(name, table.id)
    names = Names.of(sparse)
    ids = [str(table.id) for table in tables]
    for table_id, given in config.table_slots.items():
        if str(table_id) not in ids:
            raise InputError(f"--table-slots: no sparse table {table_id}; the descriptor has {', '.join(ids)}")
        patterns = [str(item) for item in given] if isinstance(given, list | tuple) else str(given).split(",")
        for name in names.select("--table-slots", patterns, sparse):
            chosen[name] = int(table_id)
    table_of_dim = {table.embedx_dim: table.id for table in tables}
    for pattern, dim in config.slot_dim.items():
        if dim not in table_of_dim:
            raise InputError(f'--slot-dim: the descriptor has no table of embedx_dim {dim} for "{pattern}"')
        for name in names.select("--slot-dim", [pattern], sparse):
            chosen[name] = table_of_dim[dim]
    return chosen
