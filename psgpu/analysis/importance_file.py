"""importance.json: how much worse a model predicts when a feature's values are shuffled among the samples.

These classes are the stored format. A reader ignores fields that it does not know, so a new one needs a default.
"""

import json
import sys
from dataclasses import asdict, dataclass
from typing import Annotated, Literal

import msgspec

from psgpu.checkpoint.files.checked_files import replace_file
from psgpu.checkpoint.manifest import ROOT_SCOPE, Checkpoint
from psgpu.checkpoint.records import Count
from psgpu.checkpoint.versions import StoredFormat
from psgpu.dump.shown_text import visible
from psgpu.errors import InputError
from psgpu.schema import Loss
from psgpu.system.storage import Location, reading

IMPORTANCE = "importance.json"  # its name in the output of psgpu-predict

_FORMAT_NAME = "psgpu-importance"
_FORMAT = StoredFormat()

Finite = Annotated[float, msgspec.Meta(ge=-sys.float_info.max, le=sys.float_info.max)]


@dataclass(frozen=True, kw_only=True)
class Estimate:
    value: Finite
    interval: tuple[Finite, Finite] | None  # of 95%; None if the samples are too few to give one


@dataclass(frozen=True, kw_only=True)
class FeatureImportance:
    """Above 0, the model has done worse with the feature shuffled."""

    name: str
    loss_rise: Estimate
    auc_fall: Estimate | None  # None where the label has no AUC
    derived: tuple[str, ...] = ()  # the features that are made of it, and have changed with it

    @property
    def helps(self) -> Literal["yes", "no", "unclear"]:
        if self.loss_rise.interval is None:
            return "unclear"
        low, high = self.loss_rise.interval
        if low > 0:
            return "yes"
        return "no" if high <= 0 else "unclear"


@dataclass(frozen=True, kw_only=True)
class LabelImportance:
    name: str
    loss: Loss  # "binary" is measured by the logloss, and "squared" by the mean squared error
    samples: Count  # those that have this label
    base_loss: Finite | None  # with nothing shuffled; None without samples
    base_auc: Finite | None  # likewise; also None for a squared loss, and for one class only
    features: tuple[FeatureImportance, ...]  # the greatest rise of the loss first; none without samples


@dataclass(frozen=True, kw_only=True)
class Model:
    checkpoint: str  # where it was, for people to read
    weights: str  # the checksum of its dense weights, which tells it from other models and stays when it is moved

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Model":
        return cls(checkpoint=visible(str(checkpoint.directory.absolute())), weights=checkpoint.file(ROOT_SCOPE).xxh3)


@dataclass(frozen=True, kw_only=True)
class Importance:
    samples: Count  # those that were measured
    samples_in_data: Count  # those with a label, from which they were drawn
    repeats: Count  # shuffles of each feature
    labels: tuple[LabelImportance, ...]
    model: Model | None = None

    def advice_on_intervals(self, label: LabelImportance) -> str | None:
        """What to do if some of the label's features have no interval."""
        if all(feature.loss_rise.interval for feature in label.features):
            return None
        if self.repeats == 1:
            return "An interval needs more samples."
        return f"An interval needs more samples, or fewer --importance-repeats than {self.repeats}."


def write_importance(file: Location, importance: Importance) -> None:
    """The file appears whole or not at all. It has no checksum, so that users' tools may write it anew."""
    content = {"format": _FORMAT_NAME, "version": _FORMAT.version, **asdict(importance)}
    replace_file(file, (json.dumps(content, indent=1, allow_nan=False) + "\n").encode())


def is_importance_file(file: Location) -> bool:
    """Whether it is there and has our format, of whatever version. Users may have their own of that name."""
    try:
        with reading(file):
            content = msgspec.json.decode(file.read()) if file.kind == "file" else None
    except (InputError, msgspec.DecodeError, UnicodeError, RecursionError):
        return False
    return isinstance(content, dict) and content.get("format") == _FORMAT_NAME


def read_importance(file: Location) -> Importance:
    """Raise InputError for a file that is missing, damaged, of another kind, or of a later release."""
    with reading(file):
        text = file.read()
    try:
        content = msgspec.json.decode(text)
        if not isinstance(content, dict) or content.get("format") != _FORMAT_NAME:
            raise InputError(f"{file}: not written by psgpu-predict --importance")
        version = _FORMAT.check(content.get("version"), file)
        return msgspec.convert(_FORMAT.upgrade(content, version), Importance)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InputError(f"{file}: damaged: {error}") from None
