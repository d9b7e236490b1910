from pathlib import Path

import pytest

from psgpu import InputError, JobConfig
from psgpu.cli.command import parse_options
from psgpu.cli.help_texts import TRAIN
from psgpu.config.toml import format_options
from psgpu.job.resolve.placement import Hardware, place

BASE = {"fleet_desc": "f", "train": "t", "output": "o"}


def parse(monkeypatch, *words):
    monkeypatch.setattr("sys.argv", ["psgpu-train", *map(str, words)])
    return parse_options(JobConfig, TRAIN)


def test_flags_file_and_python_agree(tmp_path, monkeypatch):
    config = JobConfig(
        **BASE | {"train": [Path("a,b"), "c"]}, hidden=[4, 2], shuffle=False, model_arg={"n": 2, "s": "x"}
    )
    flags = "--fleet-desc f --train a,b c --output o --hidden 4,2 --no-shuffle --model-arg n=2 --model-arg s=x"
    assert parse(monkeypatch, *flags.split()) == config
    (tmp_path / "job.toml").write_text(format_options(vars(config), JobConfig))
    assert parse(monkeypatch, "--config", tmp_path / "job.toml") == config
    changed = parse(monkeypatch, "--config", tmp_path / "job.toml", "--shuffle", "--model-arg", "n=3")
    assert (changed.shuffle, changed.model_arg, changed.hidden) == (True, {"n": 3, "s": "x"}, (4, 2))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("batchsize = 3", 'unknown key "batchsize". Did you mean "batch_size"'),
        ("[dump]\nepochs = 2", r"belongs in \[run\]"),
        ("epochs = ", "line 1|end of document"),
        ("epochs = 1.5", "--epochs is 1.5; it must be a whole number"),
        ("epochs = 0", "at least 1"),
        ("dense-lr = nan", "finite"),
        ('device = "gpu"', "one of auto, cpu, cuda"),
        ('shards = 2\nservers = "a:1"', "does not go with"),
    ],
)
def test_wrong_keys_and_values_are_refused(tmp_path, monkeypatch, text, message):
    (tmp_path / "c").write_text(text)
    with pytest.raises(InputError, match=message):
        parse(monkeypatch, "--config", tmp_path / "c", "--fleet-desc", "f", "--train", "t", "--output", "o")


def test_a_list_that_replaces_another_gets_a_warning(monkeypatch, caplog):
    flags = "--train a --output o --label click --label bought --epochs 2 --epochs 3"
    assert parse(monkeypatch, *flags.split()).label == "bought"
    (warning,) = caplog.messages
    assert "--label bought replaces --label click" in warning


def test_a_mistyped_flag_gets_the_nearest(monkeypatch):
    with pytest.raises(InputError, match='Did you mean "--epochs"'):
        parse(monkeypatch, "--epoch", "2")


def test_workers_follow_the_gpus():
    placed = place(JobConfig(**BASE), Hardware(cpus=32, gpus=8))
    assert (placed.device, placed.workers, placed.shards, placed.readers) == ("cuda", 8, 8, 4)
    assert place(JobConfig(**BASE), Hardware(cpus=4)).workers == 1
    with pytest.raises(InputError, match="needs 3 GPUs, and 2 are visible"):
        place(JobConfig(**BASE, workers=3), Hardware(cpus=4, gpus=2))
    with pytest.raises(InputError, match="--device cuda: "):
        place(JobConfig(**BASE, device="cuda"), Hardware(cpus=4))
