"""How a job's files are read: their format, their columns' roles, and what the first rows say about sizes."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from psgpu.checkpoint.manifest import FEED
from psgpu.config.job import JobOptions
from psgpu.config.options import Inherit
from psgpu.config.paddle.data_feed import Feed, parse_feed, read_feed
from psgpu.config.sections import FormatName
from psgpu.config.slot import LeftOut
from psgpu.data.columns import Columns, choose_columns
from psgpu.data.detect.file_format import format_name, line_format
from psgpu.data.detect.fitting import has_click_counts, with_edges
from psgpu.data.detect.format_options import TABLES, check_format_options
from psgpu.data.detect.names import Names
from psgpu.data.detect.roles import infer_schema, without_excluded
from psgpu.data.detect.targets import label_names
from psgpu.data.first_samples import FIRST_ROWS, SAMPLED_ROWS, first_samples
from psgpu.data.formats.parser import Format, read_slots
from psgpu.data.paths import DataFile
from psgpu.data.samples import Samples
from psgpu.errors import InputError, warn
from psgpu.job.resolve.column_checks import check_columns_of_files, check_columns_of_model, warn_of_columns
from psgpu.job.resolve.first_rows import check_first_rows
from psgpu.job.resolve.request import Request
from psgpu.schema import Schema
from psgpu.worker.job_state import Phase

if TYPE_CHECKING:
    from psgpu.data.detect.tables.detection import DetectedTables

Files = dict[Phase, list[DataFile]]

_MOST_NOTES = 10  # before the job starts. It gives the others later


@dataclass(frozen=True, kw_only=True)
class DataSource:
    options: JobOptions  # the request's, with those that it inherits for data of this format
    files: Files
    format: Format
    columns: Columns
    eval_columns: Columns
    feed: Feed | None
    keys_per_sample: float  # in the first rows


def inspect_data(request: Request, files: Files) -> DataSource:
    """Parses the first rows of each phase, so that most bad data is refused before the job starts."""
    options = request.options
    first_phase = next(iter(files))
    if options.encoding:
        _check_encoding(options.encoding)
        files = _with_text_settings(files, encoding=options.encoding)

    name = _format_name(request, files[first_phase])
    options = _inherit_line_prefixes(request, name)
    feed = _feed(request, name)
    if feed and feed.command:
        files = _with_text_settings(files, command=feed.command, command_timeout=options.timeout)
    format, files, tables = _detect(request, options, name, feed, files)

    schema = _schema(request, options, format, files[first_phase])
    columns = replace(_columns(request, options, format, schema), labels_are_optional=not request.trains)
    eval_columns = columns if schema.weight in options.dump_fields else columns.without_weight()
    columns_of = {phase: eval_columns if phase is Phase.EVAL else columns for phase in files}
    first_rows, notes = _parse_first_rows(format, files, columns_of, options.max_bad_lines)
    if tables:
        warn_of_columns(request, options, tables, format, columns)
    if request.trains:
        check_first_rows(options, columns, first_rows[first_phase], request.dry_run)
    for note in notes.values():
        warn(note)
    if feed:
        warn(feed.warning)
    return DataSource(
        options=options,
        files=files,
        format=replace(format, noted=frozenset(notes)),
        columns=columns,
        eval_columns=eval_columns,
        feed=feed,
        keys_per_sample=_keys_per_sample(columns, first_rows[first_phase][:FIRST_ROWS]),
    )


def _detect(
    request: Request, options: JobOptions, name: FormatName, feed: Feed | None, files: Files
) -> tuple[Format, Files, "DetectedTables | None"]:
    """Return the format with its slots, the files with their dialects, and for tables all that was seen of them."""
    model_schema = request.earlier_schema if request.start.source_of("dense") else None
    check_format_options(name, options, feed, is_new_model=model_schema is None)
    tables = None
    format: Format
    if name in TABLES:
        from psgpu.data.detect.tables.detection import detect_tables  # pyarrow is slow to import

        tables = detect_tables(list(files.values()), options, needs_label=request.trains)
        format = tables.format
        files = dict(zip(files, tables.files, strict=True))
    else:
        first_files = next(iter(files.values()))
        format = line_format(name, options, feed, first_files, needs_label=request.trains, earlier=model_schema)
    format = without_excluded(format, options.exclude, must_match=options.exclude != _earlier_exclusions(request))
    if not request.trains:
        format = _without_unusable_labels(format, options.label)
    check_columns_of_model(request, options, format, [file for own in files.values() for file in own])
    return format, files, tables


def _parse_first_rows(
    format: Format, files: Files, columns_of: Mapping[Phase, Columns], most_bad: int
) -> tuple[dict[Phase, Samples], dict[str, str]]:
    """Return each phase's first samples, and the first of the parsers' notes."""
    first_rows = {}
    notes: dict[str, str] = {}
    for phase, own in files.items():
        if format.tabular:
            check_columns_of_files(read_slots(columns_of[phase]), own)
        parser = format.parser(columns_of[phase], most_bad)
        first_rows[phase] = first_samples(parser, own, SAMPLED_ROWS if phase is Phase.TRAIN else FIRST_ROWS)
        for subject, note in parser.notes.items():
            notes.setdefault(subject, note)
    return first_rows, dict(itertools.islice(notes.items(), _MOST_NOTES))


def _keys_per_sample(columns: Columns, samples: Samples) -> float:
    """Some slots may be read only to be dumped. A sequence counts at its full length."""
    features = columns.schema.features
    position_of = {name: position for position, name in enumerate(columns.keys)}
    pooled = [position_of[feature.name] for feature in features if not feature.length]
    return int(samples.sizes[:, pooled].sum()) / len(samples) + sum(feature.length for feature in features)


def _check_encoding(encoding: str) -> None:
    try:
        "".encode(encoding)
    except LookupError:
        raise InputError(f'--encoding: no encoding "{encoding}"') from None


def _with_text_settings(files: Files, **settings: Any) -> Files:
    """Parquet and Arrow files stay as they are."""
    return {
        phase: [file if file.container else replace(file, **settings) for file in own] for phase, own in files.items()
    }


def _format_name(request: Request, files: list[DataFile]) -> FormatName:
    options = request.options
    earlier = request.earlier_options
    # Lines begin with an id if they did for the checkpoint, unless the options say otherwise or name a slot for it.
    if_same_format = options if options.ins_id else options.inheriting(earlier, Inherit.WITH_SAME_FORMAT)
    return format_name(options, files, earlier.get("format"), has_ins_id=if_same_format.parse_ins_id)


def _inherit_line_prefixes(request: Request, name: FormatName) -> JobOptions:
    """Text lines may begin with an id, a content and a log key. If the files are like the checkpoint's, they do so."""
    options = request.options
    earlier = request.earlier_options
    id_comes_another_way = options.ins_id and earlier.get("parse_ins_id")
    if name != earlier.get("format") or options.data_feed or id_comes_another_way:
        return options
    return options.inheriting(earlier, Inherit.WITH_SAME_FORMAT)


def _feed(request: Request, name: FormatName) -> Feed | None:
    options = request.options
    if options.data_feed:
        return read_feed(options.data_feed, options.allow_pipe_command)
    checkpoint = request.start.checkpoint
    if name == "multislot" and checkpoint and checkpoint.has(FEED):
        return parse_feed(checkpoint.text(FEED), str(checkpoint.directory / FEED), options.allow_pipe_command)
    return None


def _earlier_exclusions(request: Request) -> tuple[str, ...]:
    """Those of the job that this one comes from. Its data need not have these columns."""
    return tuple(request.earlier_options.get("exclude", ()))


def _without_unusable_labels(format: Format, label: str | None) -> Format:
    """Data to predict on often has a label column with nothing in it, or has it in only some files."""
    labels = set(Names(format.slots).matching([label, *label_names(label)] if label else []))
    unusable = labels & {slot.name for slot in format.slots if slot.empty or slot.left_out is LeftOut.ABSENT}
    return replace(format, slots=tuple(slot for slot in format.slots if slot.name not in unusable))


def _schema(request: Request, options: JobOptions, format: Format, files: list[DataFile]) -> Schema:
    earlier = request.earlier_schema
    if options.click_counts and earlier and not request.trains:  # to judge predictions, counts need their shows
        options = options.with_fallbacks({"show": Names(format.slots).find(earlier.show)})
    takes_model = request.start.source_of("dense") is not None
    schema = infer_schema(options, format, request.descriptor.tables, request.trains, earlier, takes_model)
    if schema.click_counts and request.trains and not schema.show:
        raise InputError("--click-counts needs --show, the slot that says among how many shows the clicks were")
    may_be_counts = options.click_counts is None and request.trains and not request.start.resumes
    if may_be_counts and has_click_counts(schema, format, files, options.max_bad_lines):
        schema = replace(schema, click_counts=True)
    if options.quantiles:
        schema = with_edges(schema, options.quantiles, earlier, format, files, options.max_bad_lines)
    return schema


def _group(options: JobOptions, format: Format, schema: Schema) -> str | None:
    if options.group is None or options.group in schema.sparse:
        return options.group
    names = Names(format.slots)
    group = names.require("--group", options.group)
    if not format.hashes_keys and not names.slots[group].holds_keys:
        raise InputError(f'--group: slot "{group}" holds floats, not keys')
    return group


def _columns(request: Request, options: JobOptions, format: Format, schema: Schema) -> Columns:
    names = Names(format.slots)
    ins_id = options.ins_id
    if ins_id is None and request.start.source_of("dense") and not options.parse_ins_id:
        ins_id = request.earlier_options.get("ins_id")  # unlike an inherited option, the data may lack it
    columns = choose_columns(
        schema, format.slots, names.find(ins_id), options.dump_fields, _group(options, format, schema)
    )
    if schema.click_counts and columns.labelled and not schema.show:
        raise InputError(
            "the model's labels count clicks, and this data has labels but no shows. Add those, or drop the labels."
        )
    if "label" in options.dump_fields and not columns.labelled:
        raise InputError(f'--dump-fields: the data has no label "{schema.label}"')
    return columns
