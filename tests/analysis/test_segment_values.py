"""Segments under the data's own values, which stay text wherever they are shown."""

import json
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from psgpu.dump.shown_text import shortened, visible
from tests.analysis.dumps import random_fields, write_dump, write_values
from tests.running import run

PARIS = 3823975786448470430
VALUES = ["Paris", "東京", "Zürich\x1b[2J\n", "<b>$x^", " ", "a\u202eb", "x" * 500 + "end"]
SHOWN = ["Paris", "東京", r"Zürich\x1b[2J\n", "<b>$x^", '" "', r"a\u202eb", "xend", str(PARIS + len(VALUES))]


@pytest.fixture
def runs(tmp_path):
    """Only A has values, and none for its last key."""
    fields = random_fields(800)
    fields["city"] = PARIS + fields["user"] % (len(VALUES) + 1)
    for name, predictions in (("a", fields["prediction"]), ("b", fields["prediction"] / 2)):
        (tmp_path / name / "dump/eval").mkdir(parents=True)
        write_dump(tmp_path / name / "dump/eval/part", **fields | {"prediction": predictions})
    write_values(tmp_path / "a", {"city": dict(enumerate(VALUES, PARIS))})
    return tmp_path / "a/dump/eval", tmp_path / "b/dump/eval"


def test_json_keeps_the_key_and_adds_the_value(runs):
    a, b = runs
    expected = {str(key): value for key, value in enumerate([*VALUES, None], PARIS)}
    for words, values in (
        (["metrics", a], expected),
        (["diff", a, b], expected),
        (["diff", b, a], expected),
        (["metrics", b], dict.fromkeys(expected)),
    ):
        segments = json.loads(run("dump", *words, by="city", json=True).stdout)["segments"]
        assert {segment["segment"]: segment["value"] for segment in segments} == values


def test_a_run_takes_the_others_values_but_not_its_buckets(runs, tmp_path):
    a, b = runs
    run("dump", "report", b, a, by="city", output=tmp_path / "r.html")
    assert str(PARIS) not in (tmp_path / "r.html").read_text()
    write_values(tmp_path / "a", {"city": {PARIS: "[1, 2)"}}, bucketed=["city"])
    segments = json.loads(run("dump", "diff", b, a, by="city", json=True).stdout)["segments"]
    assert {segment["value"] for segment in segments} == {None}


@pytest.mark.parametrize("name", ["metrics", "diff"])
def test_the_terminal_gets_aligned_values_without_control_characters(runs, name):
    printed = run("dump", name, *runs[: 1 if name == "metrics" else 2], by="city").stdout
    table = next(part for part in printed.split("\n\n") if part.startswith("segment")).splitlines()
    assert len(table) == 1 + len(SHOWN) and all(line.isprintable() for line in table)
    assert [text for text in SHOWN if text not in printed] == []
    assert str(PARIS) not in printed and "x" * 50 not in printed
    assert len({len(line) + 2 * line.count("東京") for line in table}) == 1


def test_the_report_shows_values_as_text(runs, tmp_path):
    run("dump", "report", runs[0], by="city", output=tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert ">Paris<" in page and ">東京<" in page and "&lt;b&gt;$x^" in page and r"a\u202eb" in page
    assert str(PARIS) not in page and "\x1b" not in page and "\u202e" not in page


def test_a_fields_name_cannot_steer_the_terminal(tmp_path):
    a = write_dump(tmp_path / "a", label=[1], prediction=[0.5], **{"f\x1b": [1], "g\x1b": [1]})
    b = write_dump(tmp_path / "b", label=[1], prediction=[0.5], **{"f\x1b": [2]})
    printed = run("dump", "diff", a, b).stdout + run("dump", "metrics", a, by="f", status=2).stderr
    assert "\x1b" not in printed and printed.count(r"g\x1b") == 2


@given(st.text(st.characters()), st.integers(3, 20))
def test_any_text_is_shown_on_one_line_and_ordinary_text_as_it_is(text, most):
    shown = visible(text)
    assert len(shown.splitlines()) <= 1 and "Cc" not in map(unicodedata.category, shown)
    assert shown == text or not text.isprintable()
    assert len(shortened(text, most)) == min(most, len(text))


def test_a_second_field_to_segment_by_gets_a_warning(runs):
    done = run("dump", "metrics", runs[0], "--by", "user", "--by", "city")
    assert "--by city replaces --by user. It takes only one." in done.stderr
