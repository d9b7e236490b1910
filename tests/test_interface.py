"""docs/interface.md is the public interface. Lines may be added to it; a released one may only grow."""

import dataclasses
import inspect
import itertools
import re
import subprocess
import textwrap

import pytest

import psgpu
from psgpu.cli import dump_command, table_command
from psgpu.config.job import JobConfig
from psgpu.config.options import flag
from psgpu.config.predict_options import PredictConfig
from psgpu.config.score_options import ScoreConfig
from psgpu.config.server_options import ServerConfig
from psgpu.rpc import wire
from psgpu.scoring.predictor import Predictor
from tests.running import ROOT


def signature(name, function):
    """Without `self` and without annotations."""
    parameters = inspect.signature(function).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def method_lines(name, cls):
    methods = {}
    for base in cls.__mro__:
        if base.__module__.startswith("psgpu"):
            methods |= {key: method for key, method in vars(base).items() if not key.startswith("_")}
    methods.pop("extra_repr", None)  # torch calls it
    return [
        f"{name}.{key}" if isinstance(method, property) else signature(f"{name}.{key}", method)
        for key, method in methods.items()
    ]


def lines_of(name, value, with_methods):
    if value is JobConfig:
        return [f"{name}: the options of psgpu-train"]
    if not inspect.isclass(value):
        return [signature(name, value)]
    if issubclass(value, Exception):
        return [f"{name}: a {value.__base__.__name__}"]
    is_record = dataclasses.is_dataclass(value) or issubclass(value, tuple)
    first = f"{name}: {' '.join(value.__annotations__)}" if is_record else signature(name, value)
    return [first, *(method_lines(name, value) if with_methods else [])]


def exported_lines(module, with_methods=True):
    for name in module.__all__:
        yield from lines_of(f"{module.__name__}.{name}", getattr(module, name), with_methods)


def python_lines():
    yield from exported_lines(psgpu)
    yield from method_lines("psgpu.load(...)", Predictor)
    yield from exported_lines(psgpu.nn)
    yield from exported_lines(psgpu.models, with_methods=False)


def command_lines():
    configs = {"train": JobConfig, "predict": PredictConfig, "serve": ServerConfig, "score": ScoreConfig}
    for name, options in configs.items():
        flags = [flag(field.name) for fields in options.sections().values() for field in fields]
        yield f"psgpu-{name} --config {' '.join(flags)}"
    for name, module in (("table", table_command), ("dump", dump_command)):
        for command, parser in module._parser().subcommands.items():
            words = [
                action.option_strings[0] if action.option_strings else action.metavar for action in parser._actions
            ]
            own_words = [word for word in words if word not in ("-h", "--version")]
            yield f"psgpu-{name} {command} {' '.join(own_words)}"


def rpc_lines():
    def numbered_fields(message):
        return " ".join(f"{field.name}={field.number}" for field in message.DESCRIPTOR.fields)

    for name, (request, reply) in wire.METHODS.items():
        yield f"{name}({numbered_fields(request)}) -> ({numbered_fields(reply)})"


def listing(lines):
    wrapper = textwrap.TextWrapper(116, subsequent_indent="    ", break_on_hyphens=False)
    return "".join(f"{wrapper.fill(line)}\n" for line in lines)


def blocks_of(page):
    return re.findall(r"```text\n(.*?)```", page, re.DOTALL)


def test_the_documented_interface_is_the_real_one():
    documented = blocks_of((ROOT / "docs/interface.md").read_text())
    assert documented == [listing(command_lines()), listing(python_lines()), listing(rpc_lines())]


def entries_of(page):
    """For each listed name, the words that follow it: flags, parameters with their defaults, or fields."""
    entries = {}
    for line in "".join(blocks_of(page)).replace("\n    ", " ").replace("(...)", "").splitlines():
        name = re.match(r"[\w.-]+( [a-z]+)?", line)[0]
        entries[name] = re.findall(r"[^\s,():]+", line.removeprefix(name))
    return entries


def test_all_that_the_release_listed_is_still_there():
    shown = subprocess.run(["git", "show", "ae14e70:docs/interface.md"], cwd=ROOT, capture_output=True, text=True)
    if shown.returncode:
        pytest.skip("this copy of the project lacks the history")
    released = entries_of(shown.stdout)
    today = entries_of((ROOT / "docs/interface.md").read_text())
    assert len(released) > 60
    for name, words in released.items():
        assert set(words) <= set(today[name]), name
        if name.startswith("psgpu."):
            positional = list(itertools.takewhile(lambda word: word != "*", words))
            assert today[name][: len(positional)] == positional, name
