"""docs/interface.md is the public interface. Lines may be added to it; a released one may only grow."""

import dataclasses
import inspect
import re
import textwrap

import psgpu
from psgpu.cli import dump, table
from psgpu.config.job import JobConfig, PredictConfig
from psgpu.config.options import flag
from psgpu.config.server_options import ServerConfig
from psgpu.rpc import wire
from psgpu.scoring.predictor import Predictor
from tests.running import ROOT


def signature(name, function):
    parameters = [
        p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values() if p.name != "self"
    ]
    return f"{name}{inspect.Signature(parameters)}"


def python_lines():
    public = {name: getattr(psgpu, name) for name in psgpu.__all__} | {"load(...)": Predictor}
    public |= {
        f"{module}.{name}": getattr(getattr(psgpu, module), name)
        for module in ("nn", "models")
        for name in getattr(psgpu, module).__all__
    }
    for name, value in public.items():
        if value is JobConfig:
            yield "psgpu.JobConfig: the options of psgpu-train"
        elif inspect.isclass(value) and issubclass(value, Exception):
            yield f"psgpu.{name}: a {value.__base__.__name__}"
        elif dataclasses.is_dataclass(value) or hasattr(value, "_fields"):
            yield f"psgpu.{name}: {' '.join(value.__annotations__)}"
        else:
            yield from [signature(f"psgpu.{name}", value)] * (value is not Predictor)
            owners = [
                base
                for base in getattr(value, "__mro__", ())
                if base.__module__.startswith("psgpu") and "models" not in name
            ]
            methods = {
                key: method
                for base in owners
                for key, method in vars(base).items()
                if key[0] != "_" and key != "extra_repr"
            }
            yield from (signature(f"psgpu.{name}.{key}", method) for key, method in methods.items())


def command_lines():
    for name, options in (("train", JobConfig), ("predict", PredictConfig), ("serve", ServerConfig)):
        yield f"psgpu-{name} --config " + " ".join(
            flag(field.name) for fields in options.sections().values() for field in fields
        )
    for name, module in (("table", table), ("dump", dump)):
        for command, parser in module._parser().subcommands.items():
            words = (
                action.option_strings[0] if action.option_strings else action.metavar
                for action in parser._actions[2:]  # after --help and --version
            )
            yield f"psgpu-{name} {command} {' '.join(words)}"


def rpc_lines():
    for name, messages in wire.METHODS.items():
        request, reply = (
            " ".join(f"{field.name}={field.number}" for field in message.DESCRIPTOR.fields) for message in messages
        )
        yield f"{name}({request}) -> ({reply})"


def listings():
    wrapper = textwrap.TextWrapper(116, subsequent_indent="    ", break_on_hyphens=False)
    return [
        "".join(f"{wrapper.fill(line)}\n" for line in lines()) for lines in (command_lines, python_lines, rpc_lines)
    ]


def test_the_documented_interface_is_the_real_one():
    assert re.findall(r"```text\n(.*?)```", (ROOT / "docs/interface.md").read_text(), re.DOTALL) == listings()
