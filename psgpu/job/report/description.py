"""A job's plan in words, for its start and for `--dry-run`."""

from collections.abc import Iterator, Sequence
from typing import get_args

from psgpu.config.job import JobOptions
from psgpu.config.slot import Slot
from psgpu.config.table_config import Rule, TableConfig
from psgpu.data.dialect import Dialect
from psgpu.data.formats.parser import read_slots
from psgpu.errors import counted, listing
from psgpu.job.resolve.placement import Placement
from psgpu.job.resolve.request import Request
from psgpu.schema import DenseFeature, Feature, KeyMode, Target, plain
from psgpu.system.machine import server_threads
from psgpu.worker.job_plan import JobPlan


def headline(plan: JobPlan, placement: Placement, options: JobOptions) -> str:
    data = plan.data
    workers = f"{plan.topology.device} workers {plan.topology.workers}"
    if plan.topology.stages > 1:
        workers += f" of {plan.topology.stages} stages"
    batch = f"batch {data.batch_size}"
    if plan.topology.workers > 1:
        batch += f" = {_slices(data.batch_size, plan.topology.workers)}"
    if plan.step.micro_batches > 1:
        batch += f" in {plan.step.micro_batches} micro-batches"
    return (
        f"{data.format.name} data: sparse features {len(plan.schema.features)}, "
        f"dense values {plan.schema.dense_dim}; "
        f"model {plan.model.name}; {workers}, shards {placement.shards or len(options.servers)}; "
        f"{batch}; pass {data.pass_size:,} samples"
    )


def _slices(batch_size: int, workers: int) -> str:
    """Return a text such as "2 x 171 + 1 x 170"."""
    each, extra = divmod(batch_size, workers)
    smaller = f"{workers - extra} x {each}"
    return f"{extra} x {each + 1} + {smaller}" if extra else smaller


def role_lines(plan: JobPlan) -> Iterator[str]:
    """Yield a line for each role that some slots have."""
    schema = plan.schema
    columns = plan.data.columns
    read = read_slots(columns)
    unused = [
        slot
        for slot in plan.data.format.slots
        if slot.name not in read and (slot.used or slot.left_out or not slot.empty)
    ]
    dense_role = "dense (log1p)" if schema.dense_transform == "log1p" else "dense"
    roles: dict[str, Sequence[str | None]] = {
        "label (clicks among the shows)" if schema.click_counts else "label": list(map(_target_text, schema.targets)),
        "values that mean a click": schema.positive,
        "show": [schema.show],
        "weight": [schema.weight],
        "instance id": [columns.ins_id],
        dense_role: list(map(_dense_text, schema.dense_features)),
        **{
            f"sparse ({mode})": [_feature_text(feature) for feature in schema.features if feature.key_mode == mode]
            for mode in get_args(KeyMode)
        },
        "group": [columns.group],
    }
    by_reason: dict[str, list[str]] = {}
    for slot in unused:
        by_reason.setdefault(f"not used, as {_why_unused(slot)}", []).append(slot.described)
    for role, names in (roles | by_reason).items():
        if present := [name for name in names if name]:
            yield f"{role}: {listing(present, 200)}"


def dialect_lines(plan: JobPlan) -> Iterator[str]:
    """Yield a line for each way in which the text tables are written, in the words of the options."""
    paths_by_text: dict[str, dict[str, None]] = {}
    for files in plan.data.files.values():
        for file in files:
            if file.dialect and file.dialect.names:
                paths_by_text.setdefault(_dialect_text(file.dialect), {})[file.path] = None
    for text, (first, *others) in paths_by_text.items():
        which = f"{first} and {len(others):,} more" if others else first
        yield f"read as {text}" if len(paths_by_text) == 1 else f"read as {text}: {which}"


def _dialect_text(dialect: Dialect) -> str:
    quote, escape = (f"'{character}'" if character else "none" for character in dialect.quoting)
    parts = [f"delimiter {dialect.delimiter!r}", f"quote {quote}", f"escape {escape}"]
    marks = dialect.marks
    if marks.usual.is_comma or any(mark.is_comma for mark in marks.others.values()):
        parts.append("decimal commas")
    if dialect.header_lines != 1:
        parts.append(f"header in line {dialect.header_lines}" if dialect.header_lines else "no header")
    if unnamed := [str(place) for place, name in enumerate(dialect.names, 1) if not name]:
        parts.append(f"without the columns that have no name ({listing(unnamed, 8)})")
    return ", ".join(parts)


def _why_unused(slot: Slot) -> str:
    if slot.left_out:
        return slot.left_out.value
    if not slot.used:
        return "they are not marked as used"
    if plain(slot.name) in ("label", "click", "show"):
        return "their names are those of a label or a show"
    return "--dense and --sparse do not name them"


def _dense_text(feature: DenseFeature) -> str:
    return _with_details(feature.name, [f"{feature.width} numbers"] if feature.width > 1 else [])


def _target_text(target: Target) -> str:
    details = []
    if target.loss == "squared":
        details.append("squared error")
    if target.weight != 1:
        details.append(f"weight {target.weight:g}")
    return _with_details(target.name, details)


def _feature_text(feature: Feature) -> str:
    details = []
    if feature.separator:
        details.append(f"split at {feature.separator!r}")
    elif feature.printed_lists:
        details.append("lists")
    if feature.spelling == "bytes":
        details.append("bytes")
    if feature.padding_key is not None:
        details.append("without padding")
    if feature.length:
        details.append(f"last {feature.length}")
    if feature.shares:
        details.append(f"keys of {feature.shares}")
    if feature.pooling == "mean":
        details.append("mean")
    if feature.weights:
        details.append(f"weighted by {feature.weights}")
    if feature.key_mode == "quantile":
        details.append(f"{len(feature.edges) + 1} buckets")
    return _with_details(feature.name, details)


def _with_details(name: str, details: Sequence[str]) -> str:
    return f"{name} ({'; '.join(details)})" if details else name


def dry_run_lines(plan: JobPlan, placement: Placement, request: Request) -> Iterator[str]:
    options = request.options
    yield headline(plan, placement, options)
    yield from dialect_lines(plan)
    yield from role_lines(plan)
    for phase, files in plan.data.files.items():
        name = f"watching {listing(plan.watch.paths, 8)}; inspected" if plan.watch else phase.label
        yield f"{name}: {counted(len(files), 'file')}, {sum(file.size for file in files):,} bytes"
    if plan.start.checkpoint:
        parts = [*plan.start.parts, "progress"] if plan.start.resumes else plan.start.parts
        yield f"from {plan.start.checkpoint.directory}: {', '.join(parts)}"
    yield from _table_lines(plan, in_paddles_words=bool(request.fleet_desc or request.trainer_desc))
    yield from _storage_lines(options)
    yield from _process_lines(placement, options)


def _table_lines(plan: JobPlan, in_paddles_words: bool) -> Iterator[str]:
    for table in plan.descriptor.tables:
        names = listing([feature.name for feature in plan.schema.features if feature.table == table.id], 12) or "none"
        is_plain = table.embed == table.embedx and not table.embedx_threshold  # a checkpoint may bring any table
        if is_plain and not in_paddles_words:
            weights = f"embeddings of {table.embedx_dim} and one linear weight"
            yield f"table {table.id}: {weights}, {_rule_text(table.embedx)}; features {names}"
        else:
            yield f"table {table.id}: {_paddle_text(table)}; slots {names}"


def _paddle_text(table: TableConfig) -> str:
    parts = {"embed_w": table.embed, "embedx": table.embedx}
    rules = [f"{part} {_rule_text(rule)}" for part, rule in parts.items() if rule]
    return f"{table.accessor}, embedx_dim {table.embedx_dim}, threshold {table.embedx_threshold:g}, {', '.join(rules)}"


def _rule_text(rule: Rule) -> str:
    return f"{rule.name} at {rule.learning_rate:g}"


def _storage_lines(options: JobOptions) -> Iterator[str]:
    if options.table_dir:
        yield f"rows in {options.table_dir}, {options.cache_memory} of them in memory too"
    if options.admit_after:
        yield f"a new key is stored with {options.admit_after:,} shows in a pass, and by chance with fewer"
    if options.max_keys:
        yield f"each table keeps at most {options.max_keys:,} keys"
    if thresholds := options.thresholds():
        yield f"thresholds: {', '.join(f'{name} {value:g}' for name, value in thresholds.items())}"


def _process_lines(placement: Placement, options: JobOptions) -> Iterator[str]:
    yield f"processes, on {placement.cpus} CPUs:"
    threads = placement.compute_threads or f"up to {placement.cpus_per_process}"
    for process, device in enumerate(placement.process_devices):
        name = placement.process_name(process)
        if placement.in_process:
            name += " (this process)"
        line = f"  {name}: {device}, {threads} compute threads"
        is_first_stage = process % placement.stages == 0
        yield f"{line}, {placement.readers} reader threads" if is_first_stage else line
    for shard in range(placement.shards):
        yield f"  server {shard}: cpu, {options.server_threads or server_threads(placement.cpus)} threads"
    for shard, address in enumerate(options.servers):
        yield f"  server {shard}: running at {address}"
