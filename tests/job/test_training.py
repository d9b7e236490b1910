"""Whole jobs against a plain loop, and against each other."""

import numpy as np
import pytest
import torch

import psgpu
from psgpu.models import Batch, Schema
from psgpu.schema import TableSchema
from tests.making import EDGE_KEYS, table_config, table_text, write_log
from tests.reference import ReferenceTable, assert_same_lines
from tests.running import MODELS, assert_same_model, dumped, run, saved_lines, saved_scope, serving, train
from tests.user_models import Smooth

pytestmark = pytest.mark.xdist_group("training")


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    # 577 = 18 x 32 + 1, so the last batch is smaller than the number of workers.
    return write_log(tmp_path_factory.mktemp("log"), [400, 0, 3, 174], compress=[2, 3])


@pytest.fixture(scope="module")
def options(log, fleet_desc):
    model = {"model": f"{MODELS}:Smooth", "dense_optimizer": "sgd", "dense_lr": 0.1, "stat_vars": "clicks"}
    return log.options | model | {"fleet_desc": fleet_desc, "batch_size": 32, "dump_fields": "label,prediction,7,tags"}


@pytest.fixture(scope="module")
def baseline(options, tmp_path_factory):
    output = tmp_path_factory.mktemp("baseline")
    train(**options, pass_size=100, eval=options["train"], output=output)
    return output


def plain_loop(log, optimizer):
    table = ReferenceTable(table_config(threshold=1))
    torch.manual_seed(0)
    model = Smooth(Schema("label", None, ("x",), (2,), (), (TableSchema(0, ("7", "tags", "3"), 9, 0),)))
    optimizer = optimizer(model.parameters())
    for start in range(0, len(log.bags), 32):
        bags, labels = log.bags[start : start + 32], log.labels[start : start + 32]
        pooled = torch.tensor(
            np.array([[table.pull(bag).sum(0) for bag in sample] for sample in bags]), requires_grad=True
        )
        label = torch.tensor(labels).float()
        logits = model(
            Batch((pooled,), torch.tensor(log.dense[start : start + 32]).float(), label, torch.ones_like(label))
        )
        optimizer.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(logits, label).backward()
        optimizer.step()
        i, j, keys = zip(
            *((i, j, key) for i, s in enumerate(bags) for j, bag in enumerate(s) for key in bag), strict=True
        )
        table.push(keys, pooled.grad.numpy()[i, j] * len(bags), np.ones(len(i)), labels[list(i)], np.take([7, 1, 3], j))
    return table, model


@pytest.mark.parametrize(
    ("name", "optimizer", "passes"),
    [
        ("sgd", "SGD", {"pass_size": 1, "prefetch": True}),
        ("adam", "Adam", {"pass_size": 64, "prefetch": False}),
        ("adagrad", "Adagrad", {}),
    ],
)
def test_a_job_is_the_plain_loop_whatever_its_passes(log, options, tmp_path, name, optimizer, passes):
    keys = [{key for sample in log.bags[i : i + 32] for bag in sample for key in bag} for i in (0, 32, 64)]
    assert (keys[0] - keys[1]) & keys[2], "some key must skip a pass"
    settings = options | passes | {"dense_optimizer": name, "dense_lr": 0.01, "device": "cpu", "workers": 0}
    result = psgpu.train(psgpu.JobConfig(**settings, shuffle=False, output=tmp_path))
    table, model = plain_loop(log, lambda parameters: getattr(torch.optim, optimizer)(parameters, lr=0.01))
    assert_same_lines(saved_lines(tmp_path), table.lines(), 1e-5, 1e-5)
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
        ours, theirs = dumped(tmp_path / "dump" / phase), dumped(baseline / "dump" / phase)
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
        assert (fields[f"id{i}"]["7"], fields[f"id{i}"]["tags"]) == (str(first[0]), ",".join(map(str, tags or [0])))
    shows = [sum(bag.count(key) for sample in log.bags for bag in sample) for key in EDGE_KEYS]
    lines = saved_lines(baseline)
    with serving(2, load=baseline / "checkpoint") as servers, psgpu.Client(servers) as client:
        assert client.pull(EDGE_KEYS, counts=True)[:, 0].tolist() == shows and all(shows)
        assert client.pull(list(lines))[:, 0].tolist() == [line[3] for line in lines.values()]


@pytest.mark.slow
def test_one_small_file_on_three_workers_over_epochs_and_two_tables(tmp_path):
    log, evaluation = write_log(tmp_path / "a", [10]), write_log(tmp_path / "b", [40], seed=1)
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
