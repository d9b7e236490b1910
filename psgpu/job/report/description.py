"""A resolved job in words, for its start and for `--dry-run`."""

from collections.abc import Iterator, Sequence

from psgpu.errors import listing
from psgpu.system.machine import server_threads
from psgpu.worker.job_plan import Task


def headline(task: Task) -> str:
    config, schema = task.config, task.schema
    each, extra = divmod(task.batch_size, task.workers)
    slices = " + ".join(
        f"{count} x {size}" for count, size in ((extra, each + 1), (task.workers - extra, each)) if count
    )
    parts = f" in {config.accumulate_steps} micro-batches" * (config.accumulate_steps != 1)
    stages = f" of {config.pipeline_stages} stages" * (config.pipeline_stages != 1)
    return (
        f"{task.format.name} data: sparse slots {len(schema.sparse)}, dense values {schema.dense_dim}; "
        f"model {config.model}; {config.device} workers {task.workers}{stages}, shards "
        f"{config.shards or len(config.servers)}; "
        f"batch {task.batch_size} = {slices}{parts}; pass {task.pass_size:,} samples"
    )


def roles(task: Task) -> Iterator[str]:
    schema = task.schema
    idle = [
        slot
        for slot in task.format.slots
        if slot.name not in (*task.columns.values, *task.columns.keys, task.columns.ins_id)
    ]
    groups: dict[str, Sequence[str | None]] = {
        "label": [schema.label],
        "show": [schema.show],
        "weight": [schema.weight],
        "instance id": [task.columns.ins_id],
        "dense" + " (log1p)" * (schema.dense_transform == "log1p"): schema.dense,
        **{f"sparse ({mode})": schema.with_mode(mode) for mode in ("hashed", "raw", "bucket")},
        "not used, as they differ in every row": [slot.name for slot in idle if slot.unique],
        "not used": [slot.name for slot in idle if not slot.unique],
    }
    return (f"{role}: {listing(filter(None, names), 200)}" for role, names in groups.items() if any(names))


def dry_run(task: Task, gpus: Sequence[int | None], cpus: int) -> Iterator[str]:
    config, stages = task.config, task.config.pipeline_stages or 1
    yield headline(task)
    yield from roles(task)
    for phase, files in task.files.items():
        yield f"{phase}: {len(files):,} files, {sum(file.size for file in files):,} bytes"
    if task.checkpoint:
        yield f"from {task.checkpoint.directory}: {', '.join(task.parts)}"
    for table, routed in zip(task.descriptor.tables, task.schema.tables, strict=True):
        rules = [
            f"{part} {rule.name} at {rule.learning_rate:g}"
            for part, rule in (("embed_w", table.embed), ("embedx", table.embedx))
            if rule
        ]
        yield (
            f"table {table.id}: {table.accessor}, embedx_dim {table.embedx_dim}, threshold {table.embedx_threshold:g}, "
            f"{', '.join(rules)}; slots {listing(routed.slots, 12) or 'none'}"
        )
    yield f"processes, on {cpus} CPUs:"
    threads = config.threads_per_worker or f"up to {max(1, cpus // len(gpus))}"
    for process, gpu in enumerate(gpus):
        name = (
            f"worker {process // stages}"
            + f" stage {process % stages}" * (stages > 1)
            + " (this process)" * (not config.workers)
        )
        readers = f", {config.readers} reader threads" * (process % stages == 0)
        yield (f"  {name}: {'cpu' if gpu is None else f'cuda:{gpu}'}, {threads} compute threads{readers}")
    for shard in range(config.shards or 0):
        yield f"  server {shard}: cpu, {config.server_threads or server_threads(cpus)} threads"
    for shard, address in enumerate(config.servers):
        yield f"  server {shard}: running at {address}"
