"""Reading the text files that people edit: descriptors, feed descriptions and option files."""

import codecs
import re
from collections.abc import Iterator

from google.protobuf import text_format
from google.protobuf.message import Message

from psgpu.errors import InputError, nearest
from psgpu.system.storage import locate

MAX_BYTES = 16 << 20

_STRING_OR_COMMENT = re.compile(r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|\#.*|(//.*)""")
_SECRET = re.compile(r"passw|fs_client_param", re.IGNORECASE)


def read_text(path: str) -> str:
    """A small file's text, in UTF-8 or UTF-16 with a mark, or else in Windows' Western encoding."""
    try:
        with locate(path).open() as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path}: larger than {MAX_BYTES >> 20} MiB, the limit for a settings file")
    try:
        text = data.decode("utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    if "\0" in text:
        raise InputError(f"{path}: not a text file")
    return re.sub(r"\r+\n|\r", "\n", text)


def parse_message(text: str, message: Message, source: str, skip_unknown: bool = False) -> None:
    """Fill a message from protobuf text format, with `//` comments. No error quotes a password."""
    text = _STRING_OR_COMMENT.sub(lambda match: "" if match[1] else match[0], text)
    try:
        text_format.Merge(text, message, allow_unknown_field=skip_unknown)
    except text_format.ParseError as error:
        line, column = error.GetLine(), error.GetColumn()
        lines = text.split("\n")
        if line is None or line < 1:
            line, column = len(lines), len(lines[-1]) + 1
        raise InputError(f"{source}:{line}:{column}: {_reason(error, lines[:line], message)}") from None
    except RecursionError:
        raise InputError(f"{source}: blocks are nested too deeply") from None


def _reason(error: Exception, lines: list[str], message: Message) -> str:
    # protobuf quotes the offending token and line. Near a password, either may be the password.
    before = "\n".join(lines[:-1])
    secrets = list(_SECRET.finditer(before))
    in_secret_block = secrets and not re.search(r"^\s*[}>]", before[secrets[-1].end() :], re.MULTILINE)
    if _SECRET.search(lines[-1]) or (in_secret_block and "_param" not in lines[-1]):
        return "not valid protobuf text. The line is not shown, because it may hold a password."
    reason = re.sub(r"^\d+:\d+ : ", "", str(error)).removeprefix(f"'{lines[-1]}': ")
    if unknown := re.match(r'Message type "[\w.]*\.(\w+)" has no field named "(\w+)"', reason):
        fields = message.DESCRIPTOR.file.message_types_by_name[unknown[1]].fields_by_name
        return f'{unknown[1]} has no field "{unknown[2]}".{nearest(unknown[2], fields)}'
    return reason[:200]


def other_fields(message: Message, *known: str) -> Iterator[str]:
    """Names of the fields that are set to something, apart from the known ones."""
    return (field.name for field, value in message.ListFields() if field.name not in known and value != "")
