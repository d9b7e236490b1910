"""The values of --delimiter, --quote and --escape, which may be characters that are hard to type."""

import re

from psgpu.errors import InputError

_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "\\\\": "\\"}
_CODE = re.compile(r"\\x(?P<hexadecimal>[0-7][0-9a-fA-F])|\\u00(?P<unicode>[0-7][0-9a-fA-F])|\\(?P<octal>[01][0-7]{2})")


def given_character(option: str, value: str | None) -> str | None:
    """Return what the option's value stands for. That is an empty text for a quote or an escape of "none"."""
    if value is None:
        return None
    if value.lower() == "none" and option != "delimiter":
        return ""
    text = _NAMES.get(value.lower()) or _CODE.sub(_character, value)
    if set(text) & set("\r\n\0"):
        raise InputError(f"--{option} is {value!r}; it must not hold a line end or a zero byte")
    if option != "delimiter" and (len(text.encode()) != 1 or text.isspace()):
        raise InputError(f"--{option} is {value!r}; it must be one ASCII character that is no space, or none")
    return text


def check_characters(delimiter: str | None, quote: str | None, escape: str | None) -> None:
    given = {"delimiter": delimiter, "quote": quote or '"', "escape": escape}
    characters = [text for option, value in given.items() if (text := given_character(option, value))]
    if len(set(characters)) < len(characters):
        raise InputError("--delimiter, --quote and --escape must differ. A doubled quote needs no --escape.")


def _character(code: re.Match[str]) -> str:
    return chr(int(code["octal"], 8) if code["octal"] else int(code["hexadecimal"] or code["unicode"], 16))
