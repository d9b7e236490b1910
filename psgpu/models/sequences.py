"""What the built-in models need to read `batch.sequences`."""

import torch
from torch import Tensor

from psgpu.errors import InputError
from psgpu.models.batch import Batch, SequenceBatch
from psgpu.models.model_schema import ModelSchema, SequenceSchema


def ages_of(sequence: SequenceBatch) -> Tensor:
    """Return int64 [batch, length]: 1 for the newest key, 2 for the one before it, and 0 past the end."""
    places = torch.arange(sequence.embeddings.shape[1], device=sequence.lengths.device)
    return (sequence.lengths[:, None] - places).clamp(min=0)


def mean_of(sequence: SequenceBatch) -> Tensor:
    """Return [batch, width], which is zero for an empty sequence."""
    return sequence.embeddings.sum(1) / sequence.lengths.clamp(min=1)[:, None]


def query_of(sequence: SequenceSchema, batch: Batch) -> Tensor:
    """Return the embedding [batch, width] of the feature whose keys a sequence shares."""
    assert sequence.query is not None
    return batch.embeddings[sequence.table][:, sequence.query]


def tables_with_means(schema: ModelSchema, batch: Batch) -> list[Tensor]:
    """Return `batch.embeddings`, with each sequence's mean as one more slot of its table."""
    tables = list(batch.embeddings)
    for sequence in schema.sequences:
        mean = mean_of(batch.sequences[sequence.name])
        tables[sequence.table] = torch.cat([tables[sequence.table], mean[:, None]], 1)
    return tables


def require_queries(model: str, schema: ModelSchema) -> None:
    """Raise unless there is a sequence, and every sequence has a query."""
    if not schema.sequences:
        raise InputError(
            f"--model {model} needs a sequence and a feature that attends to it, "
            "such as --sequence history:20 --share history=item_id"
        )
    for sequence in schema.sequences:
        if sequence.query is None:
            raise InputError(
                f'--model {model}: no feature attends to the sequence "{sequence.name}". '
                f"Name the one whose keys it holds with --share {sequence.name}=FEATURE, or leave it pooled."
            )
