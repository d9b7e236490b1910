"""A dump's labels and predictions, with what else is asked for about each instance."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from psgpu.analysis.field_segments import FieldSegments
from psgpu.analysis.scored_rows import Floats, ScoredRows
from psgpu.data.key_hash import hash_texts
from psgpu.dump.dump_block import ABSENT, ID, DumpBlock
from psgpu.dump.dump_reader import Dump
from psgpu.dump.shown_text import visible
from psgpu.errors import InputError, warn
from psgpu.native.pages import Growing
from psgpu.schema import Loss

Role = Literal["label", "prediction", "show"]

_LARGEST = float(np.finfo(np.float32).max)  # so that its square is finite
# The least value, the most, and the words for that.
_RANGES = {
    "binary": (0.0, 1.0, "from 0 to 1"),
    "squared": (-_LARGEST, _LARGEST, "a finite float32"),
    "show": (0.0, _LARGEST, "finite and at least 0"),
}


@dataclass(frozen=True, kw_only=True)
class Scores(ScoredRows):
    """Of the instances that have a label."""

    dump_name: str  # this and the next are for messages
    label_field: str
    loss: Loss  # if it is "binary", labels and predictions are from 0 to 1
    unlabelled: int  # the instances that are left out
    ids: NDArray[np.uint64]  # hashed; empty unless asked for
    by: FieldSegments | None  # named, for metrics of each
    groups: FieldSegments | None  # unnamed, for GAUC


def read_scores(
    dump: Dump,
    label: str,
    prediction: str,
    by: str | None = None,
    group: str | None = None,
    *,
    show: str | None = None,
    loss: Loss = "binary",
) -> Scores:
    """Read the fields with these names. There must be an instance with a label.

    An instance has none if its label is NaN, or if its `show` is 0.
    """
    reader = ScoreReader(dump, label, prediction, by, group, show=show, loss=loss)
    for block in dump.blocks(reader.wanted):
        if len(block.lines):
            reader.add(block)
    return reader.finish()


class ScoreReader:
    """Gathers scores from blocks that the caller reads, so that one reading of a dump can serve several ends."""

    def __init__(
        self,
        dump: Dump,
        label: str,
        prediction: str,
        by: str | None,
        group: str | None,
        *,
        ids: bool = False,
        show: str | None = None,
        loss: Loss = "binary",
    ) -> None:
        """The arguments are those of `read_scores`. With `ids`, the instance ids are kept too."""
        self.dump = dump
        self.wanted = {name for name in (label, prediction, by, group, show, ID if ids else None) if name}
        self._label = label
        self._prediction = prediction
        self._show = show
        self._loss: Loss = loss
        self._labels = Growing(np.float64)
        self._predictions = Growing(np.float64)
        self._shows = Growing(np.float64)
        self._ids = Growing(np.uint64) if ids else None
        self._segments = FieldSegments(dump, by, named=True) if by else None
        self._groups = FieldSegments(dump, group, named=False) if group else None
        self._unlabelled = 0

    def add(self, block: DumpBlock) -> NDArray[np.bool_] | None:
        """Add a block that has instances. Returns which of them have a label, or None if all have."""
        found = ScoredRows(
            labels=_numbers(self.dump, block, self._label, "label", self._loss),
            predictions=_numbers(self.dump, block, self._prediction, "prediction", self._loss),
            shows=_numbers(self.dump, block, self._show, "show", self._loss) if self._show else None,
        )
        kept = _labelled_instances(found)
        if kept is not None:
            found = found.take(kept)
        count = len(found.labels)
        self._unlabelled += len(block.lines) - count
        for division in (self._segments, self._groups):
            if division is not None:
                division.add(block, first_row=len(self._labels), kept=kept)
        self._labels.extend(count)[:] = found.labels
        self._predictions.extend(count)[:] = found.predictions
        if found.shows is not None:
            self._shows.extend(count)[:] = found.shows
        if self._ids is not None:
            if block.ids is None or not len(block.ids.data):
                raise InputError(f"{block.path}: its instances have no ids to join on")
            hashes = hash_texts(block.ids)
            self._ids.extend(count)[:] = hashes if kept is None else hashes[kept]
        return kept

    def finish(self) -> Scores:
        """Raises InputError if no instance had a label."""
        name = self.dump.name
        unlabelled = self._unlabelled
        total = unlabelled + len(self._labels)
        field = visible(self._label)
        if not total:
            raise InputError(f"{name} has no instances")
        if unlabelled == total:
            raise InputError(f'{name}: none of its {total:,} instances has a label in "{field}"')
        if unlabelled:
            warn(f'{name}: left out {unlabelled:,} of {total:,} instances, which have no label in "{field}"')
        self._warn_of_other_labels_prediction()
        return Scores(
            labels=self._labels.array,
            predictions=self._predictions.array,
            shows=self._shows.array if self._show else None,
            dump_name=name,
            label_field=field,
            loss=self._loss,
            unlabelled=unlabelled,
            ids=np.empty(0, np.uint64) if self._ids is None else self._ids.array,
            by=self._segments,
            groups=self._groups,
        )

    def _warn_of_other_labels_prediction(self) -> None:
        """`--label label_buy` alone measures the first label's prediction."""
        own = "prediction_" + self._label.removeprefix("label_")
        if self._label.startswith("label_") and self._prediction == "prediction" and own in self.dump.fields:
            fields = f'"{self._label}" is measured against "prediction", which is the first label\'s'
            warn(visible(f"{self.dump.name}: {fields}. Did you mean --prediction {own}?"))


def _labelled_instances(found: ScoredRows) -> NDArray[np.bool_] | None:
    """Return None if all have a label."""
    missing = np.isnan(found.labels)
    if found.shows is not None:
        missing |= found.shows == 0
    return ~missing if missing.any() else None


def _numbers(dump: Dump, block: DumpBlock, name: str, role: Role, loss: Loss) -> Floats:
    """One value for each instance, in the range of its role. A label may also be NaN.

    Of a prediction with two values it is the second, as in Paddle. A binary label of -1 is read as 0.
    """
    if name not in block.fields:
        raise dump.missing_field_error(name, block)
    column = block.fields[name]
    fewest_values = column.counts.min()
    if fewest_values == ABSENT:
        raise dump.missing_field_error(name, block, int(column.counts.argmin()))

    def error_at(row: int, problem: str) -> InputError:
        return InputError(f'{block.path}:{block.lines[row]}: "{visible(name)}" {problem}')

    # The outer tests are cheap, and nearly every block passes them.
    values = column.values
    if fewest_values != 1 or len(values) != len(column.counts):
        most_values = 2 if role == "prediction" and loss == "binary" else 1
        wrong = np.flatnonzero((column.counts < 1) | (column.counts > most_values))
        if len(wrong):
            raise error_at(wrong[0], f"has {column.counts[wrong[0]]} values, and a {role} has one")
        values = values[column.offsets[1:] - 1]
    least, most, rule = _RANGES["show" if role == "show" else loss]
    if not (values.min() >= least and values.max() <= most):  # NaN fails it too
        if role == "label" and loss == "binary":
            values = np.where(values == -1, 0, values)
        is_right = (values >= least) & (values <= most)
        if role == "label":
            is_right |= np.isnan(values)
        wrong = np.flatnonzero(~is_right)
        if len(wrong):
            may_be_squared = loss == "binary" and role != "show" and np.isfinite(values[wrong[0]])
            hint = ". If the label is a number and not a click, give --loss squared." if may_be_squared else ""
            raise error_at(wrong[0], f"is {values[wrong[0]]:g}, and a {role} is {rule}{hint}")
    return values
