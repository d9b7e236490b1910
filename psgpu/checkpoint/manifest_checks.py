"""What no psgpu writes into a manifest. Anyone can recompute its checksum, so that does not make it safe to use.

The records' types bound each number by itself. The checks here are of names, and of how the fields fit together.
"""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import fields

from psgpu.checkpoint.records import DetailsRecord, Manifest, ModelRecord, ProgressRecord, SchemaRecord, TableRecord
from psgpu.config.job import JobOptions
from psgpu.config.options import converted, declaration_of, default_of
from psgpu.errors import InputError

_FILE_NAME = re.compile(r"\w[\w.-]{0,254}", re.ASCII)
_HALF_CHARACTER = re.compile(r"[\ud800-\udfff]")  # JSON can hold one, and UTF-8 cannot
_KEY_BYTES = 8
_MOST_SHOWN = 80  # characters of a name in a message


def check_manifest(manifest: Manifest, source: object) -> None:
    """Raise for the first thing that is impossible. Each check relies on those before it."""
    if fault := next(_faults(manifest), None):
        raise InputError(f"{source}: damaged: {fault}")


def _faults(manifest: Manifest) -> Iterator[str]:
    for file in manifest.files:
        if not _FILE_NAME.fullmatch(file.name) or file.name == "manifest.json":
            yield f"it lists {_shown(file.name)}, which is not the name of a file beside it"
    yield from _repeats("file", (file.name for file in manifest.files))
    yield from _repeats("table", (table.id for table in manifest.tables))
    sizes = {file.name: file.size for file in manifest.files}
    for table in manifest.tables:
        yield from _table_faults(table, sizes)
    yield from _repeats("table file", (name for table in manifest.tables for name in _files_of(table)))
    for name in (manifest.id, manifest.parent, manifest.progress.job if manifest.progress else ""):
        if _HALF_CHARACTER.search(name):
            yield f"the id {_shown(name)} is not text"
    if manifest.kind == "snapshot" and not manifest.shard:
        yield "it is a snapshot's, and names no shard"
    if manifest.model:
        yield from _option_faults(manifest.model)
        table_ids = [table.id for table in manifest.tables]
        yield from _unknown("table", (table.id for table in manifest.model.schema.tables), table_ids)
        yield from _schema_faults(manifest.model.schema, manifest.model.details)
    if manifest.progress:
        epochs = manifest.model.options.get("epochs") if manifest.model else None
        yield from _progress_faults(manifest.progress, epochs)
        yield from _ledger_faults(
            manifest.progress, watches=bool(manifest.model and manifest.model.options.get("watch"))
        )


def _table_faults(table: TableRecord, sizes: dict[str, int]) -> Iterator[str]:
    if not table.shards:
        yield f"table {table.id} has no file"
    for what, by_shard in (("changes", table.changes), ("deleted keys", table.deleted)):
        if len(by_shard) not in (0, len(table.shards)):
            yield f"table {table.id} has {what} for another number of shards than it has files"
    for name in _files_of(table):
        if name not in sizes:
            yield f"table {table.id} has the file {_shown(name)}, which is not among the files"
    size = sum(sizes[name] for name in _files_of(table))
    if _KEY_BYTES * table.keys > size:
        yield f"table {table.id} has {table.keys:,} keys in {size:,} bytes"


def _files_of(table: TableRecord) -> list[str]:
    changes = [change for by_shard in table.changes for change in by_shard]
    return [*table.shards, *table.deleted, *(name for change in changes for name in (change.rows, change.removed))]


def _option_faults(model: ModelRecord) -> Iterator[str]:
    """Only those that a job may inherit are used. The others are compared at most."""
    if not model.options.get("model"):
        yield "its options name no model"
    for field in fields(JobOptions):
        value = model.options.get(field.name, default_of(field))
        if declaration_of(field).inherit and value != default_of(field):
            try:
                converted(value, field)
            except InputError as error:
                yield str(error)


def _schema_faults(schema: SchemaRecord, details: DetailsRecord | None) -> Iterator[str]:
    if len(schema.dense_widths) != len(schema.dense):
        yield f"its model has {len(schema.dense)} dense features, and widths for {len(schema.dense_widths)}"
    if len(schema.key_modes) != len(schema.sparse):
        yield f"its model has {len(schema.sparse)} sparse features, and key modes for {len(schema.key_modes)}"
    yield from _repeats("dense feature", schema.dense)
    yield from _repeats("sparse feature", schema.sparse)
    yield from _repeats("model's table", (table.id for table in schema.tables))
    for table in schema.tables:
        if table.embedx > table.width or (table.embed_w or 0) >= table.width:
            yield f"its model's table {table.id} has columns beyond its width"
    pooled = [name for table in schema.tables for name in table.slots]
    yield from _repeats("slot", pooled)
    yield from _unknown("sparse feature", pooled, schema.sparse)
    yield from _unknown("dense feature", schema.bucketized, schema.dense)
    widths = dict(zip(schema.dense, schema.dense_widths, strict=True))
    buckets = [key_mode for key_mode in schema.key_modes if key_mode in ("bucket", "quantile")]
    if len(buckets) != sum(widths[name] for name in schema.bucketized):
        yield "its model's features of buckets do not match the dense features that they are made from"
    sequences = [feature.name for feature in details.features if feature.length] if details else []
    for name in set(schema.sparse).difference(pooled, sequences):
        yield f"its model's feature {_shown(name)} is in no table"
    if details:
        yield from _details_faults(schema, details)
    detailed = {feature.name for feature in details.features if feature.sources} if details else set()
    for name, key_mode in zip(schema.sparse, schema.key_modes, strict=True):
        if key_mode in ("hour", "weekday", "cross") and name not in detailed:
            yield f"its model's feature {_shown(name)} is made from nothing"


def _details_faults(schema: SchemaRecord, details: DetailsRecord) -> Iterator[str]:
    if not details.targets:
        yield "its model has no label"
    yield from _repeats("label", (target.name for target in details.targets))
    yield from _repeats("sparse feature", (feature.name for feature in details.features))
    yield from _unknown("sparse feature", (feature.name for feature in details.features), schema.sparse)
    yield from _unknown("dense feature", (feature.name for feature in details.dense), schema.dense)
    yield from _unknown("table", (feature.table for feature in details.features), [own.id for own in schema.tables])
    key_modes = dict(zip(schema.sparse, schema.key_modes, strict=True))
    parts = [part for feature in details.features if key_modes[feature.name] == "cross" for part in feature.sources]
    owners = [feature.shares for feature in details.features if feature.shares is not None]
    yield from _unknown("sparse feature", [*parts, *owners], schema.sparse)
    for feature in details.features:
        if list(feature.edges) != sorted(feature.edges):
            yield f"the quantiles of its model's feature {_shown(feature.name)} are out of order"


def _progress_faults(progress: ProgressRecord, epochs: object) -> Iterator[str]:
    for reached in filter(None, [progress.place, *progress.ended]):
        if isinstance(epochs, int) and reached.epoch > epochs:
            yield f"its job has reached epoch {reached.epoch} of {epochs}"
    for path in progress.dumps:
        if "\0" in path or not {"", ".", ".."}.isdisjoint(path.split("/")):
            yield f"it lists the dump {_shown(path)}, which is not a path under dump/"
    files = progress.data.get(progress.place.phase) if progress.place else None
    position = progress.position
    if files and (position.file >= len(files) or position.start > files[position.file].size):
        yield "its job's position is beyond the end of the data"


def _ledger_faults(progress: ProgressRecord, watches: bool) -> Iterator[str]:
    ledger = progress.ledger
    if ledger is None:
        if watches:
            yield "its job has --watch, and no ledger of files"
        return
    if not watches or progress.place is None or progress.place.phase != "train":
        yield "it has a ledger of files, and its job is not watching"
    paths = [file.path for file in ledger.files]
    yield from _repeats("trained file", paths)
    yield from _repeats("trained file's number", (file.number for file in (*ledger.files, *ledger.gone)))
    if ledger.current and ledger.current not in paths:
        yield f"its job has stopped in the file {_shown(ledger.current)}, which its ledger lacks"


def _repeats(what: str, names: Iterable[Hashable]) -> Iterator[str]:
    for name, count in Counter(names).items():
        if count > 1:
            yield f"it lists the {what} {_shown(name)} more than once"


def _unknown(what: str, names: Iterable[Hashable], known: Sequence[Hashable]) -> Iterator[str]:
    listed = set(known)
    for name in names:
        if name not in listed:
            yield f"its model refers to the {what} {_shown(name)}, which is not there"


def _shown(name: object) -> str:
    return repr(name[:_MOST_SHOWN] if isinstance(name, str) else name)
