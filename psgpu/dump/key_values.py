"""The files in a job's dump-values/ that say which value each key of a dump's hashed field stands for.

They lie outside dump/, where programs take every file for a part of the dump. docs/data.md describes the format.
"""

import os
import re
from collections.abc import Collection, Mapping, Sequence

from psgpu.checkpoint.files.checked_json import read_json, write_json
from psgpu.checkpoint.versions import StoredFormat
from psgpu.data.globs import FileSearch, side_by_side
from psgpu.dump.output_directory import DUMP_VALUES, EPOCH, PHASES, split_dump_folder
from psgpu.errors import InputError
from psgpu.system.storage import Location, locate, reading

MISSING = "(missing)"  # the text of key 0, which a text dump has for a sample without a key

_FORMAT_NAME = "psgpu-key-values"
_FORMAT = StoredFormat()
_FILE_NAME = re.compile(r"values-[0-9]{5,}\.json")
_UNFINISHED_NAME = re.compile(rf"\.{_FILE_NAME.pattern}.*\.partial")  # its writer was killed
_KEY = re.compile(r"[0-9]{1,20}")


def values_file_name(number: int) -> str:
    return f"values-{number:05d}.json"


def write_key_values(file: Location, values: Mapping[str, Mapping[int, str]], bucketed: Collection[str] = ()) -> None:
    """`values` has each field's texts by key. The file appears whole or not at all.

    The keys of the `bucketed` fields are numbers of buckets, which may have other ranges in another job.
    """
    fields = {field: {str(key): texts[key] for key in sorted(texts)} for field, texts in values.items()}
    write_json(file, _FORMAT_NAME, _FORMAT.version, {"fields": fields, "bucketed": sorted(bucketed)})


def remove_key_values(output: Location) -> None:
    """Remove the values that a job has stored in this output directory, and no file of anybody else."""
    root = output / DUMP_VALUES
    if root.kind != "directory":
        return
    for phase in PHASES:
        epochs = [root / phase / name for name in (root / phase).names() if EPOCH.fullmatch(name)]
        for folder in (*epochs, root / phase):
            for name in folder.names():
                if _FILE_NAME.fullmatch(name) or _UNFINISHED_NAME.fullmatch(name):
                    (folder / name).remove()
            _remove_if_empty(folder)
    _remove_if_empty(root)


def _remove_if_empty(folder: Location) -> None:
    """A link stays, as the user has chosen with it where the values go."""
    if folder.kind == "directory" and not folder.names() and not os.path.islink(str(folder)):
        folder.remove()


def read_key_values(
    paths: str | os.PathLike[str] | Sequence[str | os.PathLike[str]], for_another_job: bool = False
) -> dict[str, dict[int, str]]:
    """Return {field: {key: text}} for the dump that these files, directories, globs or URIs name.

    A field is absent if its keys are the data's own, or if the dump has no such files. A field with very many values
    lacks some keys. The texts are users' and may hold any character.
    `for_another_job` leaves out the fields whose keys may stand for something else there.
    """
    if isinstance(paths, str | os.PathLike):
        paths = [paths]
    folders = _folders([os.fspath(path) for path in paths])
    files = [file for folder in folders for file in _values_files(folder)]
    values: dict[str, dict[int, str]] = {}
    for fields, bucketed in side_by_side(_read_file, files):
        for field, texts in fields.items():
            if not (for_another_job and field in bucketed):
                values.setdefault(field, {0: MISSING}).update(texts)
    return values


def _folders(paths: Sequence[str]) -> list[Location]:
    """Return the directories that hold the dump's files."""
    search = FileSearch()
    folders: dict[Location, None] = {}
    for path in paths:
        with reading(path):
            files = search.files_under(search.matches(locate(path)))
        folders |= dict.fromkeys(file.parent for file in files)
    return list(folders)


def _values_files(dump_folder: Location) -> list[Location]:
    split = split_dump_folder(dump_folder)
    if split is None:
        return []
    output, path = split
    folder = output / DUMP_VALUES / path
    with reading(folder):
        return [folder / name for name in sorted(folder.names()) if _FILE_NAME.fullmatch(name)]


def _read_file(file: Location) -> tuple[dict[str, dict[int, str]], list[object]]:
    """Return the texts by field and key, and the names of the bucketed fields."""
    try:
        content = read_json(file, _FORMAT_NAME, _FORMAT, "a file of a dump's values")
        fields = content.get("fields")
        bucketed = content.get("bucketed")
        if not (isinstance(fields, dict) and all(map(_is_texts_by_key, fields.values()))):
            raise InputError(f"{file}: damaged: its fields are not texts by key")
        if not isinstance(bucketed, list):
            raise InputError(f"{file}: damaged: it does not list its bucketed fields")
    except InputError as error:
        raise InputError(f"{str(error).rstrip('.')}. Without this file, the dump is read with its keys.") from None
    return {field: {int(key): text for key, text in texts.items()} for field, texts in fields.items()}, bucketed


def _is_texts_by_key(texts: object) -> bool:
    return isinstance(texts, dict) and all(_KEY.fullmatch(key) and isinstance(text, str) for key, text in texts.items())
