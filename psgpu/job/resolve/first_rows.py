"""What the first rows of the training data say against a job's options."""

import numpy as np

from psgpu.config.job import JobOptions
from psgpu.data.columns import LABEL, Columns, label_columns
from psgpu.data.first_samples import SAMPLED_ROWS
from psgpu.data.samples import Samples
from psgpu.errors import InputError, listing, warn
from psgpu.job.resolve.label_leaks import warn_of_leaks
from psgpu.schema import Schema


def check_first_rows(options: JobOptions, columns: Columns, samples: Samples, is_dry_run: bool) -> None:
    """Raise where the job would learn something wrong, and warn where later rows may still prove it right."""
    schema = columns.schema
    if options.negative_rate < 1:
        _check_has_negatives(schema, samples)
    if options.model == "esmm" and [target.loss for target in schema.targets] == ["binary", "binary"]:
        _check_conversions(schema, samples)
    _warn_of_absent_labels(schema, samples)
    _warn_of_unsplit_lists(columns, samples)
    if is_dry_run or len(samples) == SAMPLED_ROWS:  # a short job soon says the same of all its rows
        _warn_of_one_class(schema, samples)
    warn_of_leaks(columns, samples)
    if options.model == "deepfm" and len(schema.features) == 1:
        warn(
            f'--model deepfm multiplies pairs of sparse slots, and "{schema.sparse[0]}" is the only one. '
            "If each position of a libsvm line is a field, give --format libsvm-positions."
        )


def _check_has_negatives(schema: Schema, samples: Samples) -> None:
    clicks = samples.values[:, LABEL]
    is_soft = ((clicks > 0) & (clicks < 1)).any()
    if schema.targets[0].loss != "binary" or schema.click_counts or is_soft:
        raise InputError(f'--negative-rate needs a first label that is 0 or 1, which "{schema.label}" is not')


def _check_conversions(schema: Schema, samples: Samples) -> None:
    """The second label of `esmm` means a click and a conversion, so samples without a click have it too."""
    click, conversion = (target.name for target in schema.targets)
    clicks, conversions = samples.values[:, label_columns(schema)].T
    without_click = conversions[clicks == 0]
    if len(without_click) and np.isnan(without_click).all():
        raise InputError(
            f'--model esmm needs "{conversion}" to be 0 where "{click}" is 0, and in the first rows it is missing '
            "there. Fill in 0, or use --model mmoe, which then learns the conversion rate of a click."
        )
    if unclicked := int((conversions > clicks).sum()):
        warn(
            f'--model esmm expects "{conversion}" only after "{click}", and {unclicked:,} of the first '
            f"{len(samples):,} rows have it without. Does --label name the click first?"
        )


def _warn_of_absent_labels(schema: Schema, samples: Samples) -> None:
    for target, column in zip(schema.targets, label_columns(schema), strict=True):
        if np.isnan(samples.values[:, column]).all():
            warn(f'the label "{target.name}" is missing in all of the first {len(samples):,} rows')


def _warn_of_one_class(schema: Schema, samples: Samples) -> None:
    for target, column in zip(schema.targets, label_columns(schema), strict=True):
        labels = np.unique(samples.values[:, column])
        if target.loss == "binary" and not schema.click_counts and labels[~np.isnan(labels)].tolist() in ([0], [1]):
            advice = "Is --positive spelled as in the data?" if schema.positive else "Is the data sorted by it?"
            warn(f'the label "{target.name}" has one class only in the first {len(samples):,} rows. {advice}')


def _warn_of_unsplit_lists(columns: Columns, samples: Samples) -> None:
    """With a wrong separator or none, each cell is one key."""
    unsplit = []
    for feature in columns.schema.features:
        expects_lists = feature.length > 1 or feature.pooling == "mean" or feature.separator is not None
        keeps_several = feature.length != 1
        if expects_lists and keeps_several and samples.sizes[:, columns.keys.index(feature.name)].max() == 1:
            unsplit.append(feature.name)
    if unsplit:
        warn(
            f"in the first {len(samples):,} rows, these features never have more than one key: {listing(unsplit)}. "
            "If they are lists in text, --lists must give their separator."
        )
