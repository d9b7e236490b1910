"""From `--model` to a module."""

import functools
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from psgpu.config.model_settings import ModelSettings
from psgpu.config.python_values import PickledClass
from psgpu.errors import InputError, nearest
from psgpu.models import Bst, DcnV2, DeepFm, Din, Dlrm, Dnn, Esmm, Lr, Mmoe, Ple, WideDeep
from psgpu.models.model_schema import ModelSchema
from psgpu.schema import Schema

BUILT_IN = {
    "dnn": Dnn,
    "wide_deep": WideDeep,
    "deepfm": DeepFm,
    "dcn_v2": DcnV2,
    "dlrm": Dlrm,
    "lr": Lr,
    "din": Din,
    "bst": Bst,
    "mmoe": Mmoe,
    "ple": Ple,
    "esmm": Esmm,
}


def build_model(settings: ModelSettings, schema: Schema) -> nn.Module:
    model_class = _model_class(settings)
    model_schema = ModelSchema.of(schema)
    try:
        inspect.signature(model_class).bind(model_schema, **settings.arguments)
    except TypeError as error:
        raise InputError(f"--model {settings.name}: it is built as Class(schema, **model_args), but: {error}") from None
    model: nn.Module = model_class(model_schema, **settings.arguments)
    return model


def name_of(model_class: Any) -> str:
    """Return what `--model` would be for a class. A checkpoint holds that, and never the class."""
    if isinstance(model_class, nn.Module):
        own = type(model_class).__name__
        raise InputError(f"model is an instance of {own}. Give its class: psgpu builds it as {own}(schema, ...).")
    if not (isinstance(model_class, type) and issubclass(model_class, nn.Module)):
        raise InputError(f"model is {model_class!r}; it must be a name, or a subclass of torch.nn.Module")
    for name, built_in in BUILT_IN.items():
        if model_class is built_in:
            return name
    return f"{model_class.__module__}:{model_class.__qualname__}"


def _model_class(settings: ModelSettings) -> Any:
    if isinstance(settings.given_class, PickledClass):
        return settings.given_class.load()
    return settings.given_class or BUILT_IN.get(settings.name) or _user_class(settings.name)


def _user_class(name: str) -> Any:
    source, _, attribute = name.rpartition(":")
    if not source:
        raise InputError(
            f'--model: no model "{name}".{nearest(name, BUILT_IN)} '
            f"Give {', '.join(BUILT_IN)}, FILE.py:Class or module:Class."
        )
    module = user_module("--model", source)
    *outer_names, own_name = attribute.split(".")
    scope = functools.reduce(lambda outer, inner: getattr(outer, inner, None), outer_names, module)
    members = getattr(scope, "__dict__", {})
    classes = {key: value for key, value in members.items() if isinstance(value, type) and issubclass(value, nn.Module)}
    if own_name in classes:
        return classes[own_name]
    if source == "__main__" or "<locals>" in outer_names:
        raise InputError(
            f"--model {name}: that class was defined in a notebook, a script or a function, and is not here. "
            f"Put it in a file and give --model FILE.py:{own_name}, or in Python model={own_name}."
        )
    raise InputError(f'--model: {source} has no torch.nn.Module class "{attribute}".{nearest(attribute, classes)}')


def user_module(flag: str, source: str) -> Any:
    """Import a file that ends in `.py`, or a dotted name. Errors name the flag that gave it."""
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
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    sys.path.append(str(path.resolve().parent))  # it may import its neighbours
    spec.loader.exec_module(module)
    return module


def _import_name(name: str) -> Any:
    sys.path.append(str(Path.cwd()))
    return importlib.import_module(name)


@torch.no_grad()
def load_variables(model: nn.Module, stored: Mapping[str, Tensor], source: object) -> None:
    """Copy a root scope into the model's own tensors, so that a compiled model sees the new values too."""
    required = {name: value for name, value in model.state_dict().items() if isinstance(value, Tensor)}
    missing = sorted(required.keys() - stored.keys())
    if missing:
        raise InputError(
            f'{source} has no "{missing[0]}", which the model has. --init-parts tables loads no dense weights.'
        )
    targets = dict(model.named_buffers()) | required  # a state_dict lacks the buffers that are not persistent
    for name, value in stored.items():
        target = targets.get(name)
        if target is None and "/" in name:  # such as metrics/sums, which is psgpu's and not the model's
            continue
        if target is None or target.shape != value.shape:
            has = "lacks it" if target is None else f"has {list(target.shape)}"
            raise InputError(f'{source} has "{name}" of shape {list(value.shape)}, and the model {has}')
        target.copy_(value)
