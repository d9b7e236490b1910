"""Tables of data and the built-in models, from training to prediction."""

import gzip
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import psgpu
from psgpu.checkpoint.manifest import open_checkpoint
from psgpu.models.layers import BatchNorm
from tests.making import table_text, write_log
from tests.running import (
    MODELS,
    assert_same_model,
    dumped,
    refusal,
    run,
    saved_lines,
    saved_scope,
    summary_of,
    train,
    train_here,
)

pytestmark = pytest.mark.xdist_group("own data")


class Clicks(NamedTuple):
    directory: Path  # with train.csv, train.parquet and eval.csv
    evaluation: pd.DataFrame  # what eval.csv holds


@pytest.fixture(scope="module")
def clicks(tmp_path_factory):
    rng = np.random.default_rng(0)
    directory = tmp_path_factory.mktemp("clicks")
    frame = pd.DataFrame(
        {
            "id": [f"r{i}" for i in range(5000)],
            "user_id": rng.integers(0, 60, 5000),
            "price": rng.normal(size=5000).round(3),
        }
    )
    frame["item"] = [f"i{i}" for i in rng.integers(0, 40, 5000)]
    logits = 2.0 * (frame.user_id % 2) - 2.0 * frame.item.str.endswith(("1", "2", "3", "4")) + frame.price
    frame["clicked"] = (rng.random(5000) < 1 / (1 + np.exp(-logits))).astype(int)
    frame[:4000].to_csv(directory / "train.csv", index=False)
    frame[:4000].to_parquet(directory / "train.parquet", row_group_size=700)
    frame[4000:].to_csv(directory / "eval.csv", index=False)
    return Clicks(directory, evaluation=frame[4000:])


def options_for(clicks, **more):
    files = {"train": clicks.directory / "train.csv", "eval": clicks.directory / "eval.csv"}
    columns = {"label": "clicked", "ins_id": "id"}
    return files | columns | {"batch_size": 100, "pass_size": 1000, "dense_lr": 0.01, "sparse_lr": 0.2} | more


def evaluated_predictions(clicks, output):
    """Return what the job's evaluation dumped, in the order of eval.csv."""
    samples = dumped(output / "dump/eval")
    return [float(samples[ins_id]["prediction"]) for ins_id in clicks.evaluation.id]


@pytest.mark.parametrize(
    ("model", "more"),
    [
        ("lr", {"bucketize": True}),
        ("dnn", {"use_cvm": True, "data_norm": True}),
        ("wide_deep", {"batch_norm": True, "dropout": 0.1}),
        ("deepfm", {"use_cvm": True}),
        ("dcn_v2", {"sparse_optimizer": "adam", "sparse_lr": 0.02}),
        ("dlrm", {}),
    ],
)
def test_every_model_learns_and_predicts_in_python(clicks, tmp_path, model, more):
    hidden = {} if model == "lr" else {"hidden": [16]}
    summary = train_here(
        **options_for(clicks, **more), **hidden, model=model, dump_fields="prediction", output=tmp_path
    )
    assert summary["eval"]["auc"] > 0.78
    predictions = psgpu.load(tmp_path).predict(clicks.evaluation.drop(columns="clicked"))
    np.testing.assert_allclose(predictions, evaluated_predictions(clicks, tmp_path), atol=2e-6)


def test_csv_and_parquet_give_one_model_and_predict_repeats_the_evaluation(clicks, tmp_path):
    options = options_for(clicks, hidden="8", dump_fields="prediction")
    trained = tmp_path / "csv"
    announced = run("train", **options, output=trained).stderr
    assert "dense (log1p): price" in announced and "sparse (hashed): user_id, item" in announced
    summary = train_here(**options | {"train": clicks.directory / "train.parquet"}, output=tmp_path / "parquet")
    assert_same_model(trained, tmp_path / "parquet", tolerance=0)
    assert psgpu.hash_keys("item", ["i7"])[0] in saved_lines(trained)
    assert (trained / "fleet_desc.prototxt").exists()

    layout = {"workers": 2, "shards": 1, "pass_size": 300}
    done = run("predict", checkpoint=trained, data=options["eval"], **layout, output=tmp_path / "p")
    assert "100.0% of the keys" in done.stdout
    predictions = pd.read_parquet(tmp_path / "p/predictions.parquet")
    assert predictions.ins_id.tolist() == clicks.evaluation.id.tolist()
    np.testing.assert_allclose(predictions.prediction, evaluated_predictions(clicks, trained), atol=2e-6)
    assert summary_of(tmp_path / "p")["eval"]["auc"] == pytest.approx(summary["eval"]["auc"], abs=1e-5)

    (tmp_path / "new.csv").write_text("ITEM,price,user_id,clicked\nx,1,-1,\n")
    done = run("predict", checkpoint=trained, data=tmp_path / "new.csv", workers=0, output=tmp_path / "q")
    assert "only 0.0% of the data's keys" in done.stderr and "auc" not in done.stdout
    assert pd.read_parquet(tmp_path / "q/predictions.parquet").ins_id.tolist() == ["new.csv:2"]

    message = refusal("predict", checkpoint=trained, data=options["eval"], output=tmp_path / "parquet", overwrite=True)
    assert "trained model" in message
    with pytest.raises(psgpu.InputError, match="must be a list or an array"):
        psgpu.load(trained).predict(clicks.evaluation.to_dict())


def test_early_stopping_keeps_the_best_epoch_and_metrics_are_logged(clicks, tmp_path):
    options = options_for(clicks, hidden=[8], sparse="id,user_id", ins_id=None, checkpoint_every=3, keep_checkpoints=1)
    summary = train_here(**options, epochs=30, early_stop=2, tensorboard=tmp_path / "board", output=tmp_path / "a")
    aucs = [epoch["eval"]["auc"] for epoch in summary["epochs"]]
    assert summary["best_epoch"] == np.argmax(aucs) + 1 == len(aucs) - 2 and summary["eval"]["auc"] == max(aucs)
    train_here(**options, epochs=summary["best_epoch"], output=tmp_path / "b")
    assert_same_model(tmp_path / "a", tmp_path / "b", tolerance=0)
    records = [json.loads(line) for line in (tmp_path / "a/metrics.jsonl").open()]
    assert [record["auc"] for record in records if record["phase"] == "eval"] == aucs
    events = EventAccumulator(str(tmp_path / "board")).Reload().Tensors("eval/auc")
    assert [event.step for event in events] == [4000 * (epoch + 1) for epoch in range(len(aucs))]


def test_a_weight_of_zero_takes_a_sample_out_of_the_loss(tmp_path):
    for name, label in (("a", 0), ("b", 1)):
        (tmp_path / f"{name}.csv").write_text("label,w,x,c\n" + f"1,2,0.5,p\n0,1,0.1,q\n{label},0,0.9,p\n" * 9)
        train_here(train=tmp_path / f"{name}.csv", weight="w", model="lr", batch_size=4, output=tmp_path / name)
    assert (saved_scope(tmp_path / "a")["weight"] == saved_scope(tmp_path / "b")["weight"]).all()
    assert saved_scope(tmp_path / "a")["weight"].any()


def test_data_norm_follows_paddles_increments_on_any_layout(fleet_desc, tmp_path):
    log = write_log(tmp_path, [70])
    (tmp_path / "fleet").write_text(table_text() + table_text("adam", 3, number=2))
    model = {"model": f"{MODELS}:Smooth", "dense_optimizer": "sgd", "stat_vars": "clicks"}
    job = {"fleet_desc": tmp_path / "fleet", "device": "cpu", "batch_size": 32, "shuffle": False}
    options = log.options | model | job | {"data_norm": True, "use_cvm": True}
    train_here(**options, table_slots={"2": "tags"}, output=tmp_path / "one")
    train(**options, table_slots="2=tags", workers=2, shards=1, output=tmp_path / "two")
    assert_same_model(tmp_path / "one", tmp_path / "two")
    assert saved_lines(tmp_path / "two", 1).keys() == {key for sample in log.bags for key in sample[1]}

    decay = 0.9999999
    initial = 1e4  # Paddle's, for the size and the squares
    size = initial
    total = np.zeros(2)
    squares = np.full(2, initial)
    for batch in np.split(log.dense, [32, 64]):
        squares = decay * squares + ((batch - total / size) ** 2).mean(0) + 1e-5
        total = decay * total + batch.mean(0)
        size = decay * size + 1
    scope = saved_scope(tmp_path / "two")  # the dense values are the last two columns
    np.testing.assert_allclose(scope["data_norm/batch_sum"][-2:], total, rtol=1e-5)
    np.testing.assert_allclose(scope["data_norm/batch_square_sum"][-2:] - initial, squares - initial, rtol=1e-5)


def line_with_odd_slots(index):
    """One line in 5,000 is bad. Slot b is always empty, and slot late first appears after the sampled rows."""
    if index % 5000 == 4999:
        return "oops"
    late = "late:4" if index > 25_000 else ""
    return f"click:{index % 2} a:{index + 1} b:0 {late}"


@pytest.mark.slow
def test_bad_lines_are_counted_over_workers_and_odd_slots_get_one_warning(tmp_path):
    data = tmp_path / "data"
    data.write_text("\n".join(map(line_with_odd_slots, range(30_000))))
    options = {"train": data, "model": "lr", "workers": 2, "shards": 1, "device": "cpu", "output": tmp_path / "out"}
    refused = run("train", **options, max_bad_lines=5, status=2)
    assert "data:30000: 'oops' is not slot:value" in refused.stderr.splitlines()[-1]

    done = run("train", **options, max_bad_lines=6)
    assert "29,994 samples" in done.stdout
    assert "6 bad lines" in done.stderr and f"skipped {data}:15000" in done.stderr
    assert "slots: 1 in the data and not read (late); 1 always empty (b)" in done.stderr


def test_a_trainer_description_gives_options_and_flags_win(fleet_desc, tmp_path, caplog):
    options = write_log(tmp_path, [40]).options | {"trainer_desc": tmp_path / "trainer", "hidden": [2]}
    dump = 'dump_fields_path: "d" dump_fields: ["label", "fc_0.tmp"] dump_file_num: 1 user_define_dump_filename: "mine"'
    (tmp_path / "trainer").write_text(
        f'{dump} dump_converter: "gzip" thread_num: 2 fleet_desc: {json.dumps(table_text(threshold=3))}'
    )
    train_here(**options, dump_name="flag", output=tmp_path / "a")
    assert len(dumped(tmp_path / "a/dump/train")) == 40 and (tmp_path / "a/dump/train/part-flag-00000").exists()
    assert all(word in caplog.text for word in ("lack them: fc_0.tmp", "thread_num", "dump_converter (run only"))
    assert open_checkpoint(tmp_path / "a").descriptor().tables[0].embedx_threshold == 3
    train_here(**options, allow_pipe_command=True, output=tmp_path / "b")
    assert gzip.decompress((tmp_path / "b/dump/train/part-mine-00000").read_bytes()).count(b"\n") == 40
    with pytest.raises(psgpu.JobError, match="exited with status 4: no"):
        train_here(**options, allow_pipe_command=True, dump_converter="echo no >&2; exit 4", output=tmp_path / "c")
    (tmp_path / "trainer").write_text('\ndump_feilds: "x"')
    with pytest.raises(psgpu.InputError, match='trainer:2: .* Did you mean "dump_fields"'):
        train_here(**options, output=tmp_path / "d")


def test_batch_norm_leaves_padding_out():
    ours = BatchNorm(3)
    theirs = torch.nn.BatchNorm1d(3)
    values = torch.randn(9, 3)
    weight = (torch.arange(9) < 6).float()  # the last three are padding
    torch.testing.assert_close(ours(values, weight)[:6], theirs(values[:6]))
    torch.testing.assert_close(ours.running_var, theirs.running_var)


@pytest.mark.parametrize(
    ("path", "options", "counts"),
    [
        ("data/paddle/criteo_slot_feasign.txt", {"dense": "dense_feature"}, (80, 23)),
        ("data/paddle/bst_amazon_slot_feasign.txt", {}, (99, 49)),
        ("data/paddle/slot_dnn_demo_10.txt", {"format": "feasign-slot", "label": "1", "sparse": "2..301"}, (10, 4)),
        ("data/criteo/kaggle_with_header.csv", {"label": "Label", "dense": "I?,I??", "ins_id": "Id"}, (1999, 418)),
        ("data/avazu/train.csv.gz", {"label": "click", "ins_id": "id", "sparse": "*"}, (9999, 1706)),
    ],
)
def test_published_files_train_as_they_are(shared, tmp_path, path, options, counts):
    metrics = train_here(train=shared / path, **options, hidden=[4], output=tmp_path / "a")["train"]
    assert (metrics["samples"], metrics["clicks"]) == counts
    assert train_here(train=shared / path, init_from=tmp_path / "a", output=tmp_path / "b")["keys_found"] == 1


def test_paddles_job_trains_from_its_own_three_descriptions(shared, tmp_path):
    job = shared / "paddle-golden/ctr_job"
    files = {
        "fleet_desc": job / "server.prototxt",
        "data_feed": job / "data_feed_desc.prototxt",
        "trainer_desc": job / "trainer_desc.prototxt",
    }
    summary = train_here(**files, train=job / "input.txt", parse_ins_id=True, output=tmp_path)
    assert summary["tables"]["0"]["keys"] == 303
    assert list(dumped(tmp_path / "dump/train")["ins_0007"]) == ["label", "dense", "102", "103"]
