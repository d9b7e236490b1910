"""Compiling or loading a model's kernels before it is served, so that no first request is slow."""

import contextlib

from psgpu.scoring.inputs.tensors import TEXT, Header, Tensors, packed_numbers, packed_texts
from psgpu.scoring.model_version import ModelVersion

_ROWS = 2


def warm_up(version: ModelVersion) -> None:
    """Score a made-up request in both ways in which one can be read."""
    parser = version.reading.requests
    headers = tuple(header._replace(shape=(_ROWS, *header.shape[1:])) for header in parser.inputs.described())
    tensors = Tensors(headers, [_made_up_content(header) for header in headers])
    with contextlib.suppress(Exception):  # such values need not suit every model, and a real request will tell
        version.score(parser.parse(tensors))
        version.score(parser.parse_as_table(tensors))


def _made_up_content(header: Header) -> bytes:
    if header.datatype == TEXT:
        return packed_texts([b"1000000000"] * header.size)  # a key, a number and a time alike
    return packed_numbers(header, [1] * header.size)
