"""The dense model of a checkpoint or a publication as one ONNX file, from embeddings to predictions."""

import contextlib
import importlib.util
import io
import json
import logging
import traceback
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from psgpu.checkpoint.copies import atomic_output, check_new
from psgpu.checkpoint.manifest import Checkpoint
from psgpu.checkpoint.records import Json
from psgpu.errors import InputError, warn
from psgpu.models.batch import Batch, SequenceBatch
from psgpu.process.failures import exhaustion
from psgpu.scoring.onnx_description import (
    BATCH,
    DENSE_INPUT,
    METADATA_KEY,
    OUTPUT,
    describe,
    pooled_input,
    sequence_inputs,
)
from psgpu.scoring.scorer import predictions_of
from psgpu.scoring.trained_model import TrainedModel
from psgpu.system.storage import Location

_MOST_WEIGHT_BYTES = 2_000_000_000  # a file is one protobuf message, which ends at 2 GiB
_TRACED_ROWS = 3  # torch takes a size of 0 or 1 for a constant
_COMPARED_ROWS = (1, 5)
_LONGEST_REASON = 400  # characters


def export_onnx(stored: Checkpoint, output: Location, model: str | None = None) -> Json:
    """Write the file, and return the description that it holds. `model` says where the class has moved."""
    if not all(importlib.util.find_spec(package) for package in ("onnx", "onnxscript")):
        raise InputError("--to onnx needs an extra: pip install 'psgpu[onnx]'")
    check_new(output)  # before the slow part
    if output.kind == "directory":
        raise InputError(f"{output} is a directory; --output names the file, such as model.onnx")
    trained = TrainedModel(stored, model)
    _check_size(trained)
    description = describe(stored.manifest, trained.schema, trained.settings.use_cvm)
    graph = _checked_graph(trained, description["inputs"])
    graph.metadata_props.add(key=METADATA_KEY, value=json.dumps(description))
    with atomic_output(output) as place, place.create() as file:
        file.write(graph.SerializeToString())
    if trained.settings.bf16:
        warn(
            "the model was trained with --precision bf16, and the export computes in float32. "
            "Its predictions differ from psgpu's by the rounding of bf16."
        )
    return description


class _FromInputs(nn.Module):
    """The model as a function of the described inputs, in their order. It always computes in float32."""

    def __init__(self, trained: TrainedModel, names: Sequence[str]) -> None:
        super().__init__()
        self.model = trained.module
        self._norm = trained.norm
        self._schema = trained.schema
        self._names = names

    def forward(self, inputs: list[Tensor]) -> Tensor:
        batch = self._batch(inputs)
        if self._norm:
            batch = self._norm.forward(batch)
        targets = self._schema.targets
        logits = self.model(batch).float().reshape(batch.labels.shape)  # `squeeze()` leaves no dimension of one row
        return predictions_of(logits[:, 0] if len(targets) == 1 else logits, targets)

    def _batch(self, inputs: list[Tensor]) -> Batch:
        """Its labels and weights are those that `predict` gives a model."""
        schema = self._schema
        given = dict(zip(self._names, inputs, strict=True))
        rows = inputs[0].shape[0]  # len() would make a constant of it
        embeddings = tuple(
            given[pooled_input(table.id)] if table.slots else torch.zeros(rows, 0, table.width)
            for table in schema.tables
        )
        sequences = {}
        for number, feature in enumerate(schema.sequences):
            embeddings_name, lengths_name = sequence_inputs(number)
            sequences[feature.name] = SequenceBatch(given[embeddings_name], given[lengths_name])
        labels = torch.zeros(rows, len(schema.targets))
        return Batch(
            embeddings=embeddings,
            dense=given[DENSE_INPUT] if schema.dense_features else torch.zeros(rows, 0),
            label=labels[:, 0],
            weight=torch.ones(rows),
            sequences=sequences,
            labels=labels,
            labelled=torch.full_like(labels, schema.has_plain_label, dtype=torch.bool),
        )


def _check_size(trained: TrainedModel) -> None:
    size = sum(tensor.nbytes for tensor in (*trained.module.parameters(), *trained.module.buffers()))
    if size > _MOST_WEIGHT_BYTES:
        raise InputError(f"the dense model has {size:,} bytes of weights; an ONNX file takes {_MOST_WEIGHT_BYTES:,}")


def _checked_graph(trained: TrainedModel, inputs: Sequence[Json]) -> Any:
    """Return an onnx.ModelProto for any number of rows, which has been compared with the model."""
    module = _FromInputs(trained, [described["name"] for described in inputs]).eval()
    try:
        with _quiet_torch():
            graph = _converted(module, inputs)
        _compare(graph, module, inputs)
    except Exception as error:  # a model can raise anything, and the exporter has many classes of its own
        if exhaustion(error):
            raise
        place = _place(error, type(trained.module))
        raise InputError(f"the model {trained.settings.name} cannot be exported: {place}{_reason(error)}") from None
    return graph


def _converted(module: nn.Module, inputs: Sequence[Json]) -> Any:
    import onnx

    from psgpu.scoring.onnx_operators import OPSET, TRANSLATIONS

    rows = torch.export.Dim(BATCH, min=1)
    # Given the module itself, torch.onnx would fix the number of rows rather than fail.
    program = torch.export.export(
        module, (_examples(inputs, _TRACED_ROWS),), dynamic_shapes=([{0: rows} for _ in inputs],)
    )
    converted = torch.onnx.export(
        program,
        input_names=[described["name"] for described in inputs],
        output_names=[OUTPUT],
        dynamic_shapes=([{0: BATCH} for _ in inputs],),  # this only names the dimension
        opset_version=OPSET,
        custom_translation_table=TRANSLATIONS,
        verbose=False,
    )
    assert converted is not None
    for node in converted.model.graph.all_nodes():
        node.metadata_props.clear()  # tracebacks, with the paths and source lines of this machine
    graph = converted.model_proto
    onnx.checker.check_model(graph, full_check=True)
    return graph


@torch.no_grad()
def _compare(graph: Any, module: nn.Module, inputs: Sequence[Json]) -> None:
    """A trace is one run of `forward`. torch does not notice a branch for one row, or a state in Python."""
    from onnx.reference import ReferenceEvaluator

    for rows in _COMPARED_ROWS:
        examples = _examples(inputs, rows)
        arrays = {described["name"]: example.numpy() for described, example in zip(inputs, examples, strict=True)}
        try:
            with np.errstate(all="ignore"):
                (found,) = ReferenceEvaluator(graph).run([OUTPUT], arrays)
        except Exception as error:  # it fails on some sound graphs, such as those with loops
            warn(f"onnx cannot run the export to check it, so compare its predictions yourself: {_reason(error)}")
            return
        if not np.allclose(found, module(examples).numpy(), rtol=1e-3, atol=1e-5, equal_nan=True):
            raise ValueError(
                f"the graph gives other predictions than its forward, for a batch of {rows}. "
                "Does it branch on the number of rows, draw random numbers, or keep a state from call to call?"
            )


def _examples(inputs: Sequence[Json], rows: int) -> list[Tensor]:
    """Return random inputs, with full sequences. Large values would hide a difference in a saturated sigmoid."""
    generator = torch.Generator().manual_seed(rows)
    lengths = {described["feature"]: described["shape"][1] for described in inputs if described["holds"] == "sequence"}
    examples = []
    for described in inputs:
        if described["holds"] == "lengths":
            examples.append(torch.full([rows], lengths[described["feature"]]))
        else:
            examples.append(0.05 * torch.rand([rows, *described["shape"][1:]], generator=generator))
    return examples


@contextlib.contextmanager
def _quiet_torch() -> Iterator[None]:
    """The exporter logs and warns of its own affairs, and prints the whole graph so far when it fails."""
    logging.disable(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            yield
    finally:
        logging.disable(logging.NOTSET)


def _place(error: BaseException, model_class: type) -> str:
    """Return "FILE:LINE: " of the innermost call in the model's own file, if the error has passed through that."""
    place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__") == model_class.__module__:
            place = f"{frame.f_code.co_filename}:{line}: "
    return place


def _reason(error: BaseException) -> str:
    """torch's messages are pages long, and give advice about calls that the user has not made."""
    if isinstance(error, GuardOnDataDependentSymNode):
        return "what it computes depends on a tensor's values. Write torch.where in place of an if."
    if str(error).startswith("Constraints violated"):
        return "it depends on the number of rows. Write tensor.shape[0] in place of len(tensor), and no branch on it."
    while error.__cause__:
        error = error.__cause__
    first_line = str(error).strip().partition("\n")[0]
    return first_line[:_LONGEST_REASON] or type(error).__name__
