"""Two runs, A and B, joined on their instance ids."""

from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np

from psgpu.analysis.field_differences import compare_fields
from psgpu.analysis.gauc_change import gauc_change, group_aucs_of
from psgpu.analysis.id_join import Ids, RowNumbers, join_ids
from psgpu.analysis.instance_store import InstanceStore, share_count
from psgpu.analysis.metric_changes import changes, value_changes
from psgpu.analysis.metrics import as_count
from psgpu.analysis.scored_rows import Floats
from psgpu.analysis.scores import ScoreReader, Scores
from psgpu.dump.dump_block import AllFields
from psgpu.dump.dump_reader import Dump, share_values
from psgpu.errors import InputError, warn
from psgpu.schema import Loss

# By the target's loss: the metric whose change orders the segments.
LOSS_METRICS: dict[Loss, str] = {"binary": "logloss", "squared": "mse"}


class Pairing(NamedTuple):
    """The instances that each run has once and with the same label, in A's order."""

    a: Scores
    b: Scores
    rows_in_a: RowNumbers
    rows_in_b: RowNumbers
    left_out: dict[str, Ids]  # the other ids, by the reason


def compare(
    dumps: tuple[Dump, Dump],
    label: str,
    prediction: str,
    by: str | None,
    tolerance: float,
    top: int,
    *,
    group: str | None = None,
    loss: Loss = "binary",
    shows: tuple[str | None, str | None] = (None, None),
) -> dict[str, Any]:
    """What `psgpu-dump diff --json` prints. Its lists of ids, segments and instances have at most `top` entries.

    Ids that are repeated in either run are left out, and from the metrics also those whose labels differ.
    `shows` names each dump's field of impressions. Each dump is read once.
    """
    dump_a, dump_b = dumps
    share_values(dump_a, dump_b)
    shares = share_count(dumps)
    a, store_a = _read(ScoreReader(dump_a, label, prediction, by, group, ids=True, show=shows[0], loss=loss), shares)
    b, store_b = _read(ScoreReader(dump_b, label, prediction, None, group, ids=True, show=shows[1], loss=loss), shares)
    pairing = pair_instances(a, b)
    gaps = np.abs(b.predictions[pairing.rows_in_b] - a.predictions[pairing.rows_in_a])
    moved = _largest(gaps, tolerance, top)

    listed_ids = [a.ids[pairing.rows_in_a[moved]], *(ids[:top] for ids in pairing.left_out.values())]
    differences = compare_fields(store_a, store_b, tolerance, np.concatenate(listed_ids))
    id_texts = differences.id_texts
    return {
        **metric_changes(pairing),
        "ids": {
            reason: {"count": len(ids), "examples": [id_texts[id_] for id_ in ids[:top].tolist()]}
            for reason, ids in pairing.left_out.items()
        },
        "segments": changed_segments(pairing)[:top],
        "instances": [
            {
                "ins_id": id_texts[int(a.ids[row_in_a])],
                "label": float(a.labels[row_in_a]),
                "a": float(a.predictions[row_in_a]),
                "b": float(b.predictions[row_in_b]),
            }
            for row_in_a, row_in_b in zip(pairing.rows_in_a[moved], pairing.rows_in_b[moved], strict=True)
        ],
        "first_different_field": differences.first_different,
        "fields": {name: asdict(field) for name, field in differences.fields.items()},
        "fields_in_one_run": [name for dump in dumps for name in dump.fields if name not in differences.fields],
    }


def pair_instances(a: Scores, b: Scores) -> Pairing:
    """The scores must have ids. Raises InputError if that leaves no instance."""
    join = join_ids(a.ids, b.ids)
    if not len(join.rows_in_a):
        raise InputError(f"{a.dump_name} and {b.dump_name} have no id that each has once")
    same_label = a.labels[join.rows_in_a] == b.labels[join.rows_in_b]
    if not same_label.any():
        raise InputError(f'"{a.label_field}" differs for every joined instance, so the runs cannot be compared')
    left_out = join.left_out | {"labels_differ": a.ids[join.rows_in_a[~same_label]]}
    if (a.shows is None) != (b.shows is None):
        warn(
            f"only one of {a.dump_name} and {b.dump_name} has impressions, so their comparison counts each sample once"
        )
        a = replace(a, shows=None)
        b = replace(b, shows=None)
    return Pairing(a, b, join.rows_in_a[same_label], join.rows_in_b[same_label], left_out)


def metric_changes(pairing: Pairing) -> dict[str, Any]:
    """The number of instances as "samples", and the change of each metric. GAUC is one if the scores have groups."""
    a, b, rows_in_a, rows_in_b, _ = pairing
    result = _changes_of(a, rows_in_a, b.predictions[rows_in_b])
    if a.groups is not None:
        result["gauc"] = gauc_change(group_aucs_of(a, rows_in_a), group_aucs_of(b, rows_in_b))
    return result


def changed_segments(pairing: Pairing) -> list[dict[str, Any]]:
    """A's segments whose loss changed, ordered by their part in the change of the total loss."""
    a = pairing.a
    if a.by is None:
        return []
    predictions_b = np.full(len(a.ids), np.nan)  # by A's rows; NaN for an instance that is left out
    predictions_b[pairing.rows_in_a] = pairing.b.predictions[pairing.rows_in_b]
    loss = LOSS_METRICS[a.loss]
    segments: list[dict[str, Any]] = []
    for heading, all_rows in zip(a.by.headings(), a.by.split(), strict=True):
        rows = all_rows[~np.isnan(predictions_b[all_rows])]
        if not len(rows):
            continue
        segment: dict[str, Any] = heading | _changes_of(a, rows, predictions_b[rows])
        if segment[loss]["change"] != 0:
            segments.append(segment)
    return sorted(
        segments, key=lambda segment: -abs(segment[loss]["change"]) * segment.get("shows", segment["samples"])
    )


def _changes_of(a: Scores, rows: RowNumbers, predictions_b: Floats) -> dict[str, Any]:
    measure = changes if a.loss == "binary" else value_changes
    if a.shows is None:
        return measure(a.labels[rows], a.predictions[rows], predictions_b)
    shows = a.shows[rows]
    return measure(a.labels[rows], a.predictions[rows], predictions_b, shows) | {"shows": as_count(shows.sum())}


def _read(reader: ScoreReader, shares: int) -> tuple[Scores, InstanceStore]:
    store = InstanceStore(reader.dump, shares)
    for block in reader.dump.blocks(AllFields(besides=reader.wanted)):
        if len(block.lines):
            labelled = reader.add(block)
            store.add(block, labelled)
    return reader.finish(), store


def _largest(gaps: Floats, tolerance: float, top: int) -> RowNumbers:
    """The positions of the `top` largest gaps above the tolerance, largest first."""
    above = np.flatnonzero(gaps > tolerance)
    if 0 < top < len(above):  # sorting them all would take longer than all else that is done with them
        least = np.partition(gaps[above], -top)[-top]
        above = above[gaps[above] >= least]
    return above[np.argsort(-gaps[above], kind="stable")[:top]]
