"""`--help` has every option once, in groups, and in words that it explains."""

import dataclasses
import re
import shlex

import pytest

from psgpu.cli.command import parse_options
from psgpu.config.options import flag
from psgpu.config.toml import read_options
from tests.cli.commands import COMMANDS
from tests.running import run

each_command = pytest.mark.parametrize("name", COMMANDS)

PADDLES_WORDS = r"embedx\w*|embed_w|cvm|shows?|slots?|accessors?|instances?|root scope"
OWN_TERMS = {
    "key": r"(?<!private )(?<!log )keys?",
    "pass": r"pass|passes",
    "worker": r"workers?",
    "dump": r"dumps?",
    "publication": r"publications?|bases?|deltas?",
    "end of a day": r"end (of )?a day",
}


@pytest.fixture
def printed(monkeypatch, capsys):
    def help_of(name, word="--help", columns=80):
        monkeypatch.setenv("COLUMNS", str(columns))
        monkeypatch.setenv("NO_COLOR", "1")
        monkeypatch.setattr("sys.argv", [f"psgpu-{name}", word])
        with pytest.raises(SystemExit, match="0"):
            parse_options(*COMMANDS[name])
        return capsys.readouterr().out

    return help_of


def groups_of(text):
    """Return each title's entries, as pairs of the first flag and all that follows it."""
    groups = {}
    for title, body in re.findall(r"^(\S.*):\n((?: .*\n)+)", text, re.MULTILINE):
        entries = re.findall(r"^  (--[\w-]+)(.*\n(?:   .*\n)*)", body, re.MULTILINE)
        if entries and title != "options":  # argparse's own
            groups[title] = [(name, " ".join(rest.split())) for name, rest in entries]
    return groups


def entries_of(text):
    return [entry for entries in groups_of(text).values() for entry in entries]


@each_command
def test_every_option_stands_once_under_a_title(printed, name):
    options, _ = COMMANDS[name]
    groups = groups_of(printed(name))
    flags = [option for option, _ in entries_of(printed(name))]
    assert sorted(flags) == sorted(flag(field.name) for field in dataclasses.fields(options))
    assert next(iter(groups)) == "Common options"
    assert groups.keys().isdisjoint(options.sections()), "give the section a group in psgpu/cli/help_texts.py"


@each_command
def test_a_toml_file_takes_each_option_in_the_section_that_the_help_names(printed, tmp_path, name):
    options, _ = COMMANDS[name]
    lines = []
    for option, text in entries_of(printed(name)):
        section = re.search(r"\[(\w+)\]$", text)[1]
        lines.append(f"{section}.{option.removeprefix('--')} = 1")
    (tmp_path / "all.toml").write_text("\n".join(lines))
    assert read_options(str(tmp_path / "all.toml"), options).keys() == {f.name for f in dataclasses.fields(options)}


@each_command
def test_the_short_help_has_the_examples_and_the_common_options_alone(printed, name):
    brief = printed(name, "-h")
    assert groups_of(brief) == {"Common options": groups_of(printed(name))["Common options"]}
    assert f"Examples:\n  psgpu-{name} " in brief


@each_command
def test_the_help_has_no_word_of_paddles_and_explains_its_own(printed, name):
    text = printed(name)
    entries = [own_text for _, own_text in entries_of(text)]
    prose = re.sub(r'--[\w-]+|"\w+"|\[\w+\]|slot-value|feasign-slot', "", " ".join(entries)).lower()
    assert re.findall(rf"\b(?:{PADDLES_WORDS})\b", prose) == []
    terms = text.partition("Terms:")[2].partition("\n\n")[0]
    for term, forms in OWN_TERMS.items():
        if re.search(rf"\b(?:{forms})\b", prose):
            assert f"\n  {term}  " in terms


@each_command
def test_the_examples_are_accepted(monkeypatch, name):
    options, page = COMMANDS[name]
    examples = [shlex.split(line) for line in page.examples if line.startswith(f"psgpu-{name} ")]
    assert examples
    for words in examples:
        monkeypatch.setattr("sys.argv", words)
        assert isinstance(parse_options(options, page), options)


@each_command
def test_the_help_fits_a_terminal_and_breaks_no_flag(printed, name):
    lines = printed(name).partition("\n\n")[2].splitlines()  # argparse does not wrap a usage that it is given
    assert [line for line in lines if len(line) > 80 and not line.startswith("  --")] == []
    assert [line for line in lines if re.search(r"\w-$", line)] == []
    assert groups_of(printed(name, columns=1)) == groups_of(printed(name))


@each_command
def test_the_command_prints_its_own_page(name):
    _, page = COMMANDS[name]
    assert page.examples[0] in run(name, "--help").stdout
