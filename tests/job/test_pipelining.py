"""Models whose stages run in several processes."""

import numpy as np
import pytest

import psgpu
from tests.making import write_log
from tests.running import MODELS, assert_same_job, assert_same_model, dumped_parameters, refusal, run, train, train_here

STEPS = 7  # for 197 samples in batches of 32
# Each stage's forwards and backwards in one step of four micro-batches.
ORDERS = {"1f1b": ["FFBFBFBB", "FBFBFBFB"], "fthenb": ["FFFFBBBB", "FFFFBBBB"]}

pytestmark = pytest.mark.xdist_group("pipelining")


@pytest.fixture(scope="module")
def common(fleet_desc, tmp_path_factory):
    """The options that suit any model."""
    log = write_log(tmp_path_factory.mktemp("log"), [197])
    files = log.options | {"fleet_desc": fleet_desc, "eval": log.options["train"]}
    return files | {"batch_size": 32, "pass_size": 64, "device": "cpu", "shards": 1}


@pytest.fixture(scope="module")
def options(common):
    model = {"model": f"{MODELS}:Staged", "dense_optimizer": "sgd", "dense_lr": 0.1, "stat_vars": "second.clicks"}
    return common | model | {"dump_fields": "prediction,first,second.hidden", "dump_param": "second.out.bias"}


@pytest.fixture(scope="module")
def baseline(options, tmp_path_factory):
    output = tmp_path_factory.mktemp("baseline")
    train_here(**options, output=output)
    return output


def dumped_biases(output):
    return {place: float(text) for place, text in dumped_parameters(output / "dump/train").items()}


@pytest.mark.parametrize("schedule", ORDERS)
def test_schedules_keep_their_order_and_give_the_plain_model(options, baseline, tmp_path, schedule):
    log = f'log="{tmp_path}/order"'
    train(**options, workers=1, pipeline_stages=2, pipeline_schedule=schedule, model_arg=log, output=tmp_path)
    assert_same_job(tmp_path, baseline)
    assert dumped_biases(tmp_path) == pytest.approx(dumped_biases(baseline), abs=1e-5)
    for stage, order in enumerate(ORDERS[schedule]):
        assert (tmp_path / f"order{stage}").read_text() == order * STEPS


@pytest.mark.parametrize("schedule", ORDERS)
def test_two_workers_of_two_stages_give_the_plain_model(options, baseline, tmp_path, schedule):
    train(**options, workers=2, pipeline_stages=2, pipeline_schedule=schedule, output=tmp_path)
    assert_same_job(tmp_path, baseline)
    assert dumped_biases(tmp_path) == pytest.approx(dumped_biases(baseline), abs=1e-5)


@pytest.mark.slow
def test_a_built_in_models_checkpoint_loads_under_any_number_of_stages(common, tmp_path):
    model = {"model": "deepfm", "hidden": "6,5", "dense_optimizer": "adam", "dense_lr": 0.001}
    options = common | model | {"dump_fields": "layers.1", "shuffle": False}
    compiled = {"compile": "forward-train", "compile_backend": "aot_eager"}
    train_here(**options, epochs=2, output=tmp_path / "plain")
    train(**options, pipeline_stages=3, output=tmp_path / "first")
    train(**options, **compiled, pipeline_stages=2, init_from=tmp_path / "first", output=tmp_path / "second")
    assert_same_model(tmp_path / "second", tmp_path / "plain")


def test_a_model_without_sound_stages_is_refused(options, tmp_path):
    message = refusal("train", **options, pipeline_stages=2, model_arg="crooked=true", output=tmp_path)
    assert "do not give the logits" in message


@pytest.mark.parametrize("where", [pytest.param("first", marks=pytest.mark.slow), "second", "loss"])
def test_a_pipelined_models_own_error_has_its_traceback_and_is_no_lost_peer(common, tmp_path, where):
    model = {"model": f"{MODELS}:FailingStages", "model_arg": f'where="{where}"'}
    errors = run("train", **common, **model, pipeline_stages=2, output=tmp_path, status=1).stderr
    stage = 0 if where == "first" else 1
    assert f"error: worker 0 stage {stage}: Traceback" in errors
    assert f'File "{MODELS}"' in errors
    assert f"RuntimeError: the model's own mistake in {where}" in errors
    assert "lost touch" not in errors


def test_a_dry_run_names_every_process_and_starts_nothing(options, tmp_path):
    printed = run("train", **options, workers=2, pipeline_stages=2, dry_run=True, output=tmp_path / "out").stdout
    for text in ("worker 1 stage 1: cpu", "server 0: cpu", "table 0: CtrCommon", "sparse (raw): 7, tags, 3"):
        assert text in printed
    assert not (tmp_path / "out").exists()


def test_in_this_process_a_models_own_exception_arrives(options, tmp_path):
    with pytest.raises(FileNotFoundError):
        train_here(**options, model_arg={"log": str(tmp_path / "absent/x")}, output=tmp_path)
    result = psgpu.train(psgpu.JobConfig(**options, workers=0, output=tmp_path))
    assert np.isfinite(result.root_scope["second.out.bias"]).all()
