"""`psgpu.load`: a checkpoint's model and tables in this process."""

import os
from typing import Any

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor

from psgpu.checkpoint.contents import load_tables
from psgpu.checkpoint.manifest import ROOT_SCOPE, Checkpoint, open_checkpoint
from psgpu.checkpoint.model_record import stored_options, stored_schema
from psgpu.checkpoint.unfinished import warn_of_unfinished_pass
from psgpu.config.model_settings import ModelSettings
from psgpu.distributed.collectives import Group
from psgpu.distributed.device import Device
from psgpu.embedding.embeddings import Embeddings
from psgpu.embedding.found_keys import SlotSearch
from psgpu.embedding.row_source import LocalRows, RowSource
from psgpu.errors import InputError
from psgpu.models.batch import Batch
from psgpu.models.data_norm import DataNorm
from psgpu.models.loader import build_model, load_variables
from psgpu.models.model_schema import ModelSchema
from psgpu.scoring.frames import FrameParser
from psgpu.scoring.scorer import Scorer
from psgpu.scoring.unknown_slots import UnknownSlots
from psgpu.system.timers import StageTimers

_CPU = torch.device("cpu")


class Predictor:
    """Computes on the CPU. Safe from any thread, if the model's own forward is."""

    def __init__(self, checkpoint: Checkpoint, model: str | None = None, source: RowSource | None = None) -> None:
        """Without a `source` of rows, it holds the checkpoint's whole tables in memory."""
        record = checkpoint.manifest.model
        if not record:
            raise InputError(f"{checkpoint.directory} has tables only, and no model to predict with")
        options = stored_options(record)
        if model:
            options["model"] = model
        self._settings = ModelSettings.from_options(options)
        self._schema = stored_schema(record)
        self.schema = ModelSchema.of(self._schema)
        self._parser = FrameParser(self._schema)
        self._load_dense(checkpoint)
        descriptor = checkpoint.descriptor()
        self._tables = descriptor.tables
        self._source = source or LocalRows(load_tables(checkpoint, descriptor))
        self._search = SlotSearch(self._parser.columns)
        self._unknown_slots = UnknownSlots(self._parser.columns)
        self._idle_scorers: list[Scorer] = []  # each has buffers of its own, so calls at the same time take one each

    def predict(self, table: Any) -> NDArray[np.float32]:
        """Predict for an Arrow table, a data frame or a dict of columns: [rows], or [rows, targets] for several.

        A prediction is a probability, or for a target with a squared loss the value itself. A slot of which the tables
        hold no key is named in a warning, once.
        """
        try:
            scorer = self._idle_scorers.pop()
        except IndexError:
            scorer = self._new_scorer()
        findings = self._search.no_findings()
        first_samples = None
        parts = []
        for samples in self._parser.parse(table):
            parts.append(scorer.score(samples, self._search, findings))
            if first_samples is None:
                first_samples = samples
        self._idle_scorers.append(scorer)
        if first_samples is not None:
            self._unknown_slots.judge(findings, first_samples)
        targets = len(self._schema.targets)
        no_rows = np.empty((0, targets) if targets > 1 else 0, np.float32)
        return np.concatenate([no_rows, *parts])

    def _load_dense(self, checkpoint: Checkpoint) -> None:
        variables = safetensors.torch.load(checkpoint.read(ROOT_SCOPE))
        with torch.random.fork_rng([]), torch.no_grad():  # the caller's random state stays as it is
            self._model = build_model(self._settings, self._schema).eval()
            self._model(Batch.padding(self._schema, 2, _CPU))  # this gives lazy modules their parameters
        load_variables(self._model, variables, checkpoint.directory / ROOT_SCOPE)
        self._norm = None
        if self._settings.data_norm:
            self._norm = DataNorm(self._schema, _CPU, Group())
            self._norm.load(variables)

    def _new_scorer(self) -> Scorer:
        embeddings = Embeddings(
            self._parser.columns,
            self._tables,
            self._source,
            use_cvm=self._settings.use_cvm,
            backend="numba",
            device=Device(_CPU),
            group=Group(),
        )
        return Scorer(self._schema, embeddings, self._norm, self._logits, StageTimers())

    def _logits(self, batch: Batch) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=self._settings.bf16):
            logits: Tensor = self._model(batch)
        return logits.float()


def load(checkpoint: str | os.PathLike[str], model: str | None = None) -> Predictor:
    """Load a checkpoint, a job's output directory or a published base. `model` says where its class has moved."""
    stored = open_checkpoint(checkpoint).require("checkpoint", "base")
    warn_of_unfinished_pass(stored)
    return Predictor(stored, model)
