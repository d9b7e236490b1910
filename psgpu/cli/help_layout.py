"""How a command's `--help` is laid out: examples, the common options, and then the others in groups by topic."""

import dataclasses
import shutil
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass

from psgpu.config.options import Field, Options, declaration_of, flag

_WIDEST = 110
_INDENT = 24  # of an option's text, as argparse has it
_NARROWEST = 30  # of that text


@dataclass(frozen=True, kw_only=True)
class HelpPage:
    usage: str
    summary: str
    examples: tuple[str, ...]
    terms: Mapping[str, str]  # psgpu's own words that the options' texts use, and what they mean
    # By title, the common options first. Each has flags, and [sections] for the options that no group names.
    groups: Mapping[str, str]

    def grouped(self, options: type[Options]) -> dict[str, list[Field]]:
        """Return every option once, under its title. A section that no group names comes last, under its own name."""
        sections = options.sections()
        by_flag = {flag(field.name): field for fields in sections.values() for field in fields}
        named = {word for words in self.groups.values() for word in words.split()}
        members = {name: [field] for name, field in by_flag.items()}
        for section, fields in sections.items():
            members[f"[{section}]"] = [field for field in fields if flag(field.name) not in named]

        groups = dict(self.groups) | {section: f"[{section}]" for section in sections if f"[{section}]" not in named}
        return {title: [field for word in words.split() for field in members[word]] for title, words in groups.items()}

    def description(self, with_terms: bool) -> str:
        paragraphs = [_wrapped(self.summary), "Examples:\n" + "\n".join(f"  {line}" for line in self.examples)]
        if with_terms:
            terms = [_wrapped(meaning, f"  {term}".ljust(_INDENT)) for term, meaning in self.terms.items()]
            paragraphs.append("Terms:\n" + "\n".join(terms))
        return "\n\n".join(paragraphs)


def option_text(field: Field) -> str:
    """Return the option's help, with its default."""
    text = declaration_of(field).help
    if field.default is True:
        text += " (default: on)"
    elif field.default is not False and field.default not in (None, (), dataclasses.MISSING):
        text += f" (default: {field.default})"
    return text.replace("%", "%%")  # argparse formats it


def beside_flag(text: str) -> str:
    """Wrap a text for the column beside the flags. argparse's own wrapping would break a flag at its hyphens."""
    return textwrap.fill(text, _width() - _INDENT, break_on_hyphens=False, break_long_words=False)


def _wrapped(text: str, lead: str = "") -> str:
    return textwrap.fill(text, _width(), initial_indent=lead, subsequent_indent=" " * len(lead), break_on_hyphens=False)


def _width() -> int:
    return max(_INDENT + _NARROWEST, min(shutil.get_terminal_size().columns - 2, _WIDEST))
