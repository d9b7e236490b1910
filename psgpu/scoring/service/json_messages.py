"""The bodies of the Open Inference Protocol over HTTP: JSON, perhaps followed by tensors as bytes."""

import math
from itertools import chain
from typing import Any, NamedTuple

import msgspec

from psgpu.errors import InputError
from psgpu.rpc.wire import TooLarge
from psgpu.scoring.inputs.tensors import (
    LENGTHS,
    NUMBER_TYPES,
    TEXT,
    Header,
    Tensors,
    check_header,
    check_tensor_count,
    packed_numbers,
    packed_texts,
)
from psgpu.scoring.service.inference import ID_PARAMETER, OUTPUT_TYPE, Scored

JSON_LENGTH_HEADER = "Inference-Header-Content-Length"  # of the JSON, in a body that has bytes after it

_MOST_ITEMS = 1 << 20  # each becomes a Python object, and meanwhile no other thread runs
_BEFORE_ITEMS = (b",", b"[", b"{")
_NONE = type(None)
_NOT_JSON = (b"NaN", b"Infinity")  # Python and JavaScript print them


class _Parameters(msgspec.Struct, frozen=True):
    binary_data_size: int | None = None  # of an input that follows the JSON
    binary_data: bool | None = None  # whether an output is to follow the JSON
    binary_data_output: bool = False  # the same, for the request's outputs in general


class _Input(msgspec.Struct):
    name: str
    datatype: str
    shape: tuple[int, ...]
    data: list[Any] | None = None
    parameters: _Parameters | None = None


class _Output(msgspec.Struct):
    name: str
    parameters: _Parameters | None = None


class _Request(msgspec.Struct):
    inputs: list[_Input]
    id: str | None = None
    outputs: list[_Output] | None = None
    parameters: _Parameters | None = None


_DECODER = msgspec.json.Decoder(_Request)


class Body(NamedTuple):
    content: bytes
    json_length: int | None  # None if it is all JSON


class InferRequest:
    def __init__(self, content: bytes, json_length: str | None) -> None:
        """`json_length` is the value of JSON_LENGTH_HEADER, if there is one. Raises if the body is not well formed."""
        end_of_json = _end_of_json(content, json_length)
        self._request = _decoded(content[:end_of_json])
        check_tensor_count(max(len(self._request.inputs), len(self._request.outputs or ())))
        self.wanted = [output.name for output in self._request.outputs or ()]
        self.tensors = _tensors_of(self._request.inputs, content, end_of_json)

    def reply(self, model_name: str, scored: Scored) -> Body:
        outputs = []
        binary_parts = []
        for name, values in scored.outputs.items():
            output: dict[str, Any] = {"name": name, "datatype": OUTPUT_TYPE, "shape": values.shape}
            if self._wants_binary(name):
                binary_parts.append(values.tobytes())
                output["parameters"] = {"binary_data_size": values.nbytes}
            else:
                output["data"] = values.ravel().tolist()
            outputs.append(output)
        reply = {
            "model_name": model_name,
            "model_version": str(scored.version.number),
            "parameters": {ID_PARAMETER: scored.version.id},
            "outputs": outputs,
        }
        if self._request.id is not None:
            reply["id"] = self._request.id
        text = msgspec.json.encode(reply)
        return Body(b"".join([text, *binary_parts]), json_length=len(text) if binary_parts else None)

    def _wants_binary(self, name: str) -> bool:
        for output in self._request.outputs or ():
            if output.name == name and output.parameters and output.parameters.binary_data is not None:
                return output.parameters.binary_data
        return bool(self._request.parameters and self._request.parameters.binary_data_output)


def _end_of_json(content: bytes, json_length: str | None) -> int:
    if json_length is None:
        return len(content)
    is_number = json_length.isascii() and json_length.isdigit() and len(json_length) < 20
    if not is_number or int(json_length) > len(content):
        raise InputError(f'{JSON_LENGTH_HEADER} is "{json_length[:40]}", and the body has {len(content)} bytes')
    return int(json_length)


def _decoded(text: bytes) -> _Request:
    if len(text) > _MOST_ITEMS and sum(map(text.count, _BEFORE_ITEMS)) > _MOST_ITEMS:
        raise TooLarge(f"the request's JSON has more than {_MOST_ITEMS:,} commas and brackets. Send binary tensors")
    try:
        return _DECODER.decode(text)
    except msgspec.ValidationError as error:
        raise InputError(f"the request is not of the protocol's form: {error}") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        advice = ". It has no NaN or Infinity; a missing value is null" if any(map(text.count, _NOT_JSON)) else ""
        raise InputError(f"the request cannot be read as JSON: {error}{advice}") from None


def _tensors_of(inputs: list[_Input], content: bytes, end_of_json: int) -> Tensors:
    headers = []
    contents = []
    read = end_of_json
    for given in inputs:
        header = Header(given.name, given.datatype, given.shape)
        size = given.parameters.binary_data_size if given.parameters else None
        if (size is None) == (given.data is None):
            raise InputError(f'input "{given.name}" must have either "data" or the parameter "binary_data_size"')
        if size is not None:
            if not 0 <= size <= len(content) - read:
                raise InputError(f'input "{given.name}" announces {size} bytes, and {len(content) - read} are left')
            own_content = content[read : read + size]
            read += size
        else:
            check_header(header)
            header, own_content = _packed(header, _flattened(header, given.data or []))
        headers.append(header)
        contents.append(own_content)
    if read != len(content):
        raise InputError(f"the body has {len(content) - read} bytes after those that its inputs announce")
    return Tensors(tuple(headers), contents)


def _flattened(header: Header, data: list[Any]) -> list[Any]:
    """The protocol allows a list for each row, or all values in one."""
    if len(header.shape) == 2 and data and type(data[0]) is list:
        for row, values in enumerate(data):
            if type(values) is not list or len(values) != header.shape[1]:
                raise InputError(f'row {row} of input "{header.name}" is no list of {header.shape[1]} values')
        data = list(chain.from_iterable(data))
    if len(data) != header.size:
        raise InputError(
            f'input "{header.name}" has {len(data)} values, and its shape {list(header.shape)} needs {header.size}'
        )
    return data


def _packed(header: Header, values: list[Any]) -> tuple[Header, bytes]:
    """A null becomes NaN among floats. Among integers and booleans, all become text, in which it is empty."""
    kinds = set(map(type, values))
    allowed = _json_types(header.datatype)
    if not kinds <= allowed:
        place = next(place for place, value in enumerate(values) if type(value) not in allowed)
        found = msgspec.json.encode(values[place])[:60].decode(errors="ignore")
        raise InputError(f'input "{header.name}" is {header.datatype}, and its value {place} is {found}')
    if header.datatype == TEXT:
        return header, packed_texts([(value or "").encode() for value in values])
    if _NONE not in kinds:
        return header, packed_numbers(header, values)
    if header.datatype.startswith("FP"):
        numbers = [math.nan if value is None else value for value in values]
        return header._replace(nan_is_missing=True), packed_numbers(header, numbers)
    if header.name.endswith(LENGTHS):
        raise InputError(f'input "{header.name}" has null as its value {values.index(None)}, which must be a number')
    packed_numbers(header, [value for value in values if value is not None])  # only to check their range
    texts = [b"" if value is None else msgspec.json.encode(value) for value in values]
    return header._replace(datatype=TEXT), packed_texts(texts)


def _json_types(datatype: str) -> set[type]:
    if datatype == TEXT:
        return {str, _NONE}
    types_by_kind: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}, "f": {int, float}}
    return types_by_kind[NUMBER_TYPES[datatype].kind] | {_NONE}
