"""Whether the data has the columns that a job needs, and what a user should know of those that it has."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from psgpu.config.job import JobOptions
from psgpu.data.columns import Columns
from psgpu.data.detect.names import Names
from psgpu.data.detect.roles import guessed_features
from psgpu.data.formats.parser import Format, read_slots
from psgpu.data.paths import DataFile
from psgpu.errors import InputError, listing, nearest, warn
from psgpu.job.resolve.request import Request
from psgpu.schema import plain

if TYPE_CHECKING:
    from psgpu.data.detect.tables.detection import DetectedTables


def check_columns_of_model(request: Request, options: JobOptions, format: Format, files: Sequence[DataFile]) -> None:
    """Raise if the data lacks a column that the job has inherited, and so that no option of the user's names."""
    checkpoint = request.start.source_of("dense")
    if checkpoint is None or request.earlier_schema is None:
        return
    schema = request.earlier_schema
    needed = [*schema.dense, *schema.with_mode("raw", "hashed"), *options.time, *options.key_weights.values()]
    still_named = {*(options.dense or ()), *(options.sparse or ()), *options.time, *options.key_weights.values()}
    tables = {file.all_columns: file.path for file in reversed(files) if file.own_columns}
    present_by_file = tables if format.tabular else {tuple(slot.name for slot in format.slots): files[0].path}
    for present, path in present_by_file.items():
        known = set(map(plain, present))
        if missing := [name for name in needed if name in still_named and plain(name) not in known]:
            raise InputError(
                f'{path}: no column "{missing[0]}", which the model in {checkpoint.directory} needs.'
                f"{nearest(missing[0], present)} Columns: {listing(present)}"
            )


def check_columns_of_files(wanted: Iterable[str], files: Iterable[DataFile]) -> None:
    """Raise now what the parser would raise when it came to the file."""
    from psgpu.data.formats.tables.table_block import places_of  # pyarrow is slow to import

    for names, file in {file.all_columns: file for file in files if file.own_columns}.items():
        places_of(wanted, names, file.path)


def warn_of_columns(
    request: Request, options: JobOptions, tables: "DetectedTables", format: Format, columns: Columns
) -> None:
    from psgpu.data.detect.tables import column_warnings  # pyarrow is slow to import

    schema = columns.schema
    column_warnings.warn_of_unlike_keys(schema, tables.facts)
    column_warnings.warn_of_unknown_marks(schema, tables.facts)
    column_warnings.warn_of_label_values(schema, tables.facts)
    if not request.trains or request.start.resumes:
        return
    guessed = guessed_features(options, Names(format.slots), schema.dense, schema.with_mode("raw", "hashed"))
    partitions = {slot.name for slot in format.slots if slot.is_partition}
    column_warnings.warn_of_guesses(schema, tables.facts, guessed, partitions)

    read = read_slots(columns)
    unused = [slot for slot in format.slots if slot.name not in read]
    checkpoint = request.start.source_of("dense")
    if checkpoint or options.dense is None or options.sparse is None:
        column_warnings.warn_of_left_out(unused)
    if checkpoint and (new := [slot.name for slot in unused if not slot.left_out]):
        warn(
            f"not used, as the model in {checkpoint.directory} lacks them: {listing(new, 12)}. "
            "--init-parts tables trains a new dense model with them; --exclude confirms that they are not needed."
        )
