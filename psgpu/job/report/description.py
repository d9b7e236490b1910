"""A job's plan in words, for its start and for `--dry-run`."""

from collections.abc import Iterator, Sequence
from typing import get_args

from psgpu.config.job import JobOptions
from psgpu.errors import listing
from psgpu.job.resolve.placement import Placement
from psgpu.schema import Feature, KeyMode, Target
from psgpu.system.machine import server_threads
from psgpu.worker.job_plan import JobPlan


def headline(plan: JobPlan, placement: Placement, options: JobOptions) -> str:
    data = plan.data
    workers = f"{plan.topology.device} workers {plan.topology.workers}"
    if plan.topology.stages > 1:
        workers += f" of {plan.topology.stages} stages"
    batch = f"batch {data.batch_size} = {_slices(data.batch_size, plan.topology.workers)}"
    if plan.step.micro_batches > 1:
        batch += f" in {plan.step.micro_batches} micro-batches"
    return (
        f"{data.format.name} data: sparse slots {len(plan.schema.features)}, dense values {plan.schema.dense_dim}; "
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
    used = {*columns.values, *columns.keys, columns.ins_id}
    used.update(name for feature in schema.features for name in (feature.weights, *feature.sources))
    unused = [slot for slot in plan.data.format.slots if slot.name not in used]
    dense_role = "dense (log1p)" if schema.dense_transform == "log1p" else "dense"
    roles: dict[str, Sequence[str | None]] = {
        "label (clicks among the shows)" if schema.click_counts else "label": list(map(_target_text, schema.targets)),
        "show": [schema.show],
        "weight": [schema.weight],
        "instance id": [columns.ins_id],
        dense_role: schema.dense,
        **{
            f"sparse ({mode})": [_feature_text(feature) for feature in schema.features if feature.key_mode == mode]
            for mode in get_args(KeyMode)
        },
        "group": [columns.group],
        "not used, as they differ in every row": [slot.name for slot in unused if slot.unique],
        "not used": [slot.name for slot in unused if not slot.unique],
    }
    for role, names in roles.items():
        if present := [name for name in names if name]:
            yield f"{role}: {listing(present, 200)}"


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


def dry_run_lines(plan: JobPlan, placement: Placement, options: JobOptions) -> Iterator[str]:
    yield headline(plan, placement, options)
    yield from role_lines(plan)
    for phase, files in plan.data.files.items():
        yield f"{phase.label}: {len(files):,} files, {sum(file.size for file in files):,} bytes"
    if plan.start.checkpoint:
        parts = [*plan.start.parts, "progress"] if plan.start.resumes else plan.start.parts
        yield f"from {plan.start.checkpoint.directory}: {', '.join(parts)}"
    yield from _table_lines(plan)
    yield from _process_lines(placement, options)


def _table_lines(plan: JobPlan) -> Iterator[str]:
    for table in plan.descriptor.tables:
        slots = [feature.name for feature in plan.schema.features if feature.table == table.id]
        parts = {"embed_w": table.embed, "embedx": table.embedx}
        rules = [f"{part} {rule.name} at {rule.learning_rate:g}" for part, rule in parts.items() if rule]
        yield (
            f"table {table.id}: {table.accessor}, embedx_dim {table.embedx_dim}, threshold {table.embedx_threshold:g}, "
            f"{', '.join(rules)}; slots {listing(slots, 12) or 'none'}"
        )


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
