"""What the commands share: flags made from option declarations, and exit statuses."""

import argparse
import dataclasses
import os
import signal
import sys
import tomllib
import typing
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from psgpu.config.options import Options, declaration_of, flag, is_path, type_of
from psgpu.errors import InputError, JobError, nearest

Config = TypeVar("Config", bound=Options)


class Parser(argparse.ArgumentParser):
    """Leaves out what was not given, takes no abbreviations, and fails with one line."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **settings)
        self._commands: Any = None

    def error(self, message: str) -> NoReturn:
        raise InputError(message)

    def values(self) -> dict[str, Any]:
        known, unknown = self.parse_known_args()
        if unknown:
            word = unknown[0].split("=")[0]
            parsers = [self, *(self._commands.choices.values() if self._commands else ())]
            flags = [flag for parser in parsers for flag in parser._option_string_actions if flag != word]
            raise InputError(f"unknown argument {word}.{nearest(word, flags)}")
        return vars(known)

    def subcommand(self, run: Any) -> "Parser":
        """Named and described by its function, which gets the given arguments."""
        self._commands = self._commands or self.add_subparsers(required=True, metavar="COMMAND", parser_class=Parser)
        parser: Parser = self._commands.add_parser(run.__name__.strip("_"), help=run.__doc__, description=run.__doc__)
        parser.set_defaults(run=run)
        return parser

    def dispatch(self) -> None:
        values = self.values()
        values.pop("run")(**values)

    def add_options(self, options: type[Options]) -> None:
        for section, fields in options.sections().items():
            group = self.add_argument_group(section)
            for field in fields:
                group.add_argument(flag(field.name), **_argument(field))


def parse_options(options: type[Config], description: str, usage: str) -> Config:
    parser = Parser(description=description, usage=f"%(prog)s {usage} [options]")
    parser.add_argument("--config", metavar="FILE", help="TOML file of options; flags win over it")
    parser.add_options(options)
    flags, values = parser.values(), {}
    if "config" in flags:
        from psgpu.config.toml import read_options

        values = read_options(flags.pop("config"), options)
    for name, value in flags.items():
        if isinstance(value, list) and value and isinstance(value[0], tuple):
            value = dict(values.get(name, {})) | dict(value)
        values[name] = value
    return options.from_values(values)


def _argument(field: dataclasses.Field[Any]) -> dict[str, Any]:
    wanted, metavar, text = type_of(field), declaration_of(field).metavar, declaration_of(field).help
    origin = typing.get_origin(wanted)
    if field.default not in (None, (), dataclasses.MISSING) and field.default is not False:
        text += f" (default: {'on' if field.default is True else field.default})"
    described: dict[str, Any] = {"help": text.replace("%", "%%")}
    if wanted is bool:
        return described | {"action": argparse.BooleanOptionalAction}
    if origin is dict:
        return described | {"metavar": metavar, "action": "append", "type": _assignment}
    if origin is tuple and is_path(field):
        return described | {"metavar": metavar, "nargs": "+", "action": "extend"}
    if origin is typing.Literal:
        metavar = metavar or "|".join(typing.get_args(wanted))
    if declaration_of(field).bare:
        described |= {"nargs": "?", "const": declaration_of(field).bare}
    return described | {"metavar": metavar or ("N" if wanted is int else "X")}


def _assignment(text: str) -> tuple[str, Any]:
    """The value is read as TOML if it is valid TOML, and as a text otherwise."""
    name, equals, value = text.partition("=")
    if not equals or not (name.isidentifier() or name.isdecimal()):
        raise argparse.ArgumentTypeError(f'"{text}" is not NAME=VALUE')
    try:
        parsed = tomllib.loads(f"value = {value.lower() if value in ('True', 'False') else value}")["value"]
    except tomllib.TOMLDecodeError:
        return name, value
    return name, parsed if isinstance(parsed, bool | int | float | str | list | dict) else value


def end_on_sigterm() -> None:
    def end(*_: Any) -> NoReturn:
        raise JobError("stopped by SIGTERM")

    signal.signal(signal.SIGTERM, end)


def run_command(command: Callable[[], None]) -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # psgpu reports gRPC's failures itself
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    name = os.path.basename(sys.argv[0])
    try:
        command()
        sys.stdout.flush()
    except (InputError, JobError) as error:
        print(f"{name}: error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt:
        print(f"{name}: interrupted by Ctrl-C", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
