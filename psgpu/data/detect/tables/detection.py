"""The detector of tables: from a job's files and options to each file's dialect and each column's slot."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, cast

from psgpu.config.job import JobOptions
from psgpu.config.sections import FormatName
from psgpu.config.slot import LeftOut, Slot
from psgpu.data.containers import too_many_columns
from psgpu.data.detect.names import Names
from psgpu.data.detect.tables.column_facts import ColumnFacts, survey_column
from psgpu.data.detect.tables.column_kinds import is_written_time, slot_of
from psgpu.data.detect.tables.dialects import with_dialects
from psgpu.data.detect.tables.sampled_rows import sample_columns
from psgpu.data.detect.targets import label_names
from psgpu.data.dialect import Mark
from psgpu.data.formats.tables.tabular import Tabular
from psgpu.data.paths import DataFile, no_samples
from psgpu.errors import InputError
from psgpu.schema import MAX_SLOTS, plain

_DATE_AS_NUMBER = re.compile(r"(19|20)\d\d-?[01]\d([0-3]\d(\d\d)?)?")  # such as 202601, 20260131 or 2026013109
_PARTS_OF_TIME = ("year", "month", "week", "day", "hour", "date", "dt", "ds")


class DetectedTables(NamedTuple):
    format: Tabular
    files: list[list[DataFile]]  # those that were given, with their dialects
    facts: dict[str, ColumnFacts]  # by the slot's name, for the columns that the sampled rows have


def detect_tables(files: Sequence[Sequence[DataFile]], options: JobOptions, needs_label: bool) -> DetectedTables:
    """`files` has those of each phase. The rows are sampled from the first phase's."""
    all_files = [file for own in files for file in own]
    _check_files(all_files, options)
    header_names = _header_names(options, needs_label)
    detected = iter(with_dialects(all_files, options, header_names))
    phases = [[next(detected) for _ in own] for own in files]
    tables = [file for own in phases for file in own if file.own_columns]
    if not any(file.own_columns for file in phases[0]):
        raise no_samples(phases[0])

    mark = Mark(options.decimal) if options.decimal else Mark.UNKNOWN
    sampled = sample_columns(phases[0], mark)
    names = _all_names(tables)
    known = Names.of(names)
    separators = {name: text for pattern, text in options.lists.items() for name in known.matching([pattern])}
    named_dense = set(known.matching(options.dense or ()))
    facts = {
        name: survey_column(sampled[plain(name)], separators.get(name, options.list_separator), name in named_dense)
        for name in names
        if plain(name) in sampled
    }

    def slots(integers_are_keys: bool) -> list[Slot]:
        judged = {name: slot_of(name, own, integers_are_keys) for name, own in facts.items()}
        return _with_files_considered(names, judged, tables, phases[0])

    chosen = slots(integers_are_keys=options.dense is not None)
    if options.dense is None and not (options.bucketize or _has_sparse(chosen, options, header_names, known)):
        chosen = slots(integers_are_keys=True)
    return DetectedTables(Tabular(options.format or _name_of(tables[0]), tuple(chosen), mark=mark), phases, facts)


def _check_files(files: Sequence[DataFile], options: JobOptions) -> None:
    for file in files:
        if len(file.columns) > MAX_SLOTS:
            raise too_many_columns(file.path, f"{len(file.columns):,}")
    first = next((file for file in files if file.size), files[0])
    if options.format and (options.format in ("parquet", "arrow")) != bool(first.container):
        raise InputError(f"--format {options.format}: {first.path} is {first.container or 'text'} data")
    if all(file.container for file in files if file.size):
        for name in ("delimiter", "quote", "escape", "columns"):
            if getattr(options, name):
                raise InputError(f"--{name} is for text, and {first.path} is {first.container} data")


def _header_names(options: JobOptions, needs_label: bool) -> list[str]:
    """Return the names by which a header is known. The first is the one that an error asks for."""
    labels = list(dict.fromkeys([options.label, *label_names(options.label)])) if options.label else ["label", "click"]
    features = [*(options.sparse or ()), *(options.dense or ())]
    if not needs_label:
        return features + labels
    return labels + features if options.init_from else labels


def _name_of(file: DataFile) -> FormatName:
    if file.dialect:
        return "tsv" if file.dialect.delimiter == "\t" else "csv"
    return cast(FormatName, file.container)


def _all_names(tables: Sequence[DataFile]) -> list[str]:
    """Return each column's name once, as the first file that has it spells it."""
    names: dict[str, str] = {}
    for columns in dict.fromkeys(file.all_columns for file in tables):
        for name in columns:
            if name.strip():
                names.setdefault(plain(name), name.strip())
    return list(names.values())


def _with_files_considered(
    names: Sequence[str], judged: dict[str, Slot], tables: Sequence[DataFile], sampled_phase: Sequence[DataFile]
) -> list[Slot]:
    """Return a slot for each name. One that some file could not give is left out, so that no guess causes a refusal."""
    obstacles = _obstacles(names, tables)
    stored = {plain(name) for columns in {file.own_columns for file in tables} for name in columns}
    partitions = {(plain(name), value) for file in sampled_phase for name, value in file.partitions}
    slots = []
    for name in names:
        slot = judged.get(name) or Slot(name, holds_keys=True, empty=True, spelling="text")
        if plain(name) not in stored:
            slot = _as_partition(slot, [value for own, value in partitions if own == plain(name)])
        if name in obstacles and slot.used:
            reason, path = obstacles[name]
            # A label that a later file lacks is still chosen, and refused with that file's name. One that only later
            # files have is not.
            comes_late = reason is LeftOut.ABSENT and name not in judged
            slot = replace(slot, left_out=reason, detail=path, used=not comes_late)
        slots.append(slot)
    return slots


def _obstacles(names: Sequence[str], tables: Sequence[DataFile]) -> dict[str, tuple[LeftOut, str]]:
    """Return the columns that some file lacks or has twice, each with that reason and the first such file."""
    first_paths: dict[tuple[str, ...], str] = {}
    for file in tables:
        first_paths.setdefault(file.all_columns, file.path)
    obstacles: dict[str, tuple[LeftOut, str]] = {}
    for columns, path in first_paths.items():
        counts = Counter(map(plain, columns))
        for name in names:
            if counts[plain(name)] != 1:
                obstacles.setdefault(name, (LeftOut.REPEATED if counts[plain(name)] else LeftOut.ABSENT, path))
    return obstacles


def _as_partition(slot: Slot, values: Sequence[str | None]) -> Slot:
    """The sampled rows show few of a partition's values, and the directories show all."""
    if len(values) < 2:
        return replace(slot, used=plain(slot.name) in ("label", "click"), left_out=LeftOut.ONE_PARTITION)
    are_dates = all(is_written_time(value) or _DATE_AS_NUMBER.fullmatch(value) for value in values if value)
    if are_dates or plain(slot.name) in _PARTS_OF_TIME:
        return replace(slot, used=False, left_out=LeftOut.TIME_PARTITION)
    return replace(slot, holds_keys=True, left_out=None, is_partition=True)


def _has_sparse(slots: Sequence[Slot], options: JobOptions, labels: Sequence[str], known: Names) -> bool:
    others = [*labels, options.show, options.weight, options.ins_id, *known.matching(options.exclude)]
    no_features = {plain(name) for name in others if name}
    return any(slot.holds_keys and not slot.left_out and plain(slot.name) not in no_features for slot in slots)
