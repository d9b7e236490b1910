"""What the commands share: flags made from option declarations."""

import argparse
import dataclasses
import sys
import tomllib
import typing
from typing import Any, NoReturn, TypeVar

import psgpu
from psgpu.cli.help_layout import HelpPage, beside_flag, option_text
from psgpu.config.options import Field, Options, converted, declaration_of, flag, is_path, type_of
from psgpu.errors import InputError, nearest, warn

Config = TypeVar("Config", bound=Options)


class Parser(argparse.ArgumentParser):
    """Leaves out what was not given, takes no abbreviations, and fails with one line."""

    def __init__(self, **settings: Any) -> None:
        self.flags: list[str] = []  # for suggestions
        self.subcommands: dict[str, Parser] = {}
        self._subparsers_action: Any = None
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **settings)
        self.add_argument("--version", action="version", version=f"psgpu {psgpu.__version__}")

    def add_argument(self, *names: str, **settings: Any) -> argparse.Action:
        action = super().add_argument(*names, **settings)
        self.flags += action.option_strings
        return action

    def add_options(self, title: str, options: type[Options]) -> None:
        self.add_group(title, {field: option_text(field) for field in dataclasses.fields(options)})

    def add_group(self, title: str, texts: dict[Field, str]) -> None:
        """Add a flag for each of these options, with its text in the help."""
        group = self.add_argument_group(title)
        for field, text in texts.items():
            action = group.add_argument(flag(field.name), help=text, **_syntax(field))
            self.flags += action.option_strings

    def subcommand(self, run: Any) -> "Parser":
        """Add a subcommand that is named and described by its function, which gets the given arguments."""
        if self._subparsers_action is None:
            self._subparsers_action = self.add_subparsers(required=True, metavar="COMMAND", parser_class=Parser)
        name = run.__name__.strip("_")
        parser: Parser = self._subparsers_action.add_parser(name, help=run.__doc__, description=run.__doc__)
        parser.set_defaults(run=run)
        self.subcommands[name] = parser
        return parser

    def error(self, message: str) -> NoReturn:
        raise InputError(message)

    def values(self) -> dict[str, Any]:
        """Return the arguments of the command line by name."""
        known, unknown = self.parse_known_args()
        if unknown:
            word = unknown[0].split("=")[0]
            parsers = [self, *self.subcommands.values()]
            others = [other for parser in parsers for other in parser.flags if other != word]
            raise InputError(f"unknown argument {word}.{nearest(word, others)}")
        return vars(known)

    def dispatch(self) -> None:
        """Run the subcommand that the command line names."""
        values = self.values()
        run = values.pop("run")
        run(**values)


def parse_options(options: type[Config], page: HelpPage) -> Config:
    """Make the options from the command line and from the file that its `--config` names."""
    flags = _parser(options, page, is_brief="-h" in sys.argv[1:]).values()
    values = {}
    if "config" in flags:
        from psgpu.config.toml import read_options

        values = read_options(flags.pop("config"), options)
    fields = {field.name: field for field in dataclasses.fields(options)}
    for name, value in flags.items():
        field = fields[name]
        if typing.get_origin(type_of(field)) is dict:  # NAME=VALUE flags add to the file's entries
            from_flags = dict(value) if _takes_any_value(field) else value
            values[name] = converted(values.get(name, {}), field) | converted(from_flags, field)
        elif declaration_of(field).repeatable:
            values[name] = ",".join(value)
        else:
            values[name] = value
    return options.from_values(values)


def _parser(options: type[Options], page: HelpPage, is_brief: bool) -> Parser:
    """A brief parser has all flags too, but its help shows only the first group."""
    parser = Parser(
        usage=f"%(prog)s {page.usage} [options]",
        description=page.description(with_terms=not is_brief),
        epilog="--help lists all options." if is_brief else "-h lists only the common options.",
        formatter_class=argparse.RawTextHelpFormatter,
        add_help=False,
    )
    parser.add_argument("-h", "--help", action="help", help="print the common options (-h), or all (--help)")
    config_text = "TOML file of options, each at the top or in the [section] that is named beside it; flags win over it"
    parser.add_argument("--config", metavar="FILE", help=beside_flag(config_text))
    section_of = {field: section for section, fields in options.sections().items() for field in fields}
    for number, (title, fields) in enumerate(page.grouped(options).items()):
        if is_brief and number > 0:
            texts = dict.fromkeys(fields, argparse.SUPPRESS)
        else:
            texts = {field: beside_flag(f"{option_text(field)} [{section_of[field]}]") for field in fields}
        parser.add_group(title, texts)
    return parser


def _syntax(field: Field) -> dict[str, Any]:
    """Return the arguments of `add_argument` that say what follows the option's flag."""
    declaration = declaration_of(field)
    wanted = type_of(field)
    container = typing.get_origin(wanted)
    if wanted is bool:
        return {"action": argparse.BooleanOptionalAction}
    if container is dict and _takes_any_value(field):
        return {"metavar": declaration.metavar, "action": "append", "type": _assignment}
    if container is dict or declaration.repeatable:
        return {"metavar": declaration.metavar, "action": "append"}
    if container is tuple and is_path(field):
        return {"metavar": declaration.metavar, "action": "extend", "nargs": "+"}

    if declaration.metavar:
        metavar = declaration.metavar
    elif container is typing.Literal:
        metavar = "|".join(typing.get_args(wanted))
    else:
        metavar = "N" if wanted is int else "X"
    action = LastCounts if "," in metavar else "store"
    if declaration.bare:
        return {"metavar": metavar, "action": action, "nargs": "?", "const": declaration.bare}
    return {"metavar": metavar, "action": action}


class LastCounts(argparse.Action):
    """Of a repeated flag the last counts. This says so, for a flag whose user may have meant to add to it."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, name: str | None = None) -> None:
        earlier = getattr(namespace, self.dest, None)
        if earlier not in (None, value):
            advice = "To give both, join them with a comma." if "," in str(self.metavar) else "It takes only one."
            warn(f"{name} {value} replaces {name} {earlier}. {advice}")
        setattr(namespace, self.dest, value)


def _takes_any_value(mapping: Field) -> bool:
    return typing.get_args(type_of(mapping))[1] is Any


def _assignment(text: str) -> tuple[str, Any]:
    """Parse NAME=VALUE. The value is read as TOML if it is valid TOML, and as a text otherwise."""
    name, equals, value = text.partition("=")
    if not equals or not (name.isidentifier() or name.isdecimal()):
        raise argparse.ArgumentTypeError(f'"{text}" is not NAME=VALUE')
    if value in ("True", "False"):  # as Python spells them
        return name, value == "True"
    try:
        parsed = tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return name, value
    except (RecursionError, ValueError):
        raise argparse.ArgumentTypeError(f"the value of {name} is nested too deeply, or has too many digits") from None
    is_date_or_time = not isinstance(parsed, bool | int | float | str | list | dict)
    return name, value if is_date_or_time else parsed
