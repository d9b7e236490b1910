"""psgpu-dump convert and psgpu-dump report."""

import csv

import pyarrow.parquet
import pytest

from psgpu import read_dump
from tests.running import refusal, run


@pytest.fixture
def dump(tmp_path):
    """Its ids, content and names look like formulas, numbers, HTML and TeX."""
    with (tmp_path / "d").open("w") as file:
        for i, id_ in enumerate(["=1+1", "007", "@a", "plain"]):
            file.write(
                f"{id_}\t<script>alert(1)</script>$x^\tlabel:1:{i % 2}\tprediction:1:0.{i}\t=f:2:{2**64 - 1},1\n"
            )
            file.write(f"(0,{i},<b>$^$)1,{i}\n")
    return tmp_path / "d"


def test_texts_stay_texts_in_csv(dump, tmp_path):
    run("dump", "convert", dump, output=tmp_path / "t.csv")
    header, *rows = csv.reader((tmp_path / "t.csv").read_text().splitlines())
    assert header[-1] == "'=f"
    assert [row[0] for row in rows] == ["'=1+1", "'007", "'@a", "plain"]


def test_parquet_holds_what_read_dump_gives(dump, tmp_path):
    run("dump", "convert", dump, output=tmp_path / "t.parquet")
    assert pyarrow.parquet.read_table(tmp_path / "t.parquet").to_pydict() == read_dump(dump).to_pydict()


def test_texts_stay_texts_in_the_report(dump, tmp_path):
    run("dump", "report", dump, dump, by="content", output=tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page and "&lt;b&gt;$^$" in page
    assert page.count("<svg") == 8


def test_a_report_replaces_no_other_file(dump):
    assert "exists already" in refusal("dump", "report", dump, output=dump)
