"""Writing a checkpoint: the workers share the shards among them, and worker 0 adds the rest."""

from dataclasses import asdict
from pathlib import Path

import safetensors.torch
from torch import Tensor

from psgpu.checkpoint import manifest
from psgpu.checkpoint.files import StoredFile, write_file, writing
from psgpu.embedding.group import Group
from psgpu.protos.service_pb2 import Lease
from psgpu.service.connection import Shards
from psgpu.service.rows import scan_rows
from psgpu.table.layout import Layout
from psgpu.worker.task import Task


def save_checkpoint(task: Task, shards: Shards, lease: Lease, group: Group, root_scope: dict[str, Tensor]) -> None:
    """Every worker calls this once its own write-backs are acknowledged."""
    from psgpu.checkpoint.rows import write_rows  # pyarrow is slow to import

    directory, count = Path(task.config.output, "checkpoint", "000001"), len(shards.connections)
    group.gather_objects(None)
    with writing(directory):
        directory.mkdir(parents=True, exist_ok=True)
    own: dict[tuple[int, int], tuple[StoredFile, int]] = {}
    for table in task.descriptor.tables:
        for shard in range(group.rank, count, group.size):
            path = directory / f"table-{table.id}-shard-{shard}.arrow"
            own[table.id, shard] = write_rows(path, Layout.of(table), scan_rows(shards, shard, table.id))
    written = {place: result for part in group.gather_objects(own) for place, result in part.items()}
    if group.rank:
        return

    files = [file for _, (file, _) in sorted(written.items())]
    files.append(write_file(directory / manifest.DESCRIPTOR, task.descriptor.text.encode()))
    files.append(write_file(directory / manifest.ROOT_SCOPE, safetensors.torch.save(root_scope)))
    tables = []
    for table in task.descriptor.tables:
        parts = [written[table.id, shard] for shard in range(count)]
        names, keys = tuple(file.name for file, _ in parts), sum(keys for _, keys in parts)
        tables.append(manifest.StoredTable(table.id, shards.table(table.id).seed, keys, names))
    model = {"name": task.config.model, "arguments": task.model_arguments, "schema": asdict(task.schema)}
    shards.call_all("RenewLease", lease)  # it is still ours, so nobody wrote during the scan
    manifest.commit(directory, manifest.Manifest(tuple(tables), tuple(files), model))
