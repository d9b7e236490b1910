"""The tutorial's own commands run, print what the page shows, and find what it says that they find.

Every fenced block is run, or compared with the output before it. The page indents what is not to be run.
"""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet
import pytest

from tests.running import ROOT, address_of, in_background, program, run

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("tutorial")]

PAGE = (ROOT / "docs/tutorial.md").read_text()
PAGES_ADDRESS = "127.0.0.1:8000"
NUMBER = r"-?\d[\d,]*(?:\.\d+)?(?:e-?\d+)?"


class Walk:
    """Follows the page. `shown` pairs each of its `text` blocks with what the code before it has really printed."""

    def __init__(self, directory):
        self.directory = directory
        self.shown = []
        self.last_output = ""
        self.address = None
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        self._process_options = {"cwd": directory, "env": os.environ | {"PATH": path, "no_proxy": "*"}}

    def follow(self, blocks):
        for number, (language, code) in enumerate(blocks):
            if language == "text":
                self.shown.append((code, self.last_output))
            elif code.startswith("psgpu-score "):
                return self._follow_beside_server(code, blocks[number + 1 :])
            else:
                self._run(language, code)

    def _follow_beside_server(self, code, later_blocks):
        on_free_port = "exec " + code.replace(PAGES_ADDRESS, "127.0.0.1:0")
        with in_background(["bash", "-c", on_free_port], **self._process_options) as server:
            address_of(server)
            self.address = re.fullmatch(r"http on (\S+)\n", server.stdout.readline())[1]
            self.follow(later_blocks)

    def _run(self, language, code):
        if PAGES_ADDRESS in code:
            code = code.replace(PAGES_ADDRESS, self.address)
        interpreter = {"sh": ["bash", "-e", "-c"], "python": [sys.executable, "-c"]}[language]
        done = subprocess.run(
            [*interpreter, code], capture_output=True, text=True, timeout=400, **self._process_options
        )
        assert done.returncode == 0, code + done.stderr
        assert "warning" not in done.stderr, code + done.stderr
        self.last_output = done.stdout


@pytest.fixture(scope="module")
def walk(tmp_path_factory):
    """It starts as the reader does, in a directory with nothing but the script that the page links to."""
    program("curl")
    walk = Walk(tmp_path_factory.mktemp("tutorial"))
    shutil.copy(ROOT / "docs" / re.search(r"\]\((\S+\.py)\)", PAGE)[1], walk.directory)
    walk.follow(re.findall(r"^```(\w+)\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE))
    return walk


def without_figures(text):
    return " ".join(re.sub(NUMBER, "N", text).split())


def test_the_commands_print_what_the_page_shows(walk):
    assert len(walk.shown) == PAGE.count("```text") > 0
    for shown, printed in walk.shown:
        for line in shown.splitlines():
            assert without_figures(line) in without_figures(printed), printed


def test_the_model_is_as_good_as_the_page_shows(walk):
    metrics = json.loads((walk.directory / "out/summary.json").read_text())["eval"]
    shown = re.search(r"^eval: .*", PAGE, re.MULTILINE)[0]
    for name in ("auc", "gauc", "logloss"):
        assert metrics[name] == pytest.approx(float(re.search(rf" {name} ({NUMBER})", shown)[1]), abs=0.01)


def test_the_worst_segment_is_the_tv(walk):
    worst, *others = json.loads(run("dump", "metrics", walk.directory / "out", "--json", by="device").stdout)[
        "segments"
    ]
    assert worst["value"] == "tv"
    assert worst["auc"] == pytest.approx(0.5, abs=0.06)
    assert min(segment["auc"] for segment in others) > 0.75


def test_the_item_matters_most_and_the_weather_not_at_all(walk):
    (label,) = json.loads((walk.directory / "ranked/importance.json").read_text())["labels"]
    first, *_, last = label["features"]
    assert (first["name"], last["name"]) == ("item", "weather")
    low, high = last["loss_rise"]["interval"]
    assert low < 0 < high


def test_the_report_has_the_segments_and_the_importance(walk):
    report = (walk.directory / "report.html").read_text()
    assert ">tv<" in report and ">weather<" in report


def test_the_request_is_the_first_test_sample_and_gets_its_prediction(walk):
    request = json.loads(re.search(r"--data '(.*?)'", PAGE, re.DOTALL)[1])
    with (walk.directory / "test.csv").open() as file:
        sample = next(csv.DictReader(file))
    assert all(str(column["data"][0]) == sample[column["name"]] for column in request["inputs"])

    predicted = pyarrow.parquet.read_table(walk.directory / "scored/predictions.parquet").to_pylist()[0]
    (output,) = json.loads(walk.last_output)["outputs"]
    assert predicted["ins_id"] == sample["id"]
    assert output["data"] == pytest.approx([predicted["prediction"]], abs=1e-6)
