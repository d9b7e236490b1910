"""From --label, --loss and --loss-weight to the targets."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from psgpu.config.job import JobOptions
from psgpu.data.detect.names import Names
from psgpu.errors import InputError, listing, nearest
from psgpu.schema import Schema, Target

Value = TypeVar("Value")


def label_names(label: str) -> list[str]:
    """Return the names in the value of --label."""
    return [name.strip() for name in label.split(",") if name.strip()]


def choose_targets(config: JobOptions, names: Names, needs_label: bool, earlier: Schema | None) -> tuple[Target, ...]:
    """Without `needs_label`, a label may be absent from the data. `earlier` is a checkpoint's schema."""
    labels = _choose_labels(config.label, names, needs_label, earlier)
    if not labels:
        raise InputError(f'no slot is named "label" or "click"; name one with --label. Slots: {listing(names.slots)}')
    for label in labels:
        if labels.count(label) > 1:
            raise InputError(f'--label names "{label}" twice')
    losses = _by_label("--loss", config.loss, labels)
    weights = _by_label("--loss-weight", config.loss_weight, labels)
    targets = tuple(Target(name=name, loss=losses.get(name, "binary"), weight=weights.get(name, 1)) for name in labels)
    if not any(target.weight for target in targets):
        raise InputError("--loss-weight is 0 for every label, so nothing would be learned")
    return targets


def _choose_labels(label: str | None, names: Names, needs_label: bool, earlier: Schema | None) -> list[str]:
    if label is None:
        usual = names.role("--label", None, "label", "click")
        return [usual] if usual else []
    if earlier and label == ",".join(target.name for target in earlier.targets):
        given = [target.name for target in earlier.targets]
    elif names.find(label):  # a column's name may have a comma
        given = [label]
    else:
        given = label_names(label)
    if needs_label:
        return [names.require("--label", name) for name in given]
    return [names.find(name) or name for name in given]


def _by_label(flag: str, given: Mapping[str, Value], labels: Sequence[str]) -> dict[str, Value]:
    """Return the entries under the labels' own spellings."""
    known = Names.of(labels)
    entries = {}
    for name, value in given.items():
        label = known.find(name)
        if label is None:
            raise InputError(f'{flag}: "{name}" is not a label.{nearest(name, labels)} Labels: {listing(labels)}')
        entries[label] = value
    return entries
