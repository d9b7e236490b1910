"""Predicting from a checkpoint in this process."""

import os
from collections.abc import Mapping, Set, Sized
from typing import Any

import numpy as np
import pyarrow as pa
import safetensors.torch
import torch
from numpy.typing import NDArray

from psgpu.checkpoint.contents import load_tables
from psgpu.checkpoint.manifest import ROOT_SCOPE, open_checkpoint
from psgpu.checkpoint.model_record import stored_options, stored_schema
from psgpu.config.paddle.data_feed import Slot
from psgpu.data.columns import DENSE, LABEL, WEIGHT, choose_columns
from psgpu.data.formats.delimited import Rows
from psgpu.data.formats.tabular import BATCH_ROWS, TableParser, places_of
from psgpu.data.samples import Samples
from psgpu.distributed.collectives import Group
from psgpu.embedding.lookup import apply_cvm
from psgpu.errors import InputError
from psgpu.models import Batch
from psgpu.models.data_norm import DataNorm
from psgpu.models.loader import build_model, load_variables
from psgpu.native.ragged import offsets_of
from psgpu.schema import TableSchema


class Predictor:
    """Holds the whole tables in memory, and computes on the CPU."""

    def __init__(self, checkpoint: str | os.PathLike[str], model: str | None = None) -> None:
        stored = open_checkpoint(checkpoint).require("checkpoint", "base")
        if not stored.manifest.model:
            raise InputError(f"{stored.directory} has tables only, and no model to predict with")
        options = stored_options(stored.manifest.model) | ({"model": model} if model else {})
        self.schema = schema = stored_schema(stored.manifest.model)
        self._cvm, self._bf16 = bool(options["use_cvm"]), options["precision"] == "bf16"
        variables = safetensors.torch.load(stored.read(ROOT_SCOPE))
        with torch.random.fork_rng([]), torch.no_grad():
            self._model = build_model(options, schema).eval()
            tables = tuple(torch.zeros(2, len(table.slots), table.width) for table in schema.tables)
            self._model(Batch(tables, torch.zeros(2, schema.dense_dim), torch.zeros(2), torch.zeros(2)))  # lazy modules
        load_variables(self._model, variables, stored.directory / ROOT_SCOPE)
        self._norm = DataNorm(schema, torch.device("cpu"), Group()) if options["data_norm"] else None
        if self._norm:
            self._norm.load(variables)
        names = dict.fromkeys([*schema.dense, *schema.with_mode("raw", "hashed")])
        self._parser = TableParser(choose_columns(schema, [Slot(name, True) for name in names], None), 0)
        self._tables = load_tables(stored, stored.descriptor())

    def predict(self, table: Any) -> NDArray[np.float32]:
        """The probability for each row of an Arrow table, a data frame or a dict of columns."""
        if not (isinstance(table, Mapping) or hasattr(table, "columns")):
            raise InputError(
                f"predict takes an Arrow table, a data frame or a dict of columns, not a {type(table).__name__}"
            )
        wanted, names = (
            self._parser.wanted,
            list(getattr(table, "column_names", None) or getattr(table, "columns", table)),
        )
        columns = [table[names[place]] for place in places_of(wanted, [str(name) for name in names], "the table")]
        for name, column in zip(wanted, columns, strict=True):
            if isinstance(column, str | bytes | Mapping | Set) or not isinstance(column, Sized):
                raise InputError(
                    f'column "{name}" is a {type(column).__name__}; it must be a list or an array of values'
                )
        try:
            chosen = pa.table(
                [c if isinstance(c, pa.Array | pa.ChunkedArray) else pa.array(c) for c in columns], wanted
            )
        except (pa.ArrowException, OverflowError) as error:
            raise InputError(f"the table has a column of mixed or unknown types: {error}") from None
        results = [np.empty(0, np.float32)]
        for start in range(0, len(chosen), BATCH_ROWS):
            part = chosen.slice(start, BATCH_ROWS)
            parsed = self._parser.convert(Rows(part, start + np.arange(len(part)), len(part), [], 0), "the table")
            for fault in parsed.bad[:1]:
                raise InputError(f"row {fault.line}: {fault}")
            results.append(self._run(parsed.samples))
        return np.concatenate(results)

    @torch.no_grad()
    def _run(self, samples: Samples) -> NDArray[np.float32]:
        values, pooled = (
            torch.from_numpy(samples.values),
            tuple(self._pool(samples, table) for table in self.schema.tables),
        )
        batch = Batch(pooled, values[:, DENSE:].contiguous(), values[:, LABEL], values[:, WEIGHT])
        with torch.autocast("cpu", torch.bfloat16, self._bf16):
            logits: torch.Tensor = self._model(self._norm.forward(batch) if self._norm else batch)
        return logits.float().sigmoid().numpy()

    def _pool(self, samples: Samples, table: TableSchema) -> torch.Tensor:
        own = samples.with_slots([self._parser.columns.keys.index(name) for name in table.slots])
        weights = torch.from_numpy(self._tables[table.id].pull(own.keys.data, self._cvm)[0])
        offsets = torch.from_numpy(offsets_of(own.sizes.reshape(-1)))
        pooled = torch.nn.functional.embedding_bag(
            torch.arange(len(weights)), weights, offsets, mode="sum", include_last_offset=True
        )
        if self._cvm:
            apply_cvm(pooled)
        return pooled.view(len(samples), len(table.slots), table.width)


def load(checkpoint: str | os.PathLike[str], model: str | None = None) -> Predictor:
    """From a checkpoint, a job's output directory or a published base. `model` says where its class has moved."""
    return Predictor(checkpoint, model)
