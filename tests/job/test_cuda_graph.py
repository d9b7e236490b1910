"""Jobs with --cuda-graph."""

import numpy as np
import pytest

from psgpu import InputError, JobError
from tests.gpus import train_on_gpus
from tests.job.several_labels import assert_same_labels, job_options
from tests.making import table_text, write_log
from tests.reference import assert_same_lines
from tests.running import DEVICE, MODELS, SMOOTH_SGD, assert_same_job, dumped_parameters, saved_lines, train_here

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("graph")]


@pytest.fixture(scope="module")
def options(fleet_desc, tmp_path_factory):
    log = write_log(tmp_path_factory.mktemp("log"), [141])
    files = log.options | {"fleet_desc": fleet_desc, "eval": log.options["train"]}
    job = {"batch_size": 32, "pass_size": 64, "dense_lr_decay": 0.9, "dump_fields": "prediction,hidden"}
    return files | SMOOTH_SGD | job | {"data_norm": True}


@pytest.fixture(scope="module")
def baseline(options, tmp_path_factory):
    output = tmp_path_factory.mktemp("baseline")
    return output, train_here(**options, output=output)


def assert_same_metrics(summary, expected):
    for ours, theirs in zip(summary["epochs"], expected["epochs"], strict=True):
        for phase in ("train", "eval"):
            assert ours[phase]["samples"] == theirs[phase]["samples"]
            assert ours[phase]["logloss"] == pytest.approx(theirs[phase]["logloss"], abs=1e-5)
            assert ours[phase]["auc"] == pytest.approx(theirs[phase]["auc"], abs=2e-3)


@pytest.mark.parametrize(
    "layout",
    [{}, {"workers": 2, "gpus_per_worker": 0.5}, {"workers": 2, "gpus": 2}],
    ids=["one worker", "gloo", "nccl"],
)
def test_replayed_steps_give_the_cpus_model_dumps_and_metrics(options, baseline, tmp_path, layout):
    summary = train_on_gpus(**options, **layout, shards=1, cuda_graph=True, output=tmp_path)
    assert_same_job(tmp_path, baseline[0])
    assert_same_metrics(summary, baseline[1])
    assert all(worker["graphs"] >= 2 for worker in summary["workers"])


def test_replayed_steps_admit_and_evict_the_cpus_keys_and_save_meanwhile(options, tmp_path):
    options = options | {"admit_after": 3, "max_keys": 45, "checkpoint_every": 1, "prefetch": True}
    table = train_on_gpus(**options, cuda_graph=True, output=tmp_path / "cuda")["tables"]["0"]
    train_here(**options, output=tmp_path / "cpu")
    assert_same_job(tmp_path / "cuda", tmp_path / "cpu")
    assert table["keys_not_admitted"] > 0 and table["keys_evicted"] > 0


def test_replayed_steps_measure_each_label_its_groups_and_its_sampled_negatives(tmp_path):
    options = job_options(tmp_path, rows=100) | {"negative_rate": 0.5}
    summary = train_on_gpus(**options, cuda_graph=True, output=tmp_path / "cuda")
    expected = train_here(**options, output=tmp_path / "cpu")
    for phase in ("train", "eval"):
        assert_same_labels(summary[phase], expected[phase])


def test_a_graph_serves_pass_after_pass_and_epoch_after_epoch(tmp_path):
    """There are three tables: one with one key in each bag, one with ragged bags, and one that no slot uses."""
    log = write_log(tmp_path / "log", [70])
    tables = [table_text(number=0, dim=2), table_text("adam", number=1, dim=3), table_text(number=2)]
    (tmp_path / "fleet").write_text("".join(tables))
    options = log.options | SMOOTH_SGD | {"fleet_desc": tmp_path / "fleet", "table_slots": {"1": "tags,3"}}
    options |= {"eval": options["train"], "epochs": 2, "batch_size": 24, "pass_size": 24, "resident_memory": "0"}
    summary = train_on_gpus(**options, cuda_graph=True, output=tmp_path / "cuda")
    assert_same_metrics(summary, train_here(**options, output=tmp_path / "cpu"))
    for table in range(len(tables)):
        expected = saved_lines(tmp_path / "cpu", table)
        assert_same_lines(saved_lines(tmp_path / "cuda", table), expected, rtol=1e-5, atol=1e-5)
    assert 2 <= summary["workers"][0]["graphs"] <= 4  # for twelve passes


def test_a_graph_draws_the_eager_steps_dropout_and_keeps_its_buffers(options, tmp_path):
    model = {"model": "dlrm", "hidden": "8", "batch_norm": True, "dropout": 0.3, "use_cvm": True, "stat_vars": ()}
    job = {"dense_optimizer": "adam", "dense_lr": 0.01, "accumulate_steps": 2, "checkpoint_every": 1}
    settings = options | model | job | {"dump_fields": "prediction", "dump_param": "layers.1.linear.bias"}
    for name, cuda_graph in (("eager", False), ("graph", True)):
        train_on_gpus(**settings, cuda_graph=cuda_graph, output=tmp_path / name)
    assert_same_job(tmp_path / "graph", tmp_path / "eager")
    biases = [dumped_parameters(tmp_path / name / "dump/train") for name in ("eager", "graph")]
    assert len(set(biases[1].values())) == 5
    np.testing.assert_allclose(*([float(own[batch].strip(": ")) for batch in biases[0]] for own in biases), atol=1e-5)


@pytest.mark.parametrize(
    ("how", "optimizer", "message"),
    [
        ("counts", "sgd", "disagree in the logits"),
        ("counts quietly", "sgd", 'disagree in "local_samples"'),
        ("scales its gradient", "sgd", "disagree in the parameters"),
        ("scales its gradient", "adam", "disagree in the dense optimizer's state"),
        ("scales the embeddings' gradient", "adam", "disagree in the embeddings"),
        ("reads", "sgd", "cannot be captured"),
        ("replaces", "sgd", 'replaces its "local_samples"'),
    ],
)
def test_a_model_that_a_graph_cannot_repeat_is_refused(options, tmp_path, how, optimizer, message):
    model = {"model": f"{MODELS}:Ungraphable", "model_arg": {"how": how}, "dense_optimizer": optimizer}
    with pytest.raises(InputError, match=f"--cuda-graph: .*{message}"):
        train_on_gpus(**options | model, cuda_graph=True, output=tmp_path)


@pytest.mark.parametrize("rule", ["adam", "adagrad_v2"])
def test_a_sparse_rule_whose_first_step_hides_the_gradients_scale_does_not_fool_the_check(options, tmp_path, rule):
    (tmp_path / "fleet").write_text(table_text(rule, threshold=1))
    model = {"model": f"{MODELS}:Ungraphable", "model_arg": {"how": "scales the embeddings' gradient"}}
    job = options | model | {"fleet_desc": tmp_path / "fleet"}
    with pytest.raises(InputError, match="--cuda-graph: .*disagree in the sparse rules' state"):
        train_on_gpus(**job, cuda_graph=True, output=tmp_path / "out")


def test_a_dumped_field_that_a_graph_cannot_repeat_is_refused(options, tmp_path):
    model = {"model": f"{MODELS}:Ungraphable", "model_arg": {"how": "counts in a dumped field"}}
    with pytest.raises(InputError, match='--cuda-graph: .*disagree in the output of "probe"'):
        train_on_gpus(**options | model | {"dump_fields": "hidden,probe"}, cuda_graph=True, output=tmp_path)


def test_rounding_that_differs_from_run_to_run_passes_the_check(options, tmp_path):
    model = {"model": f"{MODELS}:Ungraphable", "model_arg": {"how": "rounds"}, "dense_optimizer": "adam"}
    summary = train_on_gpus(**options | model | {"eval": ()}, cuda_graph=True, output=tmp_path)
    assert summary["train"]["samples"] == 141


def test_a_replay_that_is_not_finite_ends_the_job(options, tmp_path):
    with pytest.raises(JobError, match="the loss became NaN or Inf in epoch 1, pass 1, step 2"):
        train_on_gpus(**options | {"dense_lr": 1e39, "pass_size": 160}, cuda_graph=True, output=tmp_path)


@pytest.mark.skipif(DEVICE != "cuda", reason="the stand-in cannot compile")
@pytest.mark.parametrize("choice", ["forward-train", "complete-update"])
def test_a_compiled_step_can_be_replayed(options, baseline, tmp_path, choice):
    train_on_gpus(**options, compile=choice, cuda_graph=True, output=tmp_path)
    assert_same_job(tmp_path, baseline[0])
