"""Paddle's fleet descriptor, in the pslib and the_one_ps dialects, to table settings."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from google.protobuf import text_format

from psgpu.config.paddle.table_parameter import FLOAT32_MAX, RULE_CLASSES, VECTOR_ACCESSOR, read_table, settings_block
from psgpu.config.settings_text import other_fields, parse_message, read_text
from psgpu.config.table_config import DEFAULT_BOUNDS, TableConfig
from psgpu.errors import InputError
from psgpu.protos import fleet_pb2


@dataclass(frozen=True)
class Descriptor:
    tables: tuple[TableConfig, ...]  # the sparse ones, by rising id
    text: str  # a descriptor of those tables alone, safe to store and send: it has no password and no converter
    warning: str | None  # names every setting that has no effect
    ssd_classes: tuple[str, ...] = ()  # its table classes that keep rows on disk in Paddle

    def ssd_warning(self, options: str) -> str | None:
        """For a program whose rows stay in memory, as these `options` were not given."""
        if not self.ssd_classes:
            return None
        return f"table_class {self.ssd_classes[0]} alone leaves the rows in memory. {options} keeps them on disk."


def read_descriptor(path: str) -> Descriptor:
    return parse_descriptor(read_text(path), path)


def parse_descriptor(text: str, source: str) -> Descriptor:
    """`source` names the text in messages."""
    root = fleet_pb2.PSParameter()
    parse_message(text, root, source)
    unused = _unused_outside_tables(root)
    slots_by_table = _slots_by_table(root)

    tables = []
    kept = fleet_pb2.PSParameter()
    for table in _distinct_tables(root, source):
        table_id = table.table_id
        if not _is_sparse(table):
            kind = "dense table" if "Dense" in table.table_class else "table"
            unused.append(f"{kind} {table_id} ({table.table_class or fleet_pb2.TableType.Name(table.type)})")
            continue
        config, unused_in_table = read_table(table, f"{source}: table {table_id}")
        if unused_in_table:
            unused.append(f"table {table_id}'s {', '.join(unused_in_table)}")
        slots = slots_by_table.pop(table_id, ())
        tables.append(replace(config, slots=slots))
        _copy_table(table, slots, into=kept)
    if not tables:
        raise InputError(f"{source}: no sparse table under server_param.downpour_server_param")

    unused += [f"the slot_key list of absent table {table_id}" for table_id in slots_by_table]
    warning = f"{source}: psgpu does not use: {'; '.join(dict.fromkeys(unused))}" if unused else None
    classes = [table.table_class for table in kept.server_param.downpour_server_param.downpour_table_param]
    return Descriptor(
        tables=tuple(tables),
        text=text_format.MessageToString(kept),
        warning=warning,
        ssd_classes=tuple(name for name in classes if "SSD" in name),
    )


def plain_descriptor(
    dim: int,
    rule: str,
    rate: float | None,
    vector: bool = False,
    spread: float = 0.01,
    l1: float | None = None,
    other_dims: Collection[int] = (),
) -> Descriptor:
    """A descriptor of one table whose keys get their embedx at once. A `vector` table has no embed_w and no score.

    `rate` is the learning rate, or None for Paddle's default, and `spread` is the initial_range. Only ftrl has an `l1`.
    For each of the `other_dims` there is one more such table, from the narrowest to the widest.
    """
    if l1 and rule != "ftrl":
        raise InputError(f"--sparse-l1 is a setting of --sparse-optimizer ftrl, and the rule is {rule}")
    root = fleet_pb2.PSParameter()
    tables = root.server_param.downpour_server_param.downpour_table_param
    accessor = tables.add(table_id=0, shard_num=16).accessor
    accessor.embedx_dim = dim

    def set_rule(choice: fleet_pb2.SparseCommonSGDRuleParameter, name: str, bounds: tuple[float, float]) -> None:
        choice.name = name
        settings = getattr(choice, settings_block(rule))
        settings.learning_rate = settings.learning_rate if rate is None else rate  # the text states a default too
        settings.initial_range = spread
        settings.weight_bounds.extend(bounds)
        if l1:
            settings.l1 = l1

    if vector:
        accessor.accessor_class = VECTOR_ACCESSOR
        set_rule(accessor.sparse_commonsgd_param, rule, (-FLOAT32_MAX, FLOAT32_MAX))
    else:
        accessor.accessor_class = "CtrCommonAccessor"
        accessor.embedx_threshold = 0
        name = RULE_CLASSES.get(rule, rule)
        set_rule(accessor.embed_sgd_param, name, DEFAULT_BOUNDS)
        set_rule(accessor.embedx_sgd_param, name, DEFAULT_BOUNDS)
    for table_id, other_dim in enumerate(sorted(set(other_dims) - {dim}), start=1):
        tables.add(table_id=table_id, shard_num=16, accessor=accessor).accessor.embedx_dim = other_dim
    return parse_descriptor(text_format.MessageToString(root), "the table")


def check_layouts(ours: Descriptor, theirs: Descriptor, our_name: str, their_name: str) -> None:
    """Raise if `ours` has a table that `theirs` lacks, or has with rows of another layout."""
    their_tables = {table.id: table for table in theirs.tables}
    for table in ours.tables:
        if table.id not in their_tables:
            raise InputError(f"{our_name} has sparse table {table.id}, and {their_name} does not")
        difference = table.layout_difference(their_tables[table.id])
        if difference:
            raise InputError(f"table {table.id} of {our_name}: {difference} as in {their_name}")


def check_same_layouts(ours: Descriptor, theirs: Descriptor, our_name: str, their_name: str) -> None:
    """Like `check_layouts`, but neither may have a table that the other lacks."""
    check_layouts(ours, theirs, our_name, their_name)
    check_layouts(theirs, ours, their_name, our_name)


def _distinct_tables(root: fleet_pb2.PSParameter, source: str) -> list[fleet_pb2.TableParameter]:
    """The servers' tables by rising id. A table may be listed twice, if both entries are equal."""
    tables: dict[int, fleet_pb2.TableParameter] = {}
    for table in root.server_param.downpour_server_param.downpour_table_param:
        if table.table_id not in tables:
            tables[table.table_id] = table
        elif tables[table.table_id] != table:
            raise InputError(f"{source}: two different tables have table_id {table.table_id}")
    return [tables[table_id] for table_id in sorted(tables)]


def _is_sparse(table: fleet_pb2.TableParameter) -> bool:
    if table.HasField("type"):
        return table.type == fleet_pb2.PS_SPARSE_TABLE
    return not any(word in table.table_class for word in ("Dense", "Barrier", "Graph", "Tensor"))


def _slots_by_table(root: fleet_pb2.PSParameter) -> dict[int, tuple[str, ...]]:
    """The slots that trainer_param gives to each table id, each once and in order."""
    listed: dict[int, list[str]] = {}
    for trainer in root.trainer_param:
        for table in trainer.sparse_table:
            listed.setdefault(table.table_id, []).extend(table.slot_key)
    return {table_id: tuple(dict.fromkeys(slots)) for table_id, slots in listed.items()}


def _unused_outside_tables(root: fleet_pb2.PSParameter) -> list[str]:
    server = root.server_param.downpour_server_param
    unused = [
        *other_fields(root, "server_param", "worker_param", "trainer_param"),
        *other_fields(server, "downpour_table_param"),
    ]
    # Paddle repeats the servers' tables under worker_param, which says nothing new.
    worker_tables = root.worker_param.downpour_worker_param.downpour_table_param
    if any(table not in server.downpour_table_param for table in worker_tables):
        unused.append("worker_param")
    for trainer in root.trainer_param:
        names = list(other_fields(trainer, "sparse_table"))
        for table in trainer.sparse_table:
            names += other_fields(table, "table_id", "slot_key")
        if names:
            unused.append(f"trainer_param's {', '.join(dict.fromkeys(names))}")
    return unused


def _copy_table(table: fleet_pb2.TableParameter, slots: tuple[str, ...], into: fleet_pb2.PSParameter) -> None:
    """Copy a table and its slots, without the converters, which are shell commands."""
    copy = into.server_param.downpour_server_param.downpour_table_param.add()
    copy.CopyFrom(table)
    copy.accessor.ClearField("table_accessor_save_param")
    if slots:
        into.trainer_param.add().sparse_table.add(table_id=table.table_id, slot_key=slots)
