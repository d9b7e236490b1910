"""The settings in which a job differs from the one that `--init-from` names."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from psgpu.config import sections
from psgpu.config.job import JobOptions
from psgpu.config.options import declaration_of, flag
from psgpu.config.table_config import TableConfig
from psgpu.errors import warn
from psgpu.job.resolve.request import Request
from psgpu.worker.job_plan import JobPlan

# Of these sections, the options that decide what is learned are compared. The tables are compared as a whole.
_SECTIONS = (sections.Data, sections.Features, sections.Targets, sections.Table, sections.Network, sections.Run)
_ALSO_COMPARED = ("pass_size", "precision")
_CHOSEN_FROM_DATA = ("pass_size", "click_counts")  # so they may differ although neither job was given them
_MOST_SHOWN = 60  # characters of a value


class Change(NamedTuple):
    text: str
    falls_back: bool  # the old job was given the option, and this one is not


def report_changed_settings(plan: JobPlan, request: Request) -> list[str]:
    """Warn of the options that fall back to their defaults, and return a line about the other changes, if any."""
    checkpoint = plan.start.checkpoint
    if checkpoint is None or plan.start.resumes or not request.trains:
        return []
    changes = list(_option_changes(plan, request))
    if fallen := [change.text for change in changes if change.falls_back]:
        warn(f"not inherited from {checkpoint.directory}, and so at their defaults: {'; '.join(fallen)}")
    others = [change.text for change in changes if not change.falls_back]
    old_tables = {table.id: table for table in checkpoint.descriptor().tables}
    for table in plan.descriptor.tables:
        others += _table_changes(table, old_tables.get(table.id, table))
    return [f"settings that differ from {checkpoint.directory}: {'; '.join(others)}"] if others else []


def _option_changes(plan: JobPlan, request: Request) -> Iterator[Change]:
    earlier = request.earlier_options
    if not earlier:  # the checkpoint has tables only
        return
    given = request.options.given_names()
    in_sections = {field.name for section in _SECTIONS for field in dataclasses.fields(section)}
    for field in dataclasses.fields(JobOptions):
        name = field.name
        is_compared = name in _ALSO_COMPARED or (name in in_sections and declaration_of(field).fixed)
        if is_compared and _as_stored(plan.options[name]) != _as_stored(earlier[name]):
            text = f"{flag(name)} {_shown(plan.options[name])} (was {_shown(earlier[name])})"
            yield Change(text, falls_back=name not in given and name not in _CHOSEN_FROM_DATA)


def _table_changes(ours: TableConfig, theirs: TableConfig) -> Iterator[str]:
    old = _flat_settings(theirs)
    for name, value in _flat_settings(ours).items():
        if value != old.get(name):
            yield f"table {ours.id} {name} {_shown(value)} (was {_shown(old.get(name))})"


def _flat_settings(table: TableConfig) -> dict[str, Any]:
    """The settings of a rule get names such as embedx.learning_rate."""
    settings: dict[str, Any] = {}
    for name, value in dataclasses.asdict(table).items():
        if isinstance(value, dict):
            settings |= {f"{name}.{inner}": item for inner, item in value.items()}
        else:
            settings[name] = value
    return settings


def _as_stored(value: Any) -> Any:
    """A manifest gives lists for tuples."""
    return json.loads(json.dumps(value))


def _shown(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, float):
        return f"{value:g}"
    if isinstance(value, dict):
        value = [f"{name}={item}" for name, item in value.items()]
    if isinstance(value, list | tuple):
        value = ",".join(map(str, value))
    return "none" if value in (None, "") else str(value)[:_MOST_SHOWN]
