"""psgpu-dump report, and what it finds in a job's output directory."""

import html
import json
import re
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from psgpu.analysis.importance_file import Estimate, FeatureImportance, Importance, LabelImportance, write_importance
from psgpu.analysis.job_history import read_history
from psgpu.analysis.job_output import main_dump_of, output_around
from psgpu.analysis.report.page import make_report
from psgpu.analysis.report.run_findings import Choices, RunFiles
from psgpu.dump.dump_reader import Dump
from psgpu.errors import InputError
from psgpu.system.storage import locate
from tests.analysis.dumps import random_fields, write_dump
from tests.faulty_s3 import faulty_s3
from tests.running import refusal, run, summary_of, train_here

END = {"version": 1, "event": "end", "phase": "train", "epoch": 1, "trained": 10, "auc": 0.6, "logloss": 0.7}
JSON_VALUES = st.sampled_from([None, True, -1, 10**400, 0.5, float("nan"), "x", "pass", [], {}, {"a": 1}, {"a": {}}])


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The output of two epochs with three labels. The last is a share from 0 to 1, with a squared loss."""
    folder = tmp_path_factory.mktemp("report")
    rng = np.random.default_rng(0)
    lines = ["click,buy,watched,city,user"]
    for city in rng.integers(0, 3, 1200):
        click, buy = rng.random(2) < (city + 1) / 4
        lines.append(f"{click:d},{buy:d},{rng.random():.2f},{['Paris', 'Lyon', 'Nice'][city]},u{rng.integers(20)}")
    (folder / "clicks.csv").write_text("\n".join(lines) + "\n")
    pairs = [f"{kind}_{name}" for name in ("click", "buy", "watched") for kind in ("label", "prediction")]
    train_here(
        train=folder / "clicks.csv",
        eval=folder / "clicks.csv",
        label="click,buy,watched",
        loss={"watched": "squared"},
        hidden="4",
        epochs=2,
        group="user",
        dump_fields=["label", "prediction", *pairs, "city", "user"],
        output=folder / "out",
    )
    return folder / "out"


@pytest.fixture
def store(monkeypatch):
    with faulty_s3(monkeypatch) as running:
        yield running


def sections(page):
    """Return the HTML under each h2, by the first text in it."""
    return {html.unescape(re.match(r"(<bdi>)?([^<]*)", part)[2]): part for part in page.split("<h2>")[1:]}


def row(section, title):
    """Return the texts of the other cells in the first row that has this title."""
    for line in re.findall(r"<tr>(.*?)</tr>", section):
        cells = [html.unescape(re.sub(r"<.*?>", "", cell)) for cell in re.findall(r"<td>(.*?)</td>", line)]
        if cells[:1] == [title]:
            return cells[1:]
    return None


def report_of(*paths, **choices):
    return make_report([RunFiles(Dump(path), None, None) for path in paths], Choices(**choices))


def importance_of(*labels):
    features = (
        FeatureImportance(name="<i>city", loss_rise=Estimate(value=0.25, interval=(0.2, 0.3)), auc_fall=None),
        FeatureImportance(name="noise", loss_rise=Estimate(value=-0.01, interval=(-0.1, 0.1)), auc_fall=None),
    )
    measured = [
        LabelImportance(name=name, loss="binary", samples=9, base_loss=0.5, base_auc=None, features=features)
        for name in labels
    ]
    return Importance(samples=9, samples_in_data=9, repeats=3, labels=tuple(measured))


def test_an_output_directory_gives_every_labels_metrics_and_curves(job, tmp_path):
    done = run("dump", "report", job, by="city", group="user", output=tmp_path / "r.html")
    assert done.stderr == f"reading {job}/dump/eval/epoch-2\n"
    page = (tmp_path / "r.html").read_text()
    found = sections(page)
    assert list(found) == ["click", "buy", "watched", "To see more"]
    expected = summary_of(job)["eval"]["labels"]
    for label, title in (("click", "GAUC"), ("buy", "Logloss"), ("buy", "COPC"), ("watched", "RMSE")):
        value, meaning = row(found[label], title)
        assert float(value) == pytest.approx(expected[label][title.lower()], abs=1e-4) and len(meaning) > 20
        assert "samples trained" in found[label]
    assert row(found["watched"], "AUC") is None
    assert sorted(re.findall("Paris|Lyon|Nice", found["watched"])) == ["Lyon", "Nice", "Paris"]
    assert row(page, "buy")[1] == row(found["buy"], "AUC")[0]  # in the overview
    assert not re.search(r"<(script|a|img|link)\b|href=\"[^#]", page)


def test_two_runs_have_curves_and_changes_for_each_label(job, tmp_path):
    shorter = shutil.copytree(job, tmp_path / "shorter", ignore=shutil.ignore_patterns("epoch-2"))
    lines = (job / "metrics.jsonl").read_text().splitlines(keepends=True)
    (shorter / "metrics.jsonl").write_text("".join(line for line in lines if json.loads(line)["epoch"] == 1))
    run("dump", "report", shorter, job / "dump/eval/epoch-2", group="user", output=tmp_path / "r.html")
    found = sections((tmp_path / "r.html").read_text())
    first, second = (epoch["eval"]["labels"] for epoch in summary_of(job)["epochs"])
    changes = {label: found[label].partition("B against A")[2] for label in first}
    assert float(row(changes["buy"], "GAUC")[2]) == pytest.approx(
        second["buy"]["gauc"] - first["buy"]["gauc"], abs=1e-4
    )
    assert float(row(changes["watched"], "MSE")[1]) == pytest.approx(second["watched"]["rmse"] ** 2, abs=1e-4)
    assert all("A, evaluation" in changes[label] and "B, training" in changes[label] for label in first)


def test_the_curves_are_the_summarys_epochs(job):
    histories = read_history(locate(job))
    assert {name: own.loss for name, own in histories.items()} == {
        "click": "binary",
        "buy": "binary",
        "watched": "squared",
    }
    epochs = summary_of(job)["epochs"]
    for label, metric, phase in (("click", "auc", "train"), ("buy", "gauc", "eval"), ("watched", "mae", "eval")):
        expected = [epoch[phase]["labels"][label][metric] for epoch in epochs]
        assert histories[label].curves[metric, phase] == ([1200, 2400], expected)


def history_of(folder, *records):
    lines = [record if isinstance(record, str) else json.dumps(record) for record in records]
    (folder / "metrics.jsonl").write_text("\n".join(lines))
    return read_history(locate(folder))


def test_progress_is_the_first_labels_and_a_watching_job_has_its_rolling_metrics(tmp_path):
    progress = END | {"event": "progress", "trained": 5, "auc": 0.55}
    end = END | {"labels": {"a": {"auc": 0.6}, "b": {"auc": 0.9}}}
    histories = history_of(tmp_path, progress, end, progress | {"phase": "eval"})
    assert (
        histories["a"].curves["auc", "train"] == ([5, 10], [0.55, 0.6]) and ("auc", "eval") not in histories["a"].curves
    )
    assert histories["b"].curves == {("auc", "train"): ([10], [0.9])}
    watched = end | {"event": "pass", "rolling": {"auc": 0.7, "labels": {"a": {"auc": 0.7}}}}
    assert history_of(tmp_path, watched, END | {"event": "skipped"})["a"].curves == {("auc", "train"): ([10], [0.7])}


def test_damaged_lines_and_a_later_version_get_a_warning(tmp_path, caplog):
    assert history_of(tmp_path, END, "[", "", END | {"event": "End"}, '{"version": 1, "ev')["label"].curves[
        "auc", "train"
    ] == ([10], [0.6])
    assert "metrics.jsonl:2: damaged. The learning curves lack 3 of its lines" in caplog.text
    assert history_of(tmp_path, END | {"version": 2}) == {} and "later release" in caplog.text


@settings(max_examples=100)
@given(st.dictionaries(st.sampled_from([*END, "labels", "rolling", "rmse"]), JSON_VALUES, max_size=3))
def test_any_line_gives_finite_points_or_none(tmp_path_factory, changes):
    histories = history_of(tmp_path_factory.getbasetemp(), END | changes)
    curves = [curve for history in histories.values() for curve in history.curves.values()]
    assert all(np.isfinite(np.array(curve, float)).all() for curve in curves)


def test_a_dump_leads_to_its_output_and_an_output_to_the_kept_epoch(job, tmp_path, monkeypatch):
    monkeypatch.chdir(job / "dump/eval")
    for path in ("epoch-1", ".", "epoch-2/part*", "../train/epoch-1"):
        assert output_around(Dump(path)) == locate(job)
    copy = shutil.copytree(job, tmp_path / "copy")
    assert output_around(Dump([job / "dump/eval/epoch-1", copy / "dump/eval/epoch-1"])) is None
    (copy / "summary.json").write_text(json.dumps(summary_of(job) | {"best_epoch": 1}))
    assert main_dump_of(locate(copy)) == locate(copy / "dump/eval/epoch-1")
    shutil.rmtree(copy / "dump/eval")
    (copy / "summary.json").write_text("{")
    with pytest.raises(InputError, match="summary.json: damaged"):
        main_dump_of(locate(copy))
    (copy / "summary.json").unlink()
    assert main_dump_of(locate(copy)) == locate(copy / "dump/train/epoch-2")


def test_an_output_without_a_dump_has_its_curves_and_its_importance(job, tmp_path):
    copy = shutil.copytree(job, tmp_path / "copy", ignore=shutil.ignore_patterns("dump"))
    write_importance(locate(copy / "importance.json"), importance_of("click", "buy"))
    found = sections(make_report([RunFiles(None, locate(copy), None)], Choices()))
    assert row(found["buy"], "<i>city") == ["", "0.2500", "0.2000 to 0.3000"]
    assert found["buy"].count('class="clear"') == found["buy"].count('class="unclear"') == 1
    assert "samples trained" in found["watched"] and "Importance" not in found["watched"]
    assert "has no dump" in refusal("dump", "metrics", copy)


def test_importance_is_taken_from_a_flag(tmp_path):
    dump = write_dump(tmp_path / "d", **random_fields(50))
    write_importance(locate(tmp_path / "importance.json"), importance_of("clicked"))
    run("dump", "report", dump, importance=tmp_path, output=tmp_path / "r.html")
    section = sections((tmp_path / "r.html").read_text())["clicked"]
    assert row(section, "Samples")[0] == "50" and row(section, "noise")[1] == "-0.0100"
    assert "once for each run" in refusal("dump", "report", dump, dump, importance=tmp_path, output=tmp_path / "r.html")
    error = refusal("dump", "report", dump, importance=tmp_path / "none", output=tmp_path / "r.html")
    assert "No such file" in error and "psgpu-predict --importance writes it" in error


def test_an_importance_without_an_interval_is_grey(tmp_path):
    dump = write_dump(tmp_path / "d", **random_fields(50))
    file = tmp_path / "importance.json"
    write_importance(locate(file), importance_of("clicked"))
    file.write_text(re.sub(r'"interval": \[.*?\]', '"interval": null', file.read_text(), flags=re.DOTALL))
    page = make_report([RunFiles(Dump(dump), None, locate(file))], Choices())
    assert page.count('class="unclear"') == 2 and 'class="clear"' not in page
    assert "fewer --importance-repeats than 3" in page


def test_a_users_own_importance_file_is_passed_over_unless_it_is_named(job, tmp_path, caplog):
    copy = locate(shutil.copytree(job, tmp_path / "copy", ignore=shutil.ignore_patterns("dump")))
    (copy / "importance.json").replace(b'{"city": 1}')
    assert "samples trained" in make_report([RunFiles(None, copy, None)], Choices())
    assert "importance.json: not written by psgpu-predict --importance. The report does without" in caplog.text
    with pytest.raises(InputError, match="not written by"):
        make_report([RunFiles(None, copy, copy)], Choices())


@pytest.mark.parametrize("fields", [(), "city,user"])
def test_a_job_that_dumps_no_label_has_its_curves_and_the_drift_of_its_training(job, tmp_path, fields):
    data = job.parent / "clicks.csv"
    dumped = {"dump_fields": fields, "dump_param": "layers.0.linear.bias"}
    train_here(train=data, eval=data, label="click", hidden="4", epochs=2, **dumped, output=tmp_path / "out")
    run("dump", "report", tmp_path / "out", job, output=tmp_path / "r.html")
    found = sections((tmp_path / "r.html").read_text())
    assert "A, training" in found["click"] and "B against A" not in found["click"]
    assert "layers.0.linear.bias" in found["Parameter drift"] and "No parameter moves" not in found["Parameter drift"]
    error = refusal("dump", "report", tmp_path / "out", label="label", output=tmp_path / "r.html")
    assert ('no field "label"' if fields else "has no instances") in error


def test_a_lone_dump_shows_each_label_once_and_takes_large_ones_for_squared(tmp_path, caplog):
    fields = random_fields(50)
    fields |= {"label_click": fields["label"], "prediction_click": fields["prediction"], "label_alone": fields["label"]}
    fields |= {"label_price": fields["user"], "prediction_price": fields["user"] + 2}
    fields |= {"label_late": ["nan"] * 50, "prediction_late": fields["prediction"]}
    dump = write_dump(tmp_path / "d", **fields)
    found = sections(report_of(dump))
    assert list(found) == ["click", "price", "late", "To see more"]
    assert row(found["price"], "RMSE")[0] == "2.0000" and "taken to be squared" in caplog.text
    assert "none of its 50 instances has a label" in found["late"]
    chosen = sections(report_of(dump, label="label_click", prediction="prediction_click", loss="squared"))
    assert list(chosen) == ["click", "To see more"] and row(chosen["click"], "AUC") is None


def test_runs_without_shared_ids_stand_side_by_side(tmp_path, caplog):
    a = write_dump(tmp_path / "a", ids=[1, 2], label=[0, 1], prediction=[0.1, 0.2])
    b = write_dump(tmp_path / "b", ids=[3, 4], label=[1, 1], prediction=[0.1, 0.2])
    section = sections(report_of(a, b))["label"]
    assert row(section, "AUC")[:2] == ["1.0000", "undefined"]
    assert "no id that each has once" in section and "no id that each has once" in caplog.text


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_chart_takes_a_name_in_any_script(tmp_path):
    dump = write_dump(tmp_path / "d", label=[0, 1], prediction=[0.1, 0.2])
    with dump.open("a") as file:
        file.write("(0,0,_東京$\x01$मुंबई)1\n")
    assert r"_東京$\x01$मुंबई" in sections(report_of(dump))["Parameter drift"]


def test_an_output_in_an_object_store_is_found_from_its_dump(job, store, tmp_path):
    output = store.root / "out"
    for file in [job / "metrics.jsonl", *job.glob("dump*/eval/epoch-2/*")]:
        (output / str(file.relative_to(job))).replace(file.read_bytes())
    assert main_dump_of(output) == output / "dump/eval/epoch-2"
    run("dump", "report", output / "dump/eval", by="city", label="label", output=tmp_path / "r.html")
    found = sections((tmp_path / "r.html").read_text())
    assert list(found) == ["click", "To see more"]
    assert "samples trained" in found["click"] and row(found["click"], "Paris")
