"""From `--model` to a module."""

import importlib
import importlib.util
import inspect
import sys
from pathlib import Path
from typing import Any

from torch import nn

from psgpu.data.schema import Schema
from psgpu.errors import InputError, nearest
from psgpu.models import Dnn, WideDeep

BUILT_IN = {"dnn": Dnn, "wide_deep": WideDeep}


def build_model(name: str, schema: Schema, arguments: dict[str, Any]) -> nn.Module:
    kind = BUILT_IN.get(name) or _user_class(name)
    try:
        inspect.signature(kind).bind(schema, **arguments)
    except TypeError as error:
        raise InputError(f"--model {name}: it is built as Class(schema, **model_args), but: {error}") from None
    model: nn.Module = kind(schema, **arguments)
    return model


def _user_class(name: str) -> Any:
    source, _, attribute = name.rpartition(":")
    if not source:
        raise InputError(
            f'--model: no model "{name}".{nearest(name, BUILT_IN)} '
            f"Give {', '.join(BUILT_IN)}, FILE.py:Class or module:Class."
        )
    module = user_module("--model", source)
    classes = {
        key: value for key, value in vars(module).items() if isinstance(value, type) and issubclass(value, nn.Module)
    }
    if attribute not in classes:
        raise InputError(f'--model: {source} has no torch.nn.Module class "{attribute}".{nearest(attribute, classes)}')
    return classes[attribute]


def user_module(flag: str, source: str) -> Any:
    """The module of a file that ends in `.py`, or of a dotted name."""
    try:
        return _import_file(flag, Path(source)) if source.endswith(".py") else _import_name(source)
    except SyntaxError as error:
        raise InputError(f"{error.filename}:{error.lineno}: {error.msg}") from None
    except ModuleNotFoundError as error:
        raise InputError(f"{flag}: cannot import {source}: {error}") from None


def _import_file(flag: str, path: Path) -> Any:
    if not path.is_file():
        raise InputError(f"{flag}: {path}: no such file")
    spec = importlib.util.spec_from_file_location(f"psgpu_user_{flag.strip('-').replace('-', '_')}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.resolve().parent))  # it may import its neighbours
    spec.loader.exec_module(module)
    return module


def _import_name(name: str) -> Any:
    sys.path.append(str(Path.cwd()))
    return importlib.import_module(name)
