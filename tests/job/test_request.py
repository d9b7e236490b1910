"""Which value an option gets: the given one, a trainer description's, a checkpoint's, or its default."""

import copy
import dataclasses
import json
import pickle

import pytest

from psgpu import InputError, JobConfig
from psgpu.cli.command import parse_options
from psgpu.cli.help_texts import TRAIN
from psgpu.config.job import JobOptions
from psgpu.config.options import declaration_of, flag
from psgpu.config.predict_options import PredictConfig
from psgpu.job.cluster import Cluster
from psgpu.job.resolve.request import prediction_request, training_request
from tests.making import write_log
from tests.running import MODELS, train_here

pytestmark = pytest.mark.xdist_group("request")

TRAINER_DESC = """
debug: true
dump_fields_path: "dump" dump_fields: "label" dump_file_num: 3 is_dump_in_simple_mode: true dump_num_decimals: 4
downpour_param { stat_var_names: "clicks" }
"""
FROM_TRAINER = {"profile": True, "dump_file_num": 3, "dump_format": "values", "dump_decimals": 4}
FROM_TRAINER |= {"dump_fields": ("label",), "stat_vars": ("clicks",)}
DEFAULTS = {"profile": False, "dump_file_num": 16, "dump_format": "text", "dump_decimals": 9}
DEFAULTS |= {"dump_fields": (), "stat_vars": ()}


@pytest.fixture
def base(tmp_path):
    (tmp_path / "trainer").write_text(TRAINER_DESC)
    return {"train": "data", "output": str(tmp_path / "out"), "trainer_desc": str(tmp_path / "trainer")}


def chosen(config):
    options = training_request(config).options
    return {name: getattr(options, name) for name in DEFAULTS}


def from_command_line(monkeypatch, base, *words):
    required = [word for name, value in base.items() for word in (flag(name), value)]
    monkeypatch.setattr("sys.argv", ["psgpu-train", *required, *map(str, words)])
    return parse_options(JobConfig, TRAIN)


@pytest.mark.parametrize("name", DEFAULTS)
def test_an_argument_that_equals_its_default_beats_the_trainer_description(base, name):
    assert chosen(JobConfig(**base, **{name: DEFAULTS[name]})) == FROM_TRAINER | {name: DEFAULTS[name]}


def test_so_do_a_flag_and_a_key_of_a_file(base, monkeypatch, tmp_path):
    assert chosen(from_command_line(monkeypatch, base)) == FROM_TRAINER
    expected = FROM_TRAINER | {"dump_file_num": 16, "profile": False}
    assert chosen(from_command_line(monkeypatch, base, "--dump-file-num", 16, "--no-profile")) == expected
    (tmp_path / "job.toml").write_text("profile = false\n[dump]\ndump-file-num = 16")
    assert chosen(from_command_line(monkeypatch, base, "--config", tmp_path / "job.toml")) == expected


def test_a_copied_or_pickled_config_remembers_what_was_given(base):
    config = JobConfig(**base, dump_file_num=16)
    for other in (copy.copy(config), copy.deepcopy(config), pickle.loads(pickle.dumps(config))):
        assert chosen(other) == FROM_TRAINER | {"dump_file_num": 16}
    restarted = Cluster(max_restarts=1).allowing_restarts(config)
    assert restarted.resume
    assert chosen(restarted) == FROM_TRAINER | {"dump_file_num": 16}


def test_passing_every_option_again_does_not_make_the_defaults_given(base):
    config = JobConfig(**base, dump_decimals=2)
    copies = [
        dataclasses.replace(config, epochs=2),
        JobConfig(**dataclasses.asdict(config)),
        JobConfig(**json.loads(json.dumps(vars(config)))),
    ]
    for other in copies:
        assert chosen(other) == FROM_TRAINER | {"dump_decimals": 2}


def test_a_users_subclass_may_check_the_options_too(base):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Short(JobConfig):
        def __post_init__(self):
            super().__post_init__()
            if self.epochs > 3:
                raise ValueError("too long")

    assert chosen(Short(**base, profile=False)) == FROM_TRAINER | {"profile": False}
    with pytest.raises(ValueError, match="too long"):
        Short(**base, epochs="4")


def test_a_given_default_is_not_refused_for_having_no_effect():
    spelled_out = JobConfig(train="t", output="o", dump_interval=1, compile_mode="default", keep_checkpoints=2)
    assert spelled_out == JobConfig(train="t", output="o")
    with pytest.raises(InputError, match="--dump-interval has no effect"):
        JobConfig(train="t", output="o", dump_interval=2)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    options = write_log(directory, [60]).options | {"output": directory / "out", "embedding_dim": 3}
    options |= {"model": f"{MODELS}:Smooth", "model_arg": {"gate": "g"}, "stat_vars": "clicks", "data_norm": True}
    options |= {"batch_size": 20, "precision": "bf16", "dump_fields": "label"}
    train_here(**options)
    return options


def test_what_is_inherited_depends_on_the_occasion(trained, tmp_path):
    def inherited(request):
        options = request.options
        return options.data_norm, options.stat_vars, options.batch_size, options.precision

    new_job = {"train": "data", "init_from": trained["output"], "output": tmp_path}
    resumed = JobConfig(train="data", resume=True, output=trained["output"])
    predicting = PredictConfig(checkpoint=trained["output"], data="data", output=tmp_path)
    assert inherited(training_request(JobConfig(**new_job))) == (True, ("clicks",), None, "fp32")
    assert inherited(training_request(JobConfig(**new_job, model="dnn"))) == (True, (), None, "fp32")
    assert inherited(training_request(JobConfig(**new_job, init_parts="tables"))) == (None, (), None, "fp32")
    assert inherited(training_request(resumed)) == (True, ("clicks",), 20, "fp32")
    assert inherited(prediction_request(predicting)) == (True, ("clicks",), 20, "bf16")


def test_a_given_default_beats_the_checkpoint(trained, tmp_path):
    new_job = {"train": trained["train"], "init_from": trained["output"], "output": tmp_path}
    options = training_request(JobConfig(**new_job, stat_vars=(), model_arg={})).options
    assert (options.stat_vars, options.model_arg, options.embedding_dim) == ((), {}, 3)
    assert train_here(**new_job)["train"]["samples"] == 60
    with pytest.raises(InputError, match="part-0:1: "):  # its lines do begin with an id
        train_here(**new_job, parse_ins_id=False, overwrite=True)


def test_resuming_refuses_a_change_to_a_fixed_option_and_allows_others(trained):
    changes = {"seed": 1, "shuffle": False, "epochs": 2, "dense_lr": 0.5, "dump_interval": 2, "model_arg": {}}
    for name, value in changes.items():
        with pytest.raises(InputError, match=f"--resume: {flag(name)} is "):
            train_here(**trained | {name: value}, resume=True)
    free = {"dump_file_num": 2, "readers": 3, "checkpoint_every": 7, "timeout": 99}
    assert train_here(**trained | free, resume=True)["train"]["samples"] == 60
    fixed = {field.name for field in dataclasses.fields(JobOptions) if declaration_of(field).fixed}
    assert fixed >= changes.keys() and fixed.isdisjoint(free)
