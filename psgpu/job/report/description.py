"""A job's plan in words, for its start and for `--dry-run`."""

from collections.abc import Iterator, Sequence

from psgpu.config.job import JobOptions
from psgpu.errors import listing
from psgpu.job.resolve.placement import Placement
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
    unused = [slot for slot in plan.data.format.slots if slot.name not in used]
    dense_role = "dense (log1p)" if schema.dense_transform == "log1p" else "dense"
    roles: dict[str, Sequence[str | None]] = {
        "label": [schema.label],
        "show": [schema.show],
        "weight": [schema.weight],
        "instance id": [columns.ins_id],
        dense_role: schema.dense,
        "sparse (hashed)": schema.with_mode("hashed"),
        "sparse (raw)": schema.with_mode("raw"),
        "sparse (bucket)": schema.with_mode("bucket"),
        "not used, as they differ in every row": [slot.name for slot in unused if slot.unique],
        "not used": [slot.name for slot in unused if not slot.unique],
    }
    for role, names in roles.items():
        if present := [name for name in names if name]:
            yield f"{role}: {listing(present, 200)}"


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
    for table, routed in zip(plan.descriptor.tables, plan.schema.tables, strict=True):
        parts = {"embed_w": table.embed, "embedx": table.embedx}
        rules = [f"{part} {rule.name} at {rule.learning_rate:g}" for part, rule in parts.items() if rule]
        yield (
            f"table {table.id}: {table.accessor}, embedx_dim {table.embedx_dim}, threshold {table.embedx_threshold:g}, "
            f"{', '.join(rules)}; slots {listing(routed.slots, 12) or 'none'}"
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
