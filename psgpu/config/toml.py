"""Options in TOML files. A key stands at the top level or in its own section."""

import dataclasses
import tomllib
from typing import Any

import tomli_w

from psgpu.config.options import Options
from psgpu.config.settings_text import read_text
from psgpu.errors import InputError, nearest


def read_options(path: str, options: type[Options]) -> dict[str, Any]:
    try:
        document = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: {error}") from None
    sections = options.sections()
    homes = {field.name: section for section, fields in sections.items() for field in fields}
    values = {}
    for outer, content in document.items():
        is_section = outer in sections and isinstance(content, dict)
        for key, value in content.items() if is_section else [(outer, content)]:
            name = key.replace("-", "_")
            if name not in homes:
                raise InputError(f'{path}: unknown key "{key}".{nearest(name, [*homes, *sections])}')
            if is_section and homes[name] != outer:
                raise InputError(f'{path}: "{key}" belongs in [{homes[name]}], not in [{outer}]')
            if name in values:
                raise InputError(f'{path}: "{key}" is set twice')
            values[name] = value
    return values


def format_options(options: Options) -> str:
    values = dataclasses.asdict(options)
    document = {
        section: {field.name: values[field.name] for field in fields if values[field.name] is not None}
        for section, fields in options.sections().items()
    }
    try:
        return tomli_w.dumps(document)
    except TypeError as error:
        raise InputError(f"--model-arg takes numbers, texts, booleans and lists of them: {error}") from None
