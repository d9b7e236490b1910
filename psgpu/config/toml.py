"""Options in TOML files. A key stands at the top level or in its own section."""

import tomllib
from collections.abc import Mapping
from typing import Any

import tomli_w

from psgpu.config.options import UNDECODED_BYTE, Options
from psgpu.config.settings_text import read_text
from psgpu.errors import InputError, nearest


def read_options(path: str, kind: type[Options]) -> dict[str, Any]:
    """Return the file's values by option name. They are converted and checked when the options are made."""
    text = read_text(path)
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: {error}") from None
    except RecursionError:
        raise InputError(f"{path}: lists or tables are nested too deeply") from None
    except ValueError:
        raise InputError(f"{path}: a number has too many digits") from None
    sections = kind.sections()
    section_of = {field.name: section for section, fields in sections.items() for field in fields}
    values = {}
    for outer, content in document.items():
        is_section = outer in sections and isinstance(content, dict)
        entries = content if is_section else {outer: content}
        for key, value in entries.items():
            name = key.replace("-", "_")
            if name not in section_of:
                raise InputError(f'{path}: unknown key "{key}".{nearest(name, [*section_of, *sections])}')
            if is_section and section_of[name] != outer:
                raise InputError(f'{path}: "{key}" belongs in [{section_of[name]}], not in [{outer}]')
            if name in values:
                raise InputError(f'{path}: "{key}" is set twice')
            values[name] = value
    return values


def format_options(values: Mapping[str, Any], kind: type[Options]) -> str:
    """Return the text of a file that `read_options` reads. TOML has no None, so such options are left out."""
    document = {}
    for section, fields in kind.sections().items():
        document[section] = {field.name: values[field.name] for field in fields if values[field.name] is not None}
    try:
        text = tomli_w.dumps(document)
    except TypeError as error:
        raise InputError(f"--model-arg takes numbers, texts, booleans and lists of them: {error}") from None
    for line in text.splitlines():
        if UNDECODED_BYTE.search(line):
            raise InputError(f"a path is not valid UTF-8: {line.strip()!r}")
    return text
