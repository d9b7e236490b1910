"""Data frames and classes in place of files and names, and what a result can do."""

import copy
import dataclasses
import gc
import os
import pickle
import re
import signal
import tempfile
import threading
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import pandas as pd
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from bs4 import BeautifulSoup

import psgpu
from psgpu import InputError, JobConfig
from tests.running import ROOT, refusal, run, summary_of

QUICK = {"label": "clicked", "hidden": (8,), "workers": 0, "device": "cpu"}


def make_clicks(rows):
    random = np.random.default_rng(0)
    city = random.choice(["Paris", "Zürich", "東京"], rows)
    price = random.gamma(2, 10, rows).round(2)
    chance = np.where(city == "Paris", 0.6, 0.15)
    clicks = pd.DataFrame({"city": city, "item_id": random.integers(1, 300, rows), "price": price})
    clicks["clicked"] = (random.random(rows) < chance).astype(int)
    for column in ("city", "item_id", "price"):  # pandas makes floats of the ids
        clicks[column] = clicks[column].where(random.random(rows) > 0.05)
    return clicks


@pytest.fixture
def clicks():
    return make_clicks(1500)


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    """Where temporary directories go."""
    directory = tmp_path / "temporary"
    directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    return directory


def test_the_notebook_of_the_docs_runs_in_jupyter_and_equals_the_commands(tmp_path, monkeypatch):
    clicks = make_clicks(25_000).astype({"item_id": "Int64"})
    clicks.to_csv(tmp_path / "clicks.csv", index=False)
    clicks[:-5000].to_csv(tmp_path / "earlier.csv", index=False)
    clicks[-5000:].to_csv(tmp_path / "later.csv", index=False)
    cells = re.findall(r"```python\n(.*?)```", (ROOT / "docs/notebooks.md").read_text(), re.DOTALL)
    assert len([line for line in cells[0].splitlines() if line]) == 5
    cells.append("import numpy; numpy.savez('got', five_lines=probabilities, mine=same_model.predict(later))")
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=300)
    got = np.load(tmp_path / "got.npz")

    def predicted(checkpoint, **options):
        output = tmp_path / f"scored-{checkpoint}"
        run("predict", checkpoint=tmp_path / checkpoint, data=tmp_path / "later.csv", output=output, **options)
        return pq.read_table(output / "predictions.parquet")["prediction"].to_numpy()

    run("train", train=tmp_path / "earlier.csv", eval=tmp_path / "later.csv", label="clicked", output=tmp_path / "out")
    assert summary_of(tmp_path / "model")["eval"]["auc"] == summary_of(tmp_path / "out")["eval"]["auc"] > 0.6
    np.testing.assert_allclose(got["five_lines"], predicted("out"), atol=1e-6)

    (shown,) = notebook.cells[1].outputs
    assert f"<td>{summary_of(tmp_path / 'out')['eval']['auc']:.4f}</td>" in shown["data"]["text/html"]

    data = tmp_path / "later.csv"
    assert "FILE.py:Mine" in refusal("predict", checkpoint=tmp_path / "mine", data=data, output=tmp_path / "none")
    (tmp_path / "mine.py").write_text(cells[3].partition("config =")[0])
    np.testing.assert_allclose(got["mine"], predicted("mine", model=f"{tmp_path}/mine.py:Mine"), atol=1e-6)


def test_every_form_of_the_same_rows_gives_the_model_of_their_file(clicks, tmp_path):
    clicks.to_parquet(tmp_path / "all.parquet")
    clicks[1000:].to_parquet(tmp_path / "end.parquet", index=False)
    table = pa.Table.from_pandas(clicks)
    forms = {
        "an Arrow table": table,
        "Polars": polars.from_arrow(table).cast({"city": polars.Categorical}),
        "a record batch": table.combine_chunks().to_batches()[0],
        "categories and nullable ids": clicks.astype({"city": "category", "item_id": "Int64"}),
        "another index": clicks.set_axis(pd.Index(np.arange(len(clicks))[::-1] * 7, name="number")),
        "a generator": (clicks[start : start + 500] for start in (0, 500, 1000)),
        "a frame, a table and a file": [clicks[:300], table[300:1000], tmp_path / "end.parquet"],
    }
    expected = psgpu.train(JobConfig(train=tmp_path / "all.parquet", **QUICK)).predict(clicks)
    for name, form in forms.items():
        np.testing.assert_array_equal(psgpu.train(JobConfig(train=form, **QUICK)).predict(clicks), expected, name)


def test_lists_and_mixed_values_are_read_as_predict_reads_them(clicks):
    clicks["tags"] = [["a", "b"][: row % 3] for row in range(len(clicks))]
    clicks[7] = pd.Series([[1, "x", 2.5][row % 3] for row in range(len(clicks))], dtype=object)
    result = psgpu.train(JobConfig(train=clicks, eval=clicks, sparse="city,tags,7", **QUICK))
    assert result.metrics["tables"]["0"]["keys"] == 3 + 2 + 3
    assert result.predict(clicks).mean() == pytest.approx(result.metrics["eval"]["predicted_ctr"], abs=1e-6)


def test_the_ranges_of_pandas_cut_are_the_texts_of_its_csv_file(clicks, tmp_path):
    clicks["band"] = pd.cut(clicks["price"], [0, 10, 20.5, 50])
    clicks.to_csv(tmp_path / "clicks.csv", index=False)
    options = QUICK | {"sparse": "band"}
    from_file = psgpu.train(JobConfig(train=tmp_path / "clicks.csv", **options))
    from_frame = psgpu.train(JobConfig(train=clicks, **options))
    assert from_frame.metrics["tables"]["0"]["keys"] == 3
    np.testing.assert_array_equal(from_frame.predict(clicks), from_file.predict(pd.read_csv(tmp_path / "clicks.csv")))


def test_a_job_on_a_frame_resumes_only_with_the_very_same_rows(tmp_path, caplog):
    clicks = make_clicks(150_000).assign(noise=np.random.default_rng(0).random(150_000))  # larger than a fingerprint
    options = QUICK | {"output": tmp_path / "out", "resume": True, "batch_size": 16384}
    first = psgpu.train(JobConfig(train=clicks, **options))
    again = psgpu.train(JobConfig(train=clicks.copy(), **options))
    np.testing.assert_array_equal(again.predict(clicks[:100]), first.predict(clicks[:100]))
    assert "modified" not in caplog.text
    for row in (20_000, 40_000, 70_000, 100_000, 135_000, 149_998):
        changed = clicks.copy()
        changed.loc[[row, row + 1], "noise"] = clicks["noise"][[row + 1, row]].to_numpy()
        with pytest.raises(InputError, match="train-frame.parquet is changed"):
            psgpu.train(JobConfig(train=changed, **options))


def test_an_excluded_column_may_hold_anything_and_pandas_na_is_missing(clicks):
    clicks["notes"] = [pd.Timestamp("2020-01-01"), object()] * 750
    clicks["shop"] = pd.Series([1, pd.NA, "x"] * 500, dtype=object)
    result = psgpu.train(JobConfig(train=clicks, sparse="shop", exclude="not*", **QUICK))
    assert result.metrics["tables"]["0"]["keys"] == 2


def test_lists_that_pandas_has_printed_into_a_csv_file_train_and_predict_like_the_frames(clicks, tmp_path):
    clicks["tags"] = [["a", "b"], ["x"], ["c", "a"]] * 500
    clicks.to_csv(tmp_path / "clicks.csv", index=False)
    from_file = psgpu.train(JobConfig(train=tmp_path / "clicks.csv", **QUICK))
    from_frame = psgpu.train(JobConfig(train=clicks, **QUICK))
    np.testing.assert_array_equal(from_file.predict(pd.read_csv(tmp_path / "clicks.csv")), from_frame.predict(clicks))


def test_a_bad_cell_is_named_by_its_row_and_nothing_is_left(clicks, temporary):
    clicks.loc[6, "clicked"] = -3
    with pytest.raises(InputError, match="train-frame.parquet:7: "):
        psgpu.train(JobConfig(train=clicks, **QUICK))
    assert os.listdir(temporary) == []


class LazyFrame:
    columns = ("clicked",)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda frame: frame[:0], "the eval frame: it is empty"),
        (lambda frame: frame.rename(columns={"price": "city"}), 'the eval frame: 2 columns are named "city"'),
        (lambda frame: frame.assign(odd=object()), 'the eval frame: column "odd" cannot be read: .* exclude='),
        (lambda frame: frame.assign(odd=[{}] * len(frame)), "the eval frame: .*odd"),
        (lambda frame: [frame, LazyFrame()], "the eval frame 1: a LazyFrame does not hold its rows"),
    ],
)
def test_a_frame_that_cannot_be_written_is_named(clicks, temporary, change, message):
    with pytest.raises(InputError, match=message):
        psgpu.train(JobConfig(train=clicks, eval=change(clicks), **QUICK))
    assert os.listdir(temporary) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resume": True}, "resume=True needs output="),
        ({"watch": True}, "watch=True needs output="),
        ({"watch": True, "output": "out"}, "takes no data frame"),
        ({"cache_dir": "cache"}, "takes no data frame"),
        ({"model": torch.nn.Linear(1, 1)}, "an instance of Linear. Give its class"),
        ({"eval": np.ones((3, 2))}, "--eval takes paths, .* an item of type ndarray"),
        ({"model": dict}, "a subclass of torch.nn.Module"),
        ({"model": lambda schema: None}, "a subclass of torch.nn.Module"),
    ],
)
def test_what_cannot_work_is_refused(clicks, options, message):
    with pytest.raises(InputError, match=message):
        psgpu.train(JobConfig(train=clicks, label="clicked", **options))


def test_the_command_still_requires_its_output():
    assert "--output is required" in refusal("train", train="clicks.csv")


def test_options_with_a_frame_are_compared_copied_and_shown_without_its_cells(clicks):
    config = JobConfig(train=clicks, **QUICK)
    assert config == dataclasses.replace(config) == JobConfig(**dataclasses.asdict(config))
    assert config != dataclasses.replace(config, train=clicks[1:])
    assert "train=(<DataFrame>,)" in repr(config)


def test_a_class_that_cannot_be_sent_is_refused_and_trains_in_this_process(clicks):
    lock = threading.Lock()
    calls = []

    class Local(psgpu.models.Dnn):
        def forward(self, batch):
            with lock:
                calls.append(self.training)
            return super().forward(batch)

    with pytest.raises(InputError, match="Local cannot be sent .*lock.* workers=0"):
        psgpu.train(JobConfig(train=clicks, model=Local, **QUICK | {"workers": 1}))
    own = psgpu.train(JobConfig(train=clicks, model=Local, **QUICK))
    assert True in calls
    with pytest.raises(InputError, match="defined in .* a function.* model=Local"):
        psgpu.load(own.output)
    built_in = psgpu.train(JobConfig(train=clicks, model=psgpu.models.Dnn, **QUICK))
    np.testing.assert_array_equal(own.predict(clicks), built_in.predict(clicks))
    assert 'model = "dnn"' in Path(built_in.output, "job.toml").read_text()


class Outer:
    class Lr(psgpu.models.Lr):
        def forward(self, batch):
            return -super().forward(batch)


def test_a_class_within_a_class_is_found_again_by_its_name(clicks):
    result = psgpu.train(JobConfig(train=clicks, label="clicked", model=Outer.Lr, workers=0))
    np.testing.assert_array_equal(psgpu.load(result.output).predict(clicks), result.predict(clicks))


def test_a_stopped_job_says_that_its_temporary_checkpoint_is_gone(clicks, temporary):
    signals = [signal.SIGTERM]

    class Stopping(psgpu.models.Lr):
        def forward(self, batch):
            if self.training and signals:
                signal.raise_signal(signals.pop())
            return super().forward(batch)

    with pytest.raises(psgpu.JobError, match="stopped by SIGTERM.* is gone. Give output="):
        psgpu.train(JobConfig(train=clicks, label="clicked", model=Stopping, workers=0, epochs=3))
    assert os.listdir(temporary) == []


def test_a_result_that_the_first_release_has_pickled_is_shown():
    released = psgpu.JobResult.__new__(psgpu.JobResult)
    vars(released).update(root_scope={}, metrics={})  # as pickle restores it
    assert repr(released) == "JobResult: empty"


def test_a_temporary_output_lasts_as_long_as_its_result(clicks, temporary):
    result = psgpu.train(JobConfig(train=clicks, **QUICK))
    assert list(temporary.iterdir()) == [Path(result.output).parent]
    assert os.stat(result.output).st_mode == temporary.stat().st_mode
    pickled = pickle.dumps(result)
    result = copy.deepcopy(result)
    gc.collect()
    np.testing.assert_array_equal(pickle.loads(pickled).predict(clicks), result.predict(clicks))
    del result
    gc.collect()
    assert os.listdir(temporary) == []
    with pytest.raises(InputError, match="replaced or removed"):
        pickle.loads(pickled).predict(clicks)


def test_a_result_never_predicts_with_another_jobs_model(clicks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = psgpu.train(JobConfig(train=clicks, output="out", **QUICK))
    second = psgpu.train(JobConfig(train=clicks, output="out", overwrite=True, seed=1, **QUICK))
    monkeypatch.chdir(ROOT)
    second.metrics.clear()
    assert second.predict(clicks).shape == (len(clicks),)
    with pytest.raises(InputError, match="no longer holds this job's model"):
        first.predict(clicks)


@pytest.mark.parametrize(("option", "message"), [({"dry_run": True}, "dry run"), ({"checkpoint": False}, "=False")])
def test_a_result_without_a_model_says_why(clicks, option, message):
    result = psgpu.train(JobConfig(train=clicks, **QUICK, **option))
    assert result.history.column_names[:3] == ["epoch", "phase", "label"]
    assert repr(result).startswith("JobResult: ")
    with pytest.raises(InputError, match=message):
        result.predict(clicks)


def test_the_history_has_each_epoch_phase_and_label_and_the_page_keeps_names_as_text(clicks):
    spent = "<i>$pent$</i>"
    clicks[spent] = clicks["clicked"] * 2.5
    options = QUICK | {"label": ["clicked", spent], "loss": {spent: "squared"}, "epochs": 2, "eval_fraction": 0.2}
    result = psgpu.train(JobConfig(train=clicks, **options))
    rows = result.history.to_pylist()
    places = [(epoch, phase, label) for epoch in (1, 2) for phase in ("train", "eval") for label in ("clicked", spent)]
    assert [(row["epoch"], row["phase"], row["label"]) for row in rows] == places
    assert rows[6]["auc"] == result.metrics["eval"]["auc"]
    assert rows[7]["auc"] is None
    assert rows[7]["rmse"] == result.metrics["eval"]["labels"][spent]["rmse"]

    page = BeautifulSoup(result._repr_html_(), "html.parser")
    assert [row.find_all("td")[2].text for row in page.tbody] == [label for _, _, label in places]
    assert len(repr(result).splitlines()) == 2 + len(places)
    assert [field.name for field in dataclasses.fields(result)] == ["root_scope", "metrics"]
