"""How a job has measured a label, so that the metrics of its dump can be the job's."""

from typing import NamedTuple

from psgpu.analysis.job_history import LabelHistory, read_history
from psgpu.analysis.job_output import output_around
from psgpu.dump.dump_reader import Dump
from psgpu.dump.shown_text import visible
from psgpu.errors import InputError, warn
from psgpu.schema import Loss


class JobLabel(NamedTuple):
    """The defaults are those of a label that no job describes."""

    loss: Loss | None = None
    show: str | None = None  # the field with each sample's impressions
    why_unweighted: str | None = None  # if the job has counted impressions, and there is no such field


def job_label(dump: Dump, field: str, show: str | None) -> JobLabel:
    """For the label in that field of the dump. `show` is the user's, which wins.

    Warns if the samples cannot be weighted as the job has weighted them.
    """
    history = _history_of(_histories_around(dump), field)
    if history is None:
        return JobLabel(show=show)
    column = history.show_column
    if show or column is None:
        return JobLabel(history.loss, show)
    if column in dump.first_fields:
        return JobLabel(history.loss, column)
    reason = visible(
        f'{dump.name}: its job weights each sample by its impressions, and the dump has no field "{column}". So each '
        f'sample of "{field}" counts once here, and the metrics are not the job\'s. '
        "Add the column of impressions to --dump-fields, or name its field with --show"
    )
    warn(reason)
    return JobLabel(history.loss, why_unweighted=reason)


def _histories_around(dump: Dump) -> dict[str, LabelHistory]:
    """Whoever may read a dump need not be allowed to read the rest of its job's output."""
    try:
        output = output_around(dump)
        return read_history(output, warns=False) if output else {}
    except InputError as error:
        warn(f"{error}. So the job's loss and weights are unknown; --loss and --show give them.")
        return {}


def _history_of(histories: dict[str, LabelHistory], field: str) -> LabelHistory | None:
    if field == "label":
        return next(iter(histories.values()), None)
    if field.startswith("label_") and field.removeprefix("label_") in histories:
        return histories[field.removeprefix("label_")]
    own_column = histories.get(field)  # of a binary label it may have counts, which are not what the job measures
    return own_column if own_column and own_column.loss == "squared" else None
