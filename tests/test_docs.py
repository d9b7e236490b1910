"""In the Markdown files, every relative link and anchor leads somewhere, and every command's options are accepted."""

import re
import shlex
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from psgpu.cli.command import parse_options
from tests.cli.commands import COMMANDS
from tests.running import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def tokens_of(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def targets_of(page):
    for block in tokens_of(page):
        for token in block.children or []:
            if token.type in ("link_open", "image"):
                yield token.attrs.get("href") or token.attrs["src"]


def anchors_of(page):
    """Return the headings' anchors as GitHub makes them: in lower case, with hyphens for spaces and no punctuation."""
    tokens = tokens_of(page)
    headings = [tokens[i + 1] for i, token in enumerate(tokens) if token.type == "heading_open"]
    texts = ["".join(part.content for part in heading.children) for heading in headings]
    return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in texts}


def broken_links(page):
    broken = []
    for target in targets_of(page):
        url = urlsplit(target)
        if url.scheme:
            continue
        linked = page.parent / unquote(url.path) if url.path else page
        if not linked.exists() or (url.fragment and unquote(url.fragment) not in anchors_of(linked)):
            broken.append(target)
    return broken


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    assert broken_links(page) == []


def test_a_missing_file_or_heading_is_found(tmp_path):
    (tmp_path / "a.md").write_text("# With `--servers`, or not\n\n```sh\n# comment [x](code.md)\n```\n")
    (tmp_path / "b.md").write_text(
        "[good](a.md#with---servers-or-not) [bad](a.md#comment) [self](#none) ![image](lost.png)\n\n"
        "| Page |\n|---|\n| [in a table](lost.md) |\n"
    )
    assert broken_links(tmp_path / "a.md") == []
    assert broken_links(tmp_path / "b.md") == ["a.md#comment", "#none", "lost.png", "lost.md"]


def commands_of(page):
    """Yield the words of each whole command that has declared options."""
    for block in tokens_of(page):
        if block.type == "fence" and block.info == "sh":
            for line in block.content.replace("\\\n", "").splitlines():
                if re.match(rf"psgpu-({'|'.join(COMMANDS)}) ", line) and " ... " not in line:
                    yield shlex.split(line.removesuffix("&"), comments=True)


@pytest.mark.parametrize("page", [page for page in PAGES if any(commands_of(page))], ids=lambda page: page.name)
def test_the_options_of_each_command_go_together(monkeypatch, page):
    for words in commands_of(page):
        monkeypatch.setattr("sys.argv", words)
        options, help_page = COMMANDS[words[0].removeprefix("psgpu-")]
        assert isinstance(parse_options(options, help_page), options)


def test_the_readme_leads_to_every_page():
    linked = {ROOT / urlsplit(target).path for target in targets_of(ROOT / "README.md")}
    assert [page.name for page in PAGES if page not in linked] == ["README.md"]
