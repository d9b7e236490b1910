"""The content of summary.json, and the settings that have no part in it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from psgpu.config.life_cycle import LifeCycle
from psgpu.config.options import flag
from psgpu.config.paddle.descriptor import Descriptor
from psgpu.errors import warn
from psgpu.job.resolve.request import Request
from psgpu.worker.job_plan import JobPlan
from psgpu.worker.job_state import JobState, best_epoch, deciding_metric

_VERSION = 1


def make_summary(
    plan: JobPlan, state: JobState, *, profiles: list[dict[str, Any]], table_sizes: Mapping[int, dict[str, int]]
) -> dict[str, Any]:
    """Its `train` and `eval` are those of the epoch that the job has kept: the best one, or the last.

    A job with --watch has no epoch, and `watch` in their place.
    """
    epochs: list[dict[str, Any]] = [{} for _ in range(state.ended[-1].epoch if state.ended else 0)]
    for end in state.ended:
        epochs[end.epoch - 1][end.phase.label] = _with_labels(end.metrics, plan.schema.label)
    stops_early = plan.schedule.patience > 0
    kept = best_epoch(state.ended, plan.schedule.stop_metric) if stops_early else len(epochs)

    summary: dict[str, Any] = {"version": _VERSION}
    if ledger := state.ledger:
        summary["watch"] = {
            "files": ledger.files_begun,
            "samples": ledger.samples,
            "passes": state.passes,
            "days": ledger.days,
        }
    else:
        summary |= epochs[kept - 1]
    summary["tables"] = {str(table.id): table_sizes[table.id] for table in plan.descriptor.tables}
    for table in plan.descriptor.tables:
        if plan.schedule.admit_after:
            summary["tables"][str(table.id)]["keys_not_admitted"] = state.not_admitted[table.id]
        if plan.schedule.max_keys:
            summary["tables"][str(table.id)]["keys_evicted"] = state.evicted[table.id]
    if stops_early:
        summary["best_epoch"] = kept
        summary["early_stop_metric"] = deciding_metric(state.ended, plan.schedule.stop_metric)
    if state.keys_found is not None:
        summary["keys_found"] = state.keys_found
    summary["epochs"] = epochs
    summary["workers"] = profiles
    return summary


def _with_labels(metrics: dict[str, Any], label: str) -> dict[str, Any]:
    """A resumed job may have phases from a release whose checkpoints hold no `labels`."""
    if "labels" in metrics:
        return metrics
    own = {name: value for name, value in metrics.items() if name not in ("bad_lines", "seconds")}
    return metrics | {"labels": {label: own}}


def warn_of_other_thresholds(plan: JobPlan, servers: Descriptor) -> None:
    """A job shrinks and publishes by its own thresholds, and what it deletes is gone."""
    ends_days = plan.schedule.end_of_day or (plan.watch is not None and plan.watch.day_offset is not None)
    if not (ends_days or plan.schedule.publish_to):
        return
    served = {table.id: table for table in servers.tables}
    names = [field.name for field in dataclasses.fields(LifeCycle)]
    differences = [
        f"{flag(name)} {getattr(table, name):g}, not {getattr(served[table.id], name):g}"
        for table in plan.descriptor.tables
        for name in names
        if getattr(table, name) != getattr(served[table.id], name)
    ]
    if differences:
        warn(f"the job's thresholds apply, and not the servers': {'; '.join(dict.fromkeys(differences))}")


def warn_of_unused_settings(plan: JobPlan, request: Request) -> None:
    warn(plan.descriptor.warning)
    if not (request.options.table_dir or plan.uses_running_servers):
        warn(plan.descriptor.ssd_warning("--cache-memory with --table-dir"))
    warn(request.trainer_warning)
    if plan.data.columns.group and not any(plan.measures_groups(phase) for phase in plan.schedule.phases):
        warn("--group has no effect, as the data has no binary label")
