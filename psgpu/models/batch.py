"""The input of a model's forward."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from psgpu.data.columns import DENSE, label_columns, length_columns
from psgpu.schema import Schema

_NOTHING = torch.empty(0)


class SequenceBatch(NamedTuple):
    embeddings: Tensor  # [batch, length, width]: oldest first, and zero past the end
    lengths: Tensor  # int64 [batch]


class Batch(NamedTuple):
    """Later releases may add fields: use them by name. The methods are psgpu's own, and not public."""

    embeddings: tuple[Tensor, ...]  # pooled [batch, slots, width] for each table, in id order
    dense: Tensor  # [batch, values]
    label: Tensor  # [batch]: the first column of `labels`
    weight: Tensor  # [batch]; 0 for padding
    sequences: Mapping[str, SequenceBatch] = {}
    labels: Tensor = _NOTHING  # [batch, targets]; 0 where a label is missing
    labelled: Tensor = _NOTHING  # bool [batch, targets]: false for a missing label, and for padding

    @classmethod
    def padding(cls, schema: Schema, size: int, device: torch.device) -> "Batch":
        """Return a batch of the right shapes that holds no sample."""
        widths = {table.id: table.width for table in schema.tables}
        with device:
            batch = cls.of_values(
                schema,
                click=torch.zeros(size),
                show=torch.zeros(size),
                weight=torch.zeros(size),
                others=torch.zeros(size, length_columns(schema).stop - DENSE),
                real=torch.zeros(size, dtype=torch.bool),
            )
            pooled = [torch.zeros(size, len(table.slots), table.width) for table in schema.tables]
            unpooled = [torch.zeros(size, feature.length, widths[feature.table]) for feature in schema.sequences]
        return batch.with_lookups(pooled + unpooled)

    @classmethod
    def of_values(
        cls, schema: Schema, *, click: Tensor, show: Tensor, weight: Tensor, others: Tensor, real: Tensor
    ) -> "Batch":
        """Return a batch without embeddings, from the columns of `Samples.values`. It may share their memory.

        `others` are the columns from DENSE to the end of `length_columns`. `real` is false for padding.
        """
        batch = cls((), dense=others, label=click, weight=weight, labels=click[:, None], labelled=real[:, None])
        if others.shape[1] == schema.dense_dim:
            return batch
        if not schema.has_plain_label:
            labels = _columns(others, label_columns(schema))
            labelled = ~labels.isnan() & real[:, None]
            if schema.click_counts:
                labelled &= show[:, None] > 0
                labels = _as_rates(schema, labels, show)
            labels = labels.where(labelled, 0)
            batch = batch._replace(label=labels[:, 0], labels=labels, labelled=labelled)
        sequences = _without_embeddings(schema, lengths=_columns(others, length_columns(schema)))
        return batch._replace(dense=others[:, : schema.dense_dim].contiguous(), sequences=sequences)

    def with_label_masked(self) -> "Batch":
        """Return a batch whose plain label may be NaN with 0 there, and not `labelled`."""
        is_missing = self.label.isnan()
        label = self.label.masked_fill(is_missing, 0)
        return self._replace(label=label, labels=label[:, None], labelled=self.labelled & ~is_missing[:, None])

    def lookups(self) -> tuple[Tensor, ...]:
        """Return all that comes from the rows: each table's pooled embeddings, and then each sequence's."""
        return (*self.embeddings, *(sequence.embeddings for sequence in self.sequences.values()))

    def with_lookups(self, lookups: Iterable[Tensor]) -> "Batch":
        tensors = tuple(lookups)
        if not self.sequences:
            return self._replace(embeddings=tensors)
        tables = len(tensors) - len(self.sequences)
        sequences = {
            name: SequenceBatch(embeddings, sequence.lengths)
            for (name, sequence), embeddings in zip(self.sequences.items(), tensors[tables:], strict=True)
        }
        return self._replace(embeddings=tensors[:tables], sequences=sequences)

    def without_lookups(self) -> "Batch":
        """Return the batch as a later stage of a pipeline gets it."""
        return self.with_lookups([_NOTHING] * len(self.sequences))

    def split(self, count: int) -> list["Batch"]:
        """Return views of `count` equal parts. The batch's size is a multiple of that."""
        if count == 1:
            return [self]
        size = len(self.label) // count
        return [self._rows(slice(start, start + size)) for start in range(0, len(self.label), size)]

    def pack(self, share: Tensor) -> Tensor:
        """Return all but the embeddings as one tensor [batch, columns], with each sample's `share` of the loss."""
        lengths = [sequence.lengths.float() for sequence in self.sequences.values()]
        return torch.column_stack([share, self.weight, self.labels, self.labelled.float(), *lengths, self.dense])

    @classmethod
    def unpack(cls, schema: Schema, packed: Tensor) -> tuple["Batch", Tensor]:
        """Return the batch, without embeddings, and the shares that `pack` was given."""
        targets = len(schema.targets)
        widths = [1, 1, targets, targets, len(schema.sequences), schema.dense_dim]
        share, weight, labels, labelled, lengths, dense = packed.split(widths, dim=1)
        batch = cls(
            embeddings=(),
            dense=dense,
            label=labels[:, 0],
            weight=weight[:, 0],
            sequences=_without_embeddings(schema, lengths),
            labels=labels,
            labelled=labelled.bool(),
        )
        return batch, share[:, 0]

    def _rows(self, rows: slice) -> "Batch":
        return Batch(
            embeddings=tuple(table[rows] for table in self.embeddings),
            dense=self.dense[rows],
            label=self.label[rows],
            weight=self.weight[rows],
            sequences={
                name: SequenceBatch(sequence.embeddings[rows], sequence.lengths[rows])
                for name, sequence in self.sequences.items()
            },
            labels=self.labels[rows],
            labelled=self.labelled[rows],
        )


def _columns(others: Tensor, columns: range) -> Tensor:
    return others[:, columns.start - DENSE : columns.stop - DENSE]


def _as_rates(schema: Schema, labels: Tensor, show: Tensor) -> Tensor:
    """Divide the counts of the binary targets by the shows."""
    targets = zip(schema.targets, labels.unbind(1), strict=True)
    return torch.stack([label / show if target.loss == "binary" else label for target, label in targets], dim=1)


def _without_embeddings(schema: Schema, lengths: Tensor) -> dict[str, SequenceBatch]:
    """`lengths` is [batch, sequences]."""
    return {
        feature.name: SequenceBatch(_NOTHING, lengths[:, column].long())
        for column, feature in enumerate(schema.sequences)
    }
