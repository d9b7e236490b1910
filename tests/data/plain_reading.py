"""The formats as docs/data.md describes them, in plain Python. The fuzz tests compare the kernels with these.

A reader of a line returns a `Sample`, returns None for a line to pass over, and raises ValueError for a bad one.
"""

import itertools
import math
import re
from dataclasses import dataclass, field

import numpy as np
import xxhash

WHITE_SPACE = bytes(range(ord(" ") + 1))
_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103  # from here on a number rounds to infinity


@dataclass
class Sample:
    numbers: dict = field(default_factory=dict)  # a list for each slot; NaN for a missing one
    keys: dict = field(default_factory=dict)  # a list for each slot
    id: bytes | None = None
    content: bytes | None = None


def require(condition):
    if not condition:
        raise ValueError


def tokens_of(line):
    return re.findall(rb"[^\x00-\x20]+", line)


def number(text):
    match = re.fullmatch(rb"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?(\d+))?", text)
    require(match and int(match[1] or 0) < 2**64)
    require(abs(float(text)) < _FLOAT32_OVERFLOW)
    return float(np.float32(float(text)))


def raw_key(text):
    require(re.fullmatch(rb"-?\d+", text) and -(2**63) <= int(text) < 2**64)
    return int(text) % 2**64


def standard_spelling(text):
    if text.lower() in (b"true", b"false"):
        return text.lower()
    if re.match(rb"(?s).{4}-..-.{5}:..:..", text):
        if text[19:20] == b"." and text[-6] not in b"+-":
            text = text[:19] + re.sub(rb"\A\.\Z", b"", text[19:].rstrip(b"0"))
        return text[:10] if text[11:] == b"00:00:00" else text
    whole = re.fullmatch(rb"(-?\d+)\.0+", text)
    return whole[1] if whole else text


def hashed_key(column, text):
    return xxhash.xxh64_intdigest(standard_spelling(text), xxhash.xxh64_intdigest(column.lower().encode()))


def cell_number(cell):
    """A table's cell as a number, or NaN if it is missing."""
    text = cell.strip(WHITE_SPACE).lower()
    if text in (b"", b"na", b"n/a", b"#n/a", b"nan", b"null", b"none", b"\\n"):
        return math.nan
    if text in (b"false", b"true"):
        return float(text == b"true")
    require(len(text) <= 400)
    return number(text)


def cell_key(column, cell, raw):
    """A table's cell as a key, or None if it is missing."""
    text = cell.strip(WHITE_SPACE)
    if not text:
        return None
    if not raw:
        return hashed_key(column, text)
    require(len(text) <= 400)
    return raw_key(re.sub(rb"\.0*\Z", b"", text))


def multislot_line(format, columns, line):
    tokens = tokens_of(line)
    if not tokens:
        return None

    def take_slot():
        require(tokens and tokens[0].isdigit())
        count = int(tokens.pop(0))
        require(count <= len(tokens))
        return [tokens.pop(0) for _ in range(count)]

    sample = Sample()
    if format.has_id:
        [sample.id] = take_slot()
    if format.has_content:
        [sample.content] = take_slot()
    if format.has_logkey:
        [sample.id] = take_slot()
    for slot in format.slots:
        texts = take_slot()
        if slot.name in columns.parsed or (slot.name in columns.values and slot.holds_keys):
            sample.keys[slot.name] = [key for key in map(raw_key, texts) if key != 0]
        if slot.name in columns.values:
            require(len(texts) == len(columns.values[slot.name]))
            sample.numbers[slot.name] = [number(text) for text in texts]
        if slot.name == columns.ins_id:
            [sample.id] = texts
    require(not tokens)
    return sample


def criteo_line(format, columns, line):
    if not tokens_of(line if b"\t" in line else line.replace(b",", b"")):
        return None
    require(b"\t" in line or b'"' not in line)
    sample = Sample()
    for slot, cell in zip(format.slots, line.split(b"\t" if b"\t" in line else b","), strict=True):
        text = cell.strip(WHITE_SPACE)
        if slot.name in columns.values:
            sample.numbers[slot.name] = [number(text) if text else math.nan]
        sample.keys[slot.name] = [hashed_key(slot.name, text)] if text else []
        if slot.name == columns.ins_id:
            sample.id = text
    return sample


def pairs_line(format, columns, line):
    is_libsvm = format.name == "libsvm"
    tokens = tokens_of(line)
    if not tokens or (is_libsvm and tokens[0].startswith(b"#")):
        return None
    sample = Sample()
    if format.has_id:
        sample.id = tokens.pop(0)

    texts = {slot.name: [] for slot in format.slots}
    for position, token in enumerate(tokens):
        if is_libsvm and token.startswith(b"#"):
            break
        if is_libsvm and position == 0 and b":" not in token:
            texts["label"].append(token)
            continue
        left, _, right = token.partition(b":")
        require(left and right)
        name, text = (right, left) if format.name == "feasign-slot" else (left, right)
        if name.decode("latin-1") in texts:
            texts[name.decode()].append(text)
        elif is_libsvm:
            require(number(text) in (0, 1))
            if number(text) == 1:
                texts["features"].append(name)

    for name in columns.parsed:
        sample.keys[name] = [key for key in map(raw_key, texts[name]) if key != 0 or is_libsvm]
    for name, places in columns.values.items():
        require(len(texts[name]) in (0, len(places)))
        sample.numbers[name] = [number(text) for text in texts[name]] or [math.nan] * len(places)
    return sample


def uncommented(tokens):
    return list(itertools.takewhile(lambda token: not token.startswith(b"#"), tokens))


def fields_line(format, columns, line):
    tokens = uncommented(tokens_of(line))
    if not tokens:
        return None
    sample = Sample()
    if format.has_id:
        sample.id = tokens.pop(0)
    require(tokens and b":" not in tokens[0])
    sample.numbers["label"] = [number(tokens[0])]

    parts = [token.split(b":") for token in tokens[1:] if not token.startswith(b"qid:")]
    if format.name == "libsvm-positions":
        require(len(parts) == len(format.slots) - 2)
        parts = [[b"%d" % position, *own] for position, own in enumerate(parts, 1)]
    require(all(len(own) == 3 and all(own) and own[0] != b"label" for own in parts))

    def entries(name):
        return [(index, raw_key(index), number(value)) for field, index, value in parts if field == name.encode()]

    for name in columns.parsed:
        require(all(value in (0, 1) for _, _, value in entries(name)))
        is_raw = name in columns.schema.with_mode("raw")
        sample.keys[name] = [key if is_raw else hashed_key(name, text) for text, key, value in entries(name) if value]
    for name in columns.schema.dense:
        require(len(entries(name)) <= 1)
        require(all(key == format.only_indexes.get(name, key) or value == 0 for _, key, value in entries(name)))
        sample.numbers[name] = [value for _, _, value in entries(name)] or [0]
    return sample


def table_row(names, columns, cells):
    by_name = dict(zip(names, cells, strict=True))
    sample = Sample()
    for name in columns.values:
        sample.numbers[name] = [cell_number(by_name[name])]
    for name in columns.parsed:
        key = cell_key(name, by_name[name], raw=name in columns.schema.with_mode("raw"))
        sample.keys[name] = [] if key is None else [key]
    return sample


def finished(sample, columns):
    """The sample as a parser without a dense transform gives it. Raises ValueError for a wrong label."""
    [label] = sample.numbers[columns.schema.label]
    require(label == -1 or 0 <= label <= 1)
    dense = [value for name in columns.schema.dense for value in sample.numbers[name]]
    return {
        "values": [max(label, 0), 1, 1, *(0 if math.isnan(value) else value for value in dense)],
        "keys": [sample.keys[name] for name in columns.parsed],
        "id": sample.id,
        "content": sample.content,
    }
