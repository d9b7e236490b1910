"""The dump format, read slowly and line by line, to compare the compiled parser with."""

import re
from dataclasses import dataclass, field

_NUMBER = re.compile(rb"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?(?P<exponent>\d+))?|-?(nan|inf)", re.IGNORECASE)
_FIELD = re.compile(rb"(.+?):(\d+:.*|\d+[-+.,\w]*|\d*:?unsupported type)")
_PARAMETER = re.compile(rb"\((?:\d+,)?(\d+),([^)]+)\):?(.*)")


class Invalid(Exception):
    pass


@dataclass
class Reading:
    instances: list = field(default_factory=list)  # (line, id, content, {name: values}); None for what is not there
    parameters: list = field(default_factory=list)  # (name, batch, values)
    bad_lines: list = field(default_factory=list)
    # The format does not say what the text means: a name goes on like a count, or a float may be beyond float64.
    ambiguous: bool = False


def read_plainly(text, content, value_names=()):
    reading = Reading()
    for number, line in enumerate(text.split(b"\n")[:-1], 1):
        line = line.removesuffix(b"\r")
        try:
            if line.startswith(b"(") and b"\t" not in line:
                reading.parameters.append(_parameter(reading, line))
            elif line and value_names:
                reading.instances.append((number, None, None, _values_only(reading, line, value_names)))
            elif line:
                reading.instances.append((number, *_instance(reading, line, content)))
        except Invalid:
            reading.bad_lines.append(number)
    return reading


def _number(reading, token):
    """An int for an unsigned whole number of 64 bits, and a float for any other."""
    match = _NUMBER.fullmatch(token)
    if not match:
        raise Invalid
    if match["exponent"] and int(match["exponent"]) > 200:
        reading.ambiguous = True
    return int(token) if token.isdigit() and int(token) < 2**64 else float(token)


def _numbers(reading, text, separators):
    return [_number(reading, token) for token in re.split(separators, text)] if text else []


def _parameter(reading, line):
    match = _PARAMETER.fullmatch(line)
    if not match:
        raise Invalid
    batch, name, values = match.groups()
    return name.decode(errors="backslashreplace"), int(batch), _numbers(reading, values.rstrip(), b"[,:]")


def _values_only(reading, line, names):
    cells = line.split(b"\t")
    if len(cells) != len(names):
        raise Invalid
    return {name: _numbers(reading, cell, b" ") for name, cell in zip(names, cells, strict=True)}


def _instance(reading, line, has_content):
    id_, *cells = line.split(b"\t")
    if not cells:
        raise Invalid
    content = cells.pop(0) if has_content else None
    fields = {}
    for cell in filter(None, cells):
        match = _FIELD.fullmatch(cell)
        if not match:
            raise Invalid
        if re.search(rb":[\du]", match[1]):
            reading.ambiguous = True
        name = match[1].decode(errors="backslashreplace")
        if name in fields:
            raise Invalid
        fields[name] = _field_values(reading, match[2])
    return id_, content, {name: values for name, values in fields.items() if values is not None}


def _field_values(reading, text):
    if text.endswith(b"unsupported type"):
        return None
    if b":" in text:
        count, values = text.split(b":", 1)
    elif not text.strip(b"0"):
        return []
    else:  # nothing stands between the count and the first value
        count = b"%d" % (text.count(b",") + 1)
        if not text.startswith(count):
            raise Invalid
        values = text.removeprefix(count)
    numbers = _numbers(reading, values, b"[,: ]")
    if len(numbers) != int(count):
        raise Invalid
    return numbers
