"""What a new job publishes first, and what it says of the job that it starts from."""

import re

import pytest

from psgpu.checkpoint.manifest import ROOT_SCOPE, open_checkpoint
from tests.making import write_log
from tests.running import train_here


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    log = write_log(tmp_path_factory.mktemp("log"), [400])
    return log.options | {"hidden": "4", "batch_size": 50, "pass_size": 400, "base_threshold": 0}


@pytest.fixture(scope="module")
def yesterday(options, tmp_path_factory):
    output = tmp_path_factory.mktemp("yesterday")
    train_here(**options, output=output, dense_lr=0.02, sparse_lr=0.2, sparse_l2=0.001)
    return output


def publications(directory):
    return [open_checkpoint(path) for path in sorted(directory.glob("0*"))]


@pytest.mark.parametrize("parts", [None, "tables", "dense"])
def test_a_model_with_an_untrained_part_is_not_published(options, yesterday, tmp_path, parts):
    start = {"init_from": yesterday, "init_parts": parts} if parts else {}
    train_here(**options, **start, output=tmp_path / "out", publish=tmp_path / "models", publish_every=1)
    base, delta = publications(tmp_path / "models")
    trained = open_checkpoint(tmp_path / "out")
    assert (base.manifest.kind, delta.manifest.kind) == ("base", "delta")
    assert base.manifest.tables[0].keys == trained.manifest.tables[0].keys > 0
    assert base.read(ROOT_SCOPE) == trained.read(ROOT_SCOPE)


def test_the_base_before_a_first_delta_is_reported_too(options, tmp_path, capsys):
    train_here(**options, output=tmp_path / "out", publish=tmp_path / "models", publish_every=1)
    reported = re.findall(r"published \S+/(\d+): a (\w+) of", capsys.readouterr().err)
    assert reported == [("000001", "base"), ("000002", "delta")]


def test_a_whole_trained_model_is_published_before_the_first_pass(options, yesterday, tmp_path):
    publishing = {"publish": tmp_path / "models", "publish_every": 1, "publish_precision": "int8"}
    train_here(**options, **publishing, init_from=yesterday, output=tmp_path / "out")
    base, delta = publications(tmp_path / "models")
    assert base.read(ROOT_SCOPE) != delta.read(ROOT_SCOPE)
    assert base.manifest.tables[0].keys == open_checkpoint(yesterday).manifest.tables[0].keys
    assert base.manifest.precision == delta.manifest.precision == "int8"


@pytest.mark.parametrize("when", [{"publish_every": 1}, {"end_of_day": True}])
def test_a_job_without_a_key_above_the_thresholds_covers_no_good_model(options, tmp_path, caplog, when):
    job = options | when | {"publish": tmp_path / "models", "pass_size": 100}
    train_here(**job, output=tmp_path / "good")
    good = [own.manifest.id for own in publications(tmp_path / "models")]
    train_here(**job | {"base_threshold": 10_000}, output=tmp_path / "out")
    assert [own.manifest.id for own in publications(tmp_path / "models")] == good != []
    assert caplog.text.count("--base-threshold lowers") == caplog.text.count("ends without a publication") == 1


def test_init_from_names_the_settings_that_differ(options, yesterday, tmp_path, caplog, capsys):
    train_here(**options, init_from=yesterday, output=tmp_path / "out", sparse_l2=0, sparse_lr=0.1)
    (warning,) = [message for message in caplog.messages if "not inherited" in message]
    assert warning.endswith("at their defaults: --dense-lr 0.001 (was 0.02)")
    (line,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("settings that differ")]
    assert line.split(": ")[1].split("; ") == [
        "--sparse-l2 0 (was 0.001)",
        "table 0 embed.learning_rate 0.1 (was 0.2)",
        "table 0 embedx.learning_rate 0.1 (was 0.2)",
    ]


def test_init_from_with_the_same_settings_names_none(options, yesterday, tmp_path, caplog, capsys):
    train_here(**options, init_from=yesterday, output=tmp_path / "out", dense_lr=0.02, sparse_l2=0.001, dry_run=True)
    assert "(was " not in caplog.text + capsys.readouterr().out
