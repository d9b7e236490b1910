"""How a job's files are read: their format, their columns' roles, and what the first rows say about sizes."""

import codecs
from dataclasses import dataclass, replace
from typing import Any

from psgpu.checkpoint.manifest import FEED
from psgpu.config.job import JobOptions
from psgpu.config.options import Inherit
from psgpu.config.paddle.data_feed import Feed, parse_feed, read_feed
from psgpu.config.sections import FormatName
from psgpu.data.columns import Columns, choose_columns
from psgpu.data.detect.file_format import choose_format, first_samples, format_name
from psgpu.data.detect.roles import Names, infer_schema
from psgpu.data.formats.parser import Format
from psgpu.data.paths import DataFile
from psgpu.errors import InputError, warn
from psgpu.job.resolve.request import Request
from psgpu.worker.job_state import Phase

Files = dict[Phase, list[DataFile]]


@dataclass(frozen=True, kw_only=True)
class DataSource:
    options: JobOptions  # the request's, with those that it inherits for data of this format
    files: Files
    format: Format
    columns: Columns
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
        files = _with_text_settings(files, command=feed.command)
    format = choose_format(name, options, feed, files[first_phase], needs_label=request.trains)
    if not request.trains:
        format = _without_empty_label(format, options.label)

    columns = _columns(request, options, format)
    first_rows = {
        phase: first_samples(format.parser(columns, options.max_bad_lines), own) for phase, own in files.items()
    }
    if feed:
        warn(feed.warning)
    sizes = first_rows[first_phase].sizes  # [rows, slots], where some slots may be read only to be dumped
    feature_sizes = sizes[:, [columns.keys.index(name) for name in columns.schema.sparse]]
    return DataSource(
        options=options,
        files=files,
        format=format,
        columns=columns,
        feed=feed,
        keys_per_sample=int(feature_sizes.sum()) / len(sizes),
    )


def _check_encoding(encoding: str) -> None:
    try:
        codecs.lookup(encoding)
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
        return parse_feed(checkpoint.read(FEED).decode(), str(checkpoint.directory / FEED), options.allow_pipe_command)
    return None


def _without_empty_label(format: Format, label: str | None) -> Format:
    """Data to predict on often has a label column with nothing in it."""
    name = Names(format.slots).find(label)
    return replace(format, slots=tuple(slot for slot in format.slots if not (slot.empty and slot.name == name)))


def _columns(request: Request, options: JobOptions, format: Format) -> Columns:
    names = Names(format.slots)
    schema = infer_schema(options, format, request.descriptor.tables, needs_label=request.trains)
    ins_id = options.ins_id
    if ins_id is None and request.start.source_of("dense") and not options.parse_ins_id:
        ins_id = request.earlier_options.get("ins_id")  # unlike an inherited option, the data may lack it
    columns = choose_columns(schema, format.slots, names.find(ins_id), options.dump_fields)
    if "label" in options.dump_fields and not columns.labelled:
        raise InputError(f'--dump-fields: the data has no label "{schema.label}"')
    return columns
