"""Whole jobs against a plain loop, and against each other."""

import numpy as np
import pytest
import torch

import psgpu
from psgpu.models import Batch, Schema
from psgpu.schema import TableSchema
from tests.making import EDGE_KEYS, table_config, table_text, write_log
from tests.reference import ReferenceTable, assert_same_lines
from tests.running import (
    MODELS,
    SMOOTH_SGD,
    assert_same_model,
    dumped,
    run,
    saved_lines,
    saved_scope,
    serving,
    train,
    train_here,
)
from tests.user_models import Smooth

pytestmark = pytest.mark.xdist_group("training")


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    # 577 = 18 x 32 + 1, so the last batch is smaller than the number of workers.
    return write_log(tmp_path_factory.mktemp("log"), [400, 0, 3, 174], compress=[2, 3])


@pytest.fixture(scope="module")
def options(log, fleet_desc):
    job = {"fleet_desc": fleet_desc, "batch_size": 32, "dump_fields": "label,prediction,7,tags"}
    return log.options | SMOOTH_SGD | job


@pytest.fixture(scope="module")
def baseline(options, tmp_path_factory):
    output = tmp_path_factory.mktemp("baseline")
    train(**options, pass_size=100, eval=options["train"], output=output)
    return output


def plain_loop(log, optimizer_class):
    """Train with torch's optimizer and the reference table, pulling and pushing for every batch."""
    table = ReferenceTable(table_config(threshold=1))
    shape = TableSchema(id=0, slots=("7", "tags", "3"), width=9, embed_w=0)
    torch.manual_seed(0)
    model = Smooth(Schema(label="label", show=None, dense=("x",), dense_widths=(2,), sparse=(), tables=(shape,)))
    optimizer = optimizer_class(model.parameters(), lr=0.01)
    for start in range(0, len(log.bags), 32):
        batch = slice(start, start + 32)
        bags = log.bags[batch]
        sums = np.array([[table.pull(bag).sum(0) for bag in sample] for sample in bags])
        pooled = torch.tensor(sums, requires_grad=True)
        label = torch.tensor(log.labels[batch]).float()
        dense = torch.tensor(log.dense[batch]).float()
        logits = model(Batch((pooled,), dense=dense, label=label, weight=torch.ones_like(label)))
        optimizer.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(logits, label).backward()
        optimizer.step()
        push(table, bags, grads=pooled.grad.numpy() * len(bags), clicks=log.labels[batch])  # of the summed loss
    return table, model


def push(table, bags, grads, clicks):
    """Push every occurrence of a key with its bag's gradient. `grads` is [samples, slots, width]."""
    slot_numbers = np.array([7, 1, 3])  # a slot's name if that is a number, and else its position
    keys = []
    samples = []
    slots = []
    for sample, own_bags in enumerate(bags):
        for slot, bag in enumerate(own_bags):
            keys += bag
            samples += [sample] * len(bag)
            slots += [slot] * len(bag)
    table.push(keys, grads[samples, slots], show=np.ones(len(keys)), click=clicks[samples], slot=slot_numbers[slots])


def keys_in(samples):
    return {key for sample in samples for bag in sample for key in bag}


@pytest.mark.parametrize(
    ("name", "optimizer_class", "passes"),
    [
        ("sgd", torch.optim.SGD, {"pass_size": 1, "prefetch": True}),
        ("adam", torch.optim.Adam, {"pass_size": 64, "prefetch": False}),
        ("adagrad", torch.optim.Adagrad, {}),
    ],
)
def test_a_job_is_the_plain_loop_whatever_its_passes(log, options, tmp_path, name, optimizer_class, passes):
    skipping_keys = (keys_in(log.bags[:32]) & keys_in(log.bags[64:96])) - keys_in(log.bags[32:64])
    assert skipping_keys, "some key must skip a pass"
    settings = options | passes | {"dense_optimizer": name, "dense_lr": 0.01, "device": "cpu", "workers": 0}
    result = psgpu.train(psgpu.JobConfig(**settings, shuffle=False, output=tmp_path))
    table, model = plain_loop(log, optimizer_class)
    assert_same_lines(saved_lines(tmp_path), table.lines(), rtol=1e-5, atol=1e-5)
    for variable, value in model.state_dict().items():
        np.testing.assert_allclose(result.root_scope[variable], value, atol=1e-5, err_msg=variable)
    assert (result.metrics["train"]["samples"], result.metrics["tables"]["0"]["keys"]) == (577, len(table.rows))


@pytest.mark.parametrize("layout", [{"workers": 2, "shards": 3}, {"workers": 3, "readers": 2, "shards": 1}], ids=str)
def test_layout_does_not_change_the_model(log, options, baseline, tmp_path, layout):
    summary = train(**options, **layout, pass_size=100, eval=options["train"], output=tmp_path)
    assert_same_model(tmp_path, baseline)
    assert saved_scope(tmp_path)["clicks"] == 100 + log.labels.sum()
    for phase in ("train", "eval"):
        assert (summary[phase]["samples"], summary[phase]["clicks"]) == (577, log.labels.sum())
        ours = dumped(tmp_path / "dump" / phase)
        theirs = dumped(baseline / "dump" / phase)
        assert ours.keys() == theirs.keys() == {f"id{i}" for i in range(577)}
        for name, fields in ours.items():
            assert float(fields["prediction"]) == pytest.approx(float(theirs[name]["prediction"]), abs=1e-5)
            assert (fields["label"], fields["tags"]) == (theirs[name]["label"], theirs[name]["tags"])


def test_job_toml_repeats_the_run_to_the_bit(baseline, tmp_path):
    run("train", config=baseline / "job.toml", output=tmp_path, prefetch=False)
    assert_same_model(tmp_path, baseline, tolerance=0)


def test_large_keys_survive_from_file_to_table_to_dump(log, baseline):
    fields = dumped(baseline / "dump/train")
    for i, (first, tags, _) in enumerate(log.bags):
        assert fields[f"id{i}"]["7"] == str(first[0])
        assert fields[f"id{i}"]["tags"] == ",".join(map(str, tags or [0]))
    shows = [sum(bag.count(key) for sample in log.bags for bag in sample) for key in EDGE_KEYS]
    lines = saved_lines(baseline)
    with serving(2, load=baseline / "checkpoint") as servers, psgpu.Client(servers) as client:
        assert client.pull(EDGE_KEYS, counts=True)[:, 0].tolist() == shows and all(shows)
        assert client.pull(list(lines))[:, 0].tolist() == [line[3] for line in lines.values()]


@pytest.mark.slow
def test_one_small_file_on_three_workers_over_epochs_and_two_tables(tmp_path):
    log = write_log(tmp_path / "a", [10])
    evaluation = write_log(tmp_path / "b", [40], seed=1)
    routing = 'trainer_param { sparse_table { table_id: 4 slot_key: "tags" } }'
    (tmp_path / "fleet").write_text(table_text() + table_text("naive", number=4) + routing)
    options = log.options | {"fleet_desc": tmp_path / "fleet", "eval": evaluation.options["train"], "epochs": 2}
    options |= {"batch_size": 2, "model": f"{MODELS}:Counting", "dense_optimizer": "sgd", "dump_fields": "label"}
    train(**options, stat_vars="clicks,local_samples", output=tmp_path / "one")
    summary = train(**options, stat_vars="clicks", workers=3, shards=1, dump_file_num=2, output=tmp_path / "three")
    for table, slots in enumerate([(0, 2), (1,)]):
        lines = saved_lines(tmp_path / "three", table)
        assert_same_lines(lines, saved_lines(tmp_path / "one", table))
        assert lines.keys() == {key for sample in log.bags for slot in slots for key in sample[slot]}
    assert [saved_scope(tmp_path / name)["local_samples"] for name in ("one", "three")] == [20, 10]  # worker 0's
    assert [epoch["eval"]["samples"] for epoch in summary["epochs"]] == [40, 40]
    assert len(dumped(tmp_path / "three/dump/train/epoch-2")) == 10
    assert len(list((tmp_path / "three/dump/eval/epoch-1").iterdir())) == 2


@pytest.mark.parametrize("prefetch", [False, True])
def test_a_pass_of_several_windows_is_the_same_as_a_pass_of_one(options, tmp_path, prefetch):
    """A window has at most 256 batches for each reader."""
    job = options | {"batch_size": 2, "prefetch": prefetch}
    train_here(**job, readers=1, output=tmp_path / "several")
    train_here(**job, readers=2, output=tmp_path / "one")
    assert_same_model(tmp_path / "several", tmp_path / "one", tolerance=0)
    assert dumped(tmp_path / "several/dump/train") == dumped(tmp_path / "one/dump/train")


@pytest.mark.slow
def test_two_workers_take_a_pass_of_several_windows_like_a_pass_of_one(options, tmp_path):
    job = options | {"batch_size": 2, "workers": 2, "shards": 1}
    train(**job, readers=1, output=tmp_path / "several")
    train(**job, readers=2, output=tmp_path / "one")
    assert_same_model(tmp_path / "several", tmp_path / "one", tolerance=0)
    assert dumped(tmp_path / "several/dump/train") == dumped(tmp_path / "one/dump/train")
