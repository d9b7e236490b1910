"""The bytes in which values travel between processes that may be on different machines.

Unlike a pickle, they cannot make the receiver run code: they name only psgpu's own kinds of records, whose fields are
filled in without a call. The form is MessagePack, in which every array begins with a tag that says what it stands for.
"""

import dataclasses
import enum
import importlib
import io
from typing import Any

import msgspec
import numpy as np
import safetensors.torch
from google.protobuf.message import Message
from torch import Tensor

from psgpu.errors import InputError, JobError

_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_PLAIN_TYPES: tuple[Any, ...] = (int, float, str, list, tuple)
_NATIVE_INTEGERS = range(-(2**63), 2**64)


def encode(value: Any) -> bytes:
    """Raises TypeError for a value that cannot travel.

    These can: None, numbers, text and bytes; NumPy's arrays and scalars; tensors on the host; psgpu's dataclasses,
    named tuples, enums and protobuf messages; and lists, tuples, sets and dicts of all those. An exception keeps its
    text, and becomes a JobError unless it is one of psgpu's errors.
    """
    return msgspec.msgpack.encode(_tagged(value))


def decode(data: bytes | memoryview) -> Any:
    try:
        return _untagged(msgspec.msgpack.decode(data))
    except Exception as error:  # the bytes are a peer's, and each library has its own errors for wrong ones
        raise JobError(
            f"cannot read another machine's message ({error}). Do all run the same version of psgpu?"
        ) from None


def _tagged(value: Any) -> Any:
    kind = type(value)
    if value is None or kind in (bool, float, bytes):
        return value
    if kind is int:
        return value if value in _NATIVE_INTEGERS else ["integer", hex(value)]
    if kind is str:  # a file's name need not be UTF-8
        return value if value.isascii() else ["text", value.encode(errors="surrogatepass")]
    if kind in _COLLECTIONS.values():
        return [kind.__name__, *map(_tagged, value)]
    if isinstance(value, dict):
        return ["dict", *([_tagged(key), _tagged(item)] for key, item in value.items())]
    if isinstance(value, np.ndarray | np.generic):
        file = io.BytesIO()
        np.save(file, value, allow_pickle=False)
        return ["array" if isinstance(value, np.ndarray) else "scalar", file.getvalue()]
    if isinstance(value, Tensor):
        return ["tensor", safetensors.torch.save({"": value.detach().contiguous()})]
    if isinstance(value, InputError | JobError):
        return ["error", _name(kind), _tagged(str(value))]
    if isinstance(value, BaseException):
        return _tagged(JobError(f"{kind.__name__}: {value}"))
    if not _is_own(kind.__module__):  # a caller's model_arg may hold a subclass
        for base in _PLAIN_TYPES:
            if isinstance(value, base):
                return _tagged(base(value))
    if isinstance(value, enum.Enum):
        return ["enum", _name(kind), value.name]
    if isinstance(value, Message):
        return ["protobuf", _name(kind), value.SerializeToString()]
    if isinstance(value, tuple):
        return ["named tuple", _name(kind), *map(_tagged, value)]
    if dataclasses.is_dataclass(value):
        return ["dataclass", _name(kind), *(_tagged(getattr(value, field.name)) for field in dataclasses.fields(value))]
    raise TypeError(f"a {kind.__qualname__} cannot be sent to another worker")


def _untagged(tree: Any) -> Any:
    match tree:
        case None | bool() | int() | float() | str() | bytes():
            return tree
        case [str(tag), *items] if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](map(_untagged, items))
        case ["dict", *pairs]:
            return {_untagged(key): _untagged(item) for key, item in pairs}
        case ["integer", digits]:
            return int(digits, 16)
        case ["text", data]:
            return data.decode(errors="surrogatepass")
        case ["array", data]:
            return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
        case ["scalar", data]:
            return _untagged(["array", data])[()]
        case ["tensor", data]:
            return safetensors.torch.load(data)[""]
        case ["error", name, text]:
            kind = _own_class(name, (InputError, JobError))
            return kind.__new__(kind, _untagged(text))
        case ["enum", name, member]:
            return _own_class(name, enum.Enum)[member]
        case ["protobuf", name, data]:
            return _own_class(name, Message).FromString(data)
        case ["named tuple", name, *items]:
            return _own_class(name, tuple)._make(map(_untagged, items))
        case ["dataclass", name, *items]:
            kind = _own_class(name, object)
            fields = dataclasses.fields(kind)  # raises for any other class
            record = object.__new__(kind)
            for field, item in zip(fields, items, strict=True):
                object.__setattr__(record, field.name, _untagged(item))
            return record
    raise ValueError("it has an unknown tag")


def _name(kind: type) -> str:
    if not _is_own(kind.__module__):
        raise TypeError(f"a {kind.__qualname__} cannot be sent to another worker, as it is not psgpu's")
    return f"{kind.__module__}:{kind.__qualname__}"


def _own_class(name: str, base: type | tuple[type, ...]) -> Any:
    module, _, class_name = name.partition(":")
    kind = getattr(importlib.import_module(module), class_name) if _is_own(module) else None
    if not (isinstance(kind, type) and issubclass(kind, base) and _is_own(kind.__module__)):
        raise ValueError(f"{name} is none of psgpu's records")
    return kind


def _is_own(module: str) -> bool:
    return module.startswith("psgpu.")
