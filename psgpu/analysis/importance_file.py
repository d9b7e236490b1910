"""importance.json: how much worse a model predicts when a feature's values are shuffled among the samples.

These classes are the stored format. A reader ignores fields that it does not know, so a new one needs a default.
"""

import json
import sys
from dataclasses import asdict, dataclass
from typing import Annotated

import msgspec

from psgpu.checkpoint.files.checked_files import replace_file
from psgpu.checkpoint.records import Count
from psgpu.checkpoint.versions import StoredFormat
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


@dataclass(frozen=True, kw_only=True)
class LabelImportance:
    name: str
    loss: Loss  # "binary" is measured by the logloss, and "squared" by the mean squared error
    samples: Count  # those that have this label
    base_loss: Finite | None  # with nothing shuffled; None without samples
    base_auc: Finite | None  # likewise; also None for a squared loss, and for one class only
    features: tuple[FeatureImportance, ...]  # the greatest rise of the loss first; none without samples


@dataclass(frozen=True, kw_only=True)
class Importance:
    samples: Count  # those that were measured
    samples_in_data: Count  # those with a label, from which they were drawn
    repeats: Count  # shuffles of each feature
    labels: tuple[LabelImportance, ...]


def write_importance(file: Location, importance: Importance) -> None:
    """The file appears whole or not at all. It has no checksum, so that users' tools may write it anew."""
    content = {"format": _FORMAT_NAME, "version": _FORMAT.version, **asdict(importance)}
    replace_file(file, (json.dumps(content, indent=1, allow_nan=False) + "\n").encode())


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
