"""The labels, shows and weights of parsed samples: their defaults, their limits, and the click that rows count."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from psgpu.data.columns import LABEL, SHOW, WEIGHT, Columns, label_columns
from psgpu.data.samples import Refused
from psgpu.native.jit import at, kernel

Values = NDArray[np.float32]  # those of `Samples`


class _Check(NamedTuple):
    role: str
    slot: str | None
    column: int
    allowed: str  # in words
    is_wrong: NDArray[np.bool_]  # for each sample


class Labels:
    def __init__(self, columns: Columns) -> None:
        self._schema = columns.schema
        self._has_plain_label = self._schema.has_plain_label
        self._are_optional = columns.labels_are_optional
        targets = list(zip(self._schema.targets, label_columns(self._schema), strict=True))
        self._present = [(target, column) for target, column in targets if target.name in columns.values]
        self._absent = [column for target, column in targets if target.name not in columns.values]

    def set_defaults(self, values: Values) -> None:
        """Set what the data need not have."""
        _set_defaults(values)
        if not self._has_plain_label:
            values[:, self._absent] = np.nan

    def settle(self, values: Values) -> Refused | None:
        """Finish the values in place. Return the samples in which one is missing or out of range, if there are any."""
        if self._has_plain_label and _settle_plain_labels(values):
            return None
        if self._are_optional:
            self._settle_optional(values)
            return None
        checks = [*self._settle_labels(values), *self._check_show_and_weight(values)]
        if not self._has_plain_label:
            self._count_clicks(values)
        is_wrong = np.any([check.is_wrong for check in checks], axis=0)
        if not is_wrong.any():
            return None

        def explain(row: int) -> str:
            check = next(check for check in checks if check.is_wrong[row])
            value = values[row, check.column]
            found = "is missing" if np.isnan(value) else f"holds {value:g}"
            return f'slot "{check.slot}" is the {check.role} and {found}; it must be {check.allowed}'

        return Refused(is_wrong, explain)

    def _settle_optional(self, values: Values) -> None:
        """A prediction needs no label, show or weight. A row of counts without its shows has no labels."""
        for check in self._check_show_and_weight(values):
            is_count = check.column == SHOW and self._schema.click_counts
            values[check.is_wrong, check.column] = 0 if is_count else 1
        for check in self._settle_labels(values):
            values[check.is_wrong, check.column] = np.nan
        if not self._has_plain_label:
            self._count_clicks(values)

    def _settle_labels(self, values: Values) -> list[_Check]:
        schema = self._schema
        checks = []
        for target, column in self._present:
            labels = values[:, column]
            if target.loss == "squared":
                allowed = "a number"
                is_wrong = np.zeros(len(values), bool)
            elif schema.click_counts:
                allowed = f'from 0 to the sample\'s "{schema.show}"'
                is_wrong = (labels < 0) | (labels > values[:, SHOW])
            else:
                labels[labels == -1] = 0
                allowed = "from 0 to 1, or -1"
                is_wrong = (labels < 0) | (labels > 1)
                if (labels > 1).any():
                    allowed += (
                        f". For counts give --show and --click-counts, and for amounts --loss {target.name}=squared"
                    )
            if len(schema.targets) == 1:
                is_wrong |= np.isnan(labels)
            checks.append(_Check("label", target.name, column, allowed, is_wrong))
        return checks

    def _check_show_and_weight(self, values: Values) -> list[_Check]:
        """Any comparison with NaN is false, so this also finds what is missing."""
        roles = [("show", self._schema.show, SHOW), ("weight", self._schema.weight, WEIGHT)]
        return [_Check(role, slot, column, "at least 0", ~(values[:, column] >= 0)) for role, slot, column in roles]

    def _count_clicks(self, values: Values) -> None:
        """An amount is no click. A row of counts stands for as many samples as it has shows."""
        if self._schema.targets[0].loss == "binary":
            values[:, LABEL] = np.nan_to_num(values[:, label_columns(self._schema).start])
        if self._schema.click_counts:
            is_valid = (values[:, SHOW] >= 0) & (values[:, WEIGHT] >= 0)  # the others' values go into messages
            values[is_valid, WEIGHT] *= values[is_valid, SHOW]


@kernel
def _set_defaults(values: Values) -> None:
    for sample in range(len(values)):
        row = at(values, sample * values.shape[1])
        row[LABEL] = 0
        row[SHOW] = 1
        row[WEIGHT] = 1


@kernel
def _settle_plain_labels(values: Values) -> bool:
    """Replace the label -1 by 0. Return whether all labels, shows and weights are then present and in range."""
    all_right = True
    for sample in range(len(values)):
        row = at(values, sample * values.shape[1])
        label = np.float32(0) if row[LABEL] == -1 else row[LABEL]
        row[LABEL] = label
        all_right &= (label >= 0) & (label <= 1) & (row[SHOW] >= 0) & (row[WEIGHT] >= 0)
    return all_right
