"""Paddle's fleet descriptor, in the pslib and the_one_ps dialects, to table settings."""

import math
from dataclasses import dataclass, replace
from typing import Any

from google.protobuf import text_format

from psgpu.config.settings_text import other_fields, parse_message, read_text
from psgpu.config.table_config import MAX_EMBEDX_DIM, RULES, Rule, TableConfig
from psgpu.errors import InputError, nearest
from psgpu.protos import fleet_pb2

_ONE_RULE = ("DownpourFeatureValueAccessor", "DownpourCtrAccessor", "DownpourCtrDoubleAccessor")
_VECTOR = "DownpourSparseValueAccessor"
ACCESSORS = (
    *_ONE_RULE,
    _VECTOR,
    "DownpourUnitAccessor",
    "DownpourDoubleUnitAccessor",
    "DownpourCtrDymfAccessor",
    "DownpourCtrDoubleDymfAccessor",
    "CtrCommonAccessor",
    "CtrDoubleAccessor",
    "CtrDymfAccessor",
    "SparseAccessor",
)
_RULE_NAMES = {
    **{name: name for name in RULES},
    "SparseNaiveSGDRule": "naive",
    "SparseAdaGradSGDRule": "adagrad",
    "StdAdaGradSGDRule": "std_adagrad",
    "SparseAdaGradV2SGDRule": "adagrad_v2",
    "SparseAdamSGDRule": "adam",
    "SparseSharedAdamSGDRule": "shared_adam",
}
_SCORE_FIELDS = ("nonclk_coeff", "click_coeff", "show_scale", "zero_init")
_THRESHOLDS = ("delete_threshold", "delete_after_unseen_days", "base_threshold", "delta_threshold", "delta_keep_days")
_FLOAT32_MAX = 3.4028234e38


@dataclass(frozen=True)
class Descriptor:
    tables: tuple[TableConfig, ...]  # the sparse ones, by rising id
    text: str  # those tables alone: no password, no converter
    warning: str | None  # names every setting that has no effect


def read_descriptor(path: str) -> Descriptor:
    return parse_descriptor(read_text(path), path)


def parse_descriptor(text: str, source: str) -> Descriptor:
    root = fleet_pb2.PSParameter()
    parse_message(text, root, source)
    server = root.server_param.downpour_server_param
    unused = [*other_fields(root, "server_param", "worker_param", "trainer_param")]
    unused += other_fields(server, "downpour_table_param")
    repeated = root.worker_param.downpour_worker_param.downpour_table_param
    if any(table not in server.downpour_table_param for table in repeated):
        unused.append("worker_param")
    routes = _routes(root, unused)

    listed: dict[int, Any] = {}
    for table in server.downpour_table_param:
        if listed.setdefault(table.table_id, table) != table:
            raise InputError(f"{source}: two different tables have table_id {table.table_id}")

    tables, clean = [], fleet_pb2.PSParameter()
    for number, table in sorted(listed.items()):
        if not _is_sparse(table):
            kind = "dense table" if "Dense" in table.table_class else "table"
            unused.append(f"{kind} {number} ({table.table_class or fleet_pb2.TableType.Name(table.type)})")
            continue
        reader = _TableReader(table, f"{source}: table {number}")
        tables.append(replace(reader.config(), slots=routes.pop(number, ()), shard_num=table.shard_num))
        unused += [f"table {number}'s {', '.join(reader.unused)}"] if reader.unused else []
        kept = clean.server_param.downpour_server_param.downpour_table_param.add()
        kept.CopyFrom(table)
        kept.accessor.ClearField("table_accessor_save_param")
        if tables[-1].slots:
            clean.trainer_param.add().sparse_table.add(table_id=number, slot_key=tables[-1].slots)
    if not tables:
        raise InputError(f"{source}: no sparse table under server_param.downpour_server_param")
    unused += [f"the slot_key list of absent table {number}" for number in routes]
    warning = f"{source}: psgpu does not use: {'; '.join(dict.fromkeys(unused))}" if unused else None
    return Descriptor(tuple(tables), text_format.MessageToString(clean), warning)


def plain_descriptor(dim: int, rule: str, rate: float | None, vector: bool = False, spread: float = 0.01) -> Descriptor:
    """One table whose keys get their embedx at once. A `vector` table has no embed_w and no score."""
    root = fleet_pb2.PSParameter()
    table = root.server_param.downpour_server_param.downpour_table_param.add(table_id=0, shard_num=16)
    accessor = table.accessor
    accessor.accessor_class, accessor.embedx_dim = _VECTOR if vector else "CtrCommonAccessor", dim
    if not vector:
        accessor.embedx_threshold = 0
    for choice in (
        [accessor.sparse_commonsgd_param] if vector else [accessor.embed_sgd_param, accessor.embedx_sgd_param]
    ):
        choice.name = rule if vector else next(name for name, ours in reversed(_RULE_NAMES.items()) if ours == rule)
        block = getattr(choice, _block_of(rule))
        block.learning_rate, block.initial_range = block.learning_rate if rate is None else rate, spread
        block.weight_bounds.extend([-_FLOAT32_MAX, _FLOAT32_MAX] if vector else [-10, 10])
    return parse_descriptor(text_format.MessageToString(root), "the table")


def _block_of(rule: str) -> str:
    return next((block for block in ("adagrad", "adam") if block in rule), "naive")


def check_layouts(ours: Descriptor, theirs: Descriptor, our_name: str, their_name: str) -> None:
    """Refuse a descriptor with a table that the other one lacks, or lays out otherwise."""
    held = {table.id: table for table in theirs.tables}
    for table in ours.tables:
        if table.id not in held:
            raise InputError(f"{our_name} has sparse table {table.id}, and {their_name} does not")
        if difference := table.layout_difference(held[table.id]):
            raise InputError(f"table {table.id} of {our_name}: {difference} as in {their_name}")


def _is_sparse(table: Any) -> bool:
    if table.HasField("type"):
        return bool(table.type == fleet_pb2.PS_SPARSE_TABLE)
    return not any(word in table.table_class for word in ("Dense", "Barrier", "Graph", "Tensor"))


def _routes(root: Any, unused: list[str]) -> dict[int, tuple[str, ...]]:
    routes: dict[int, tuple[str, ...]] = {}
    for trainer in root.trainer_param:
        others = [*other_fields(trainer, "sparse_table")]
        for table in trainer.sparse_table:
            routes[table.table_id] = tuple(dict.fromkeys((*routes.get(table.table_id, ()), *table.slot_key)))
            others += other_fields(table, "table_id", "slot_key")
        unused += [f"trainer_param's {', '.join(dict.fromkeys(others))}"] if others else []
    return routes


class _TableReader:
    """Reads one sparse table and notes the settings that it passes over."""

    def __init__(self, table: Any, place: str) -> None:
        self.table, self.place = table, place
        self.unused = [*other_fields(table, "table_id", "table_class", "type", "accessor", "shard_num")]
        self.read = [
            "accessor_class",
            "fea_dim",
            "embedx_dim",
            "table_accessor_save_param",
            "graph_sgd_param",
        ]

    def config(self) -> TableConfig:
        accessor = self.table.accessor
        name = accessor.accessor_class
        if name not in ACCESSORS:
            raise InputError(
                f'{self.place}: accessor_class "{name}" is not supported for a sparse table. '
                f"Known: {', '.join(ACCESSORS)}."
            )
        least = int(name == _VECTOR)
        if not least <= accessor.embedx_dim <= MAX_EMBEDX_DIM:
            raise InputError(
                f"{self.place}: embedx_dim is {accessor.embedx_dim}; it must be from {least} to {MAX_EMBEDX_DIM}"
            )
        config = TableConfig(self.table.table_id, name, accessor.embedx_dim, *self._rules(name))
        if name != _VECTOR:
            config = self._with_score(config)

        if "SSD" in self.table.table_class or "Geo" in self.table.table_class:
            self.unused.append(f"table_class {self.table.table_class} (rows stay in memory)")
        if any(save.converter or save.deconverter for save in accessor.table_accessor_save_param):
            self.unused.append("converters (never run)")
        rates = [rule.learning_rate for rule in (config.embed, config.embedx) if rule]
        graph_rate = accessor.graph_sgd_param.feature_learning_rate
        if accessor.HasField("graph_sgd_param") and any(not math.isclose(r, graph_rate, rel_tol=1e-6) for r in rates):
            self.unused.append("feature_learning_rate (each part's learning_rate applies)")
        self.unused += other_fields(accessor, *self.read)
        return config

    def _block(self, field: str) -> Any:
        self.read.append(field)
        return getattr(self.table.accessor, field)

    def _with_score(self, config: TableConfig) -> TableConfig:
        field = "downpour_accessor_param" if config.accessor.startswith("Downpour") else "ctr_accessor_param"
        block = self._block(field)
        self.unused += other_fields(block, *_SCORE_FIELDS, *_THRESHOLDS, "show_click_decay_rate")
        thresholds: dict[str, Any] = {name: self._number(block, field, name, -_FLOAT32_MAX) for name in _THRESHOLDS}
        return replace(
            config,
            embedx_threshold=float(self._block("embedx_threshold")),
            nonclk_coeff=self._number(block, field, "nonclk_coeff", -_FLOAT32_MAX),
            click_coeff=self._number(block, field, "click_coeff", -_FLOAT32_MAX),
            show_scale=config.accessor == "SparseAccessor" or getattr(block, "show_scale", True),
            zero_init=getattr(block, "zero_init", True),
            show_click_decay_rate=self._number(block, field, "show_click_decay_rate", 0, 1),
            **thresholds,
        )

    def _rules(self, accessor: str) -> tuple[Rule | None, Rule]:
        named = self.table.accessor.HasField("sparse_commonsgd_param")
        if accessor == _VECTOR and named:
            return None, self._named_rule("sparse_commonsgd_param")
        if accessor == _VECTOR or accessor in _ONE_RULE:
            rule = self._rule("adagrad", self._block("sparse_sgd_param"), "sparse_sgd_param")
            return (None if accessor == _VECTOR else rule), rule
        return self._named_rule("embed_sgd_param"), self._named_rule("embedx_sgd_param")

    def _named_rule(self, field: str) -> Rule:
        choice = self._block(field)
        if choice.name not in _RULE_NAMES:
            found = f'"{choice.name}" is not a rule' if choice.name else "is missing"
            raise InputError(
                f"{self.place}: {field}.name {found}.{nearest(choice.name, _RULE_NAMES)} "
                f"Known: {', '.join(_RULE_NAMES)}."
            )
        name = _RULE_NAMES[choice.name]
        block = _block_of(name)
        self.unused += [f"{field}.{other}" for other in other_fields(choice, "name", block)]
        return self._rule(name, getattr(choice, block), f"{field}.{block}")

    def _rule(self, name: str, block: Any, path: str) -> Rule:
        bounds = tuple(block.weight_bounds) or (-10.0, 10.0)
        if len(bounds) != 2:
            raise InputError(f"{self.place}: {path}.weight_bounds needs two values or none, not {len(bounds)}")
        if not bounds[0] <= bounds[1]:
            raise InputError(
                f"{self.place}: {path}.weight_bounds is {bounds[0]:g}, {bounds[1]:g}; the lower bound comes first"
            )
        numbers = {field: self._number(block, path, field, 0) for field in ("learning_rate", "initial_range")}
        # The rules divide by these.
        if name in ("adagrad", "std_adagrad"):
            numbers["initial_g2sum"] = self._number(block, path, "initial_g2sum", 1e-37)
        if "adam" in name:
            numbers["ada_epsilon"] = self._number(block, path, "ada_epsilon", 1e-37)
            for field in ("beta1_decay_rate", "beta2_decay_rate"):
                numbers[field] = self._number(block, path, field, 0, 0.9999999)
        return Rule(name, bounds=(bounds[0], bounds[1]), **numbers)

    def _number(self, block: Any, path: str, field: str, low: float, high: float = _FLOAT32_MAX) -> float:
        value = float(getattr(block, field))
        if not low <= value <= high:
            wanted = f"at least {low:g}" if value < low else f"at most {high}" if high <= 1 else "finite"
            raise InputError(f"{self.place}: {path}.{field} is {value:g}; it must be {wanted}")
        return value
