"""Reading the text files that people edit: descriptors, feed descriptions and option files."""

import re
from collections.abc import Iterator

from google.protobuf import text_format
from google.protobuf.message import Message

from psgpu.errors import InputError, nearest
from psgpu.system.decoding import decoded
from psgpu.system.storage import locate

MAX_BYTES = 16 << 20

# Strings and # comments are matched too, so that a // inside them is not taken for a comment.
_STRING_OR_COMMENT = re.compile(
    r"""
      " (?: \\. | [^"\\\n] )* "
    | ' (?: \\. | [^'\\\n] )* '
    | \# .*
    | (?P<slash_comment> // .* )
    """,
    re.VERBOSE,
)
_SECRET = re.compile(r"passw|fs_client_param", re.IGNORECASE)
_UNKNOWN_FIELD = re.compile(r'Message type "[\w.]*\.(?P<message>\w+)" has no field named "(?P<field>\w+)"')
_LONGEST_REASON = 200


def read_text(path: str) -> str:
    """A small file's text, with newlines for all kinds of line end."""
    try:
        with locate(path).open() as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path}: larger than {MAX_BYTES >> 20} MiB, the limit for a settings file")
    text = decoded(data)
    if "\0" in text:
        raise InputError(f"{path}: not a text file")
    return re.sub(r"\r+\n|\r", "\n", text)


def parse_message(text: str, message: Message, source: str, skip_unknown: bool = False) -> None:
    """Fill a message from protobuf text format, with `//` comments. No error quotes a password."""
    text = _STRING_OR_COMMENT.sub(lambda match: "" if match["slash_comment"] else match[0], text)
    try:
        text_format.Merge(text, message, allow_unknown_field=skip_unknown)
    except text_format.ParseError as error:
        lines = text.split("\n")
        line = error.GetLine()
        column = error.GetColumn()
        if line is None or line < 1:  # the text ended too early
            line = len(lines)
            column = len(lines[-1]) + 1
        raise InputError(f"{source}:{line}:{column}: {_reason(error, lines[:line], message)}") from None
    except RecursionError:
        raise InputError(f"{source}: blocks are nested too deeply") from None


def _reason(error: Exception, lines: list[str], message: Message) -> str:
    """Protobuf's reason, without the place and the quoted line. `lines` end with the line of the error."""
    if _may_hold_password(lines):  # protobuf quotes the offending token, which may be the password
        return "not valid protobuf text. The line is not shown, because it may hold a password."
    reason = re.sub(r"^\d+:\d+ : ", "", str(error)).removeprefix(f"'{lines[-1]}': ")
    unknown = _UNKNOWN_FIELD.match(reason)
    if unknown:
        fields = message.DESCRIPTOR.file.message_types_by_name[unknown["message"]].fields_by_name
        return f'{unknown["message"]} has no field "{unknown["field"]}".{nearest(unknown["field"], fields)}'
    return reason[:_LONGEST_REASON]


def _may_hold_password(lines: list[str]) -> bool:
    """Whether the last line names a secret, or follows such a name in a block that is still open."""
    if _SECRET.search(lines[-1]):
        return True
    before = "\n".join(lines[:-1])
    secrets = list(_SECRET.finditer(before))
    if not secrets:
        return False
    block_has_ended = re.search(r"^\s*[}>]", before[secrets[-1].end() :], re.MULTILINE)
    another_block_begins = "_param" in lines[-1]
    return not (block_has_ended or another_block_begins)


def other_fields(message: Message, *known: str) -> Iterator[str]:
    """Names of the fields that are set to something, apart from the known ones."""
    return (field.name for field, value in message.ListFields() if field.name not in known and value != "")
