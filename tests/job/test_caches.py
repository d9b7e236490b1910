"""Parsed passes that are kept, and rows that stay on the device. Neither may change a bit of the result."""

import gzip
import os
import shutil
import subprocess

import pytest

import psgpu
from tests.making import table_text, write_log
from tests.running import (
    SMOOTH_SGD,
    assert_same_model,
    command,
    dumped,
    isolated,
    pausing_config,
    published,
    serving,
    started,
    summary_of,
    train,
    train_here,
    wait_for_pause,
    wait_until,
)

pytestmark = pytest.mark.xdist_group("caches")

SAMPLES = 600


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return write_log(tmp_path_factory.mktemp("log"), [350, 250], compress=[1])


@pytest.fixture(scope="module")
def options(log, tmp_path_factory):
    fleet_desc = tmp_path_factory.mktemp("descriptor") / "fleet"
    fleet_desc.write_text(table_text(threshold=1, score="nonclk_coeff: 0.3 base_threshold: 1 delta_threshold: 0.9"))
    job = {"fleet_desc": fleet_desc, "batch_size": 20, "pass_size": 100, "dump_fields": "label,prediction,tags"}
    return log.options | SMOOTH_SGD | job


def parsed_bytes(summary):
    return sum(worker["bytes"] for worker in summary["workers"])


def pass_files(directory):
    return sorted(directory.glob(".psgpu-*/pass-*"))


def with_own_data(options, directory):
    shutil.copytree(options["train"], directory)
    return options | {"train": directory}


def long_job(options, directory):
    evaluation = f"{options['train']}/part-0"
    publishing = {"publish": directory / "published", "publish_every": 7}
    return options | publishing | {"epochs": 3, "eval": evaluation, "output": directory / "out"}


@pytest.fixture(scope="module")
def uncached(options, tmp_path_factory):
    """A job that parses every epoch, and writes every pass back, so that the server sums delta_score itself."""
    directory = tmp_path_factory.mktemp("uncached")
    with serving(fleet_desc=options["fleet_desc"]) as servers:
        train_here(**long_job(options, directory), servers=servers, cache=False, resident_memory="0")
    return directory


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"prefetch": False, "parsed_memory": 0, "resident_memory": "0"},
        {"parsed_memory": "30K", "resident_memory": "10K"},  # room for some of the passes, and of the rows
    ],
    ids=str,
)
def test_the_caches_change_no_bit(options, uncached, tmp_path, settings):
    summary = train_here(**long_job(options, tmp_path), **settings)
    assert_same_model(tmp_path / "out", uncached / "out", tolerance=0)
    assert published(tmp_path / "published") == published(uncached / "published") != {}
    for phase in ("train", "eval"):
        assert dumped(tmp_path / f"out/dump/{phase}/epoch-3") == dumped(uncached / f"out/dump/{phase}/epoch-3")
    baseline = summary_of(uncached / "out")
    assert parsed_bytes(summary) == parsed_bytes(baseline) / 3
    assert summary["workers"][0]["rows_written"] < baseline["workers"][0]["rows_written"]


def test_with_room_each_row_is_written_once(options, tmp_path):
    summary = train_here(**options, epochs=3, output=tmp_path)
    assert summary["workers"][0]["rows_written"] == summary["tables"]["0"]["keys"]


def test_the_last_evaluation_sees_the_rows_that_the_end_of_the_day_has_left(tmp_path):
    lines = [f"{i % 2},{i}\n" for i in range(200)]  # each key tells its label, and is too rare to survive
    (tmp_path / "clicks.csv").write_text("label,item\n" + "".join(lines))
    (tmp_path / "fleet").write_text(table_text(score="delete_threshold: 100"))
    files = {"train": tmp_path / "clicks.csv", "eval": tmp_path / "clicks.csv", "fleet_desc": tmp_path / "fleet"}
    summary = train_here(**files, sparse="item", model="lr", epochs=2, end_of_day=True, output=tmp_path / "out")
    assert [epoch["eval"]["auc"] for epoch in summary["epochs"]] == [1, 0.5]


def test_readers_of_running_servers_see_each_pass_while_its_rows_stay(log, options, tmp_path):
    gate = tmp_path / "gate"
    key = log.bags[0][0][0]
    shows_in_two_passes = sum(bag.count(key) for sample in log.bags[:200] for bag in sample)
    with serving(fleet_desc=options["fleet_desc"]) as servers, psgpu.Client(servers) as client:
        job = options | {"epochs": 2, "servers": servers, "device": "cpu", "output": tmp_path / "out"}
        with started("train", **job, config=pausing_config(gate, step=11)) as process:  # the third pass's first
            wait_for_pause(process, gate)
            wait_until(lambda: client.pull([key], counts=True)[0, 0] == shows_in_two_passes)


@pytest.fixture(scope="module")
def cached(options, tmp_path_factory):
    """A job of one epoch, and the cache that it has left."""
    directory = tmp_path_factory.mktemp("cached")
    train_here(**options, cache_dir=directory / "cache", output=directory / "out")
    return directory


def test_a_later_job_parses_nothing_even_with_another_model_and_seed(options, cached, tmp_path):
    other = options | {"fleet_desc": None, "embedding_dim": 3, "seed": 5, "batch_size": 50, "readers": 3}
    summary = train_here(**other, cache_dir=cached / "cache", output=tmp_path / "with")
    train_here(**other, output=tmp_path / "without")
    assert parsed_bytes(summary) == 0
    assert_same_model(tmp_path / "with", tmp_path / "without", tolerance=0)
    assert dumped(tmp_path / "with/dump/train") == dumped(tmp_path / "without/dump/train")


@pytest.mark.parametrize(
    "change", [{"pass_size": 120}, {"dense_transform": "log1p"}, {"sparse": "7,3"}, {"dump_fields": "label,7"}], ids=str
)
def test_other_settings_do_not_take_a_cache_that_differs(options, cached, tmp_path, change):
    shutil.copytree(cached / "cache", tmp_path / "cache")
    summary = train_here(**options | change, cache_dir=tmp_path / "cache", output=tmp_path / "out")
    assert parsed_bytes(summary) == parsed_bytes(summary_of(cached / "out"))


def test_damaged_and_missing_passes_are_parsed_again_and_replaced(options, cached, tmp_path, caplog):
    cache = shutil.copytree(cached / "cache", tmp_path / "cache")
    files = pass_files(cache)
    content = bytearray(files[1].read_bytes())
    content[len(content) // 2] ^= 1
    files[1].write_bytes(content)
    files[3].unlink()
    files[5].write_bytes(files[5].read_bytes()[:-100])  # this one begins within the compressed file
    train_here(**options, cache_dir=cache, output=tmp_path / "out")
    assert caplog.text.count("this cached pass is damaged") == 1
    assert_same_model(tmp_path / "out", cached / "out", tolerance=0)
    assert dumped(tmp_path / "out/dump/train") == dumped(cached / "out/dump/train")
    assert parsed_bytes(train_here(**options, cache_dir=cache, output=tmp_path / "again")) == 0


def test_a_changed_file_is_read_again_although_its_size_and_time_are_the_same(tmp_path):
    data = tmp_path / "data"
    data.mkdir()
    lines = [f"0,{'x' * 100}{i}\n" for i in range(20_000)]  # so long that a fingerprint cannot cover all of it
    (data / "clicks.csv").write_text("label,item\n" + "".join(lines))
    job = {"train": data, "sparse": "item", "model": "lr", "batch_size": 5000, "cache_dir": data, "overwrite": True}
    assert train_here(**job, output=tmp_path / "out")["train"]["clicks"] == 0
    assert parsed_bytes(train_here(**job, output=tmp_path / "out")) == 0

    before = os.stat(data / "clicks.csv")
    lines[900] = "1" + lines[900][1:]
    (data / "clicks.csv").write_text("label,item\n" + "".join(lines))
    os.utime(data / "clicks.csv", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert train_here(**job, output=tmp_path / "out")["train"]["clicks"] == 1
    assert len(pass_files(data)) == 1


def test_a_file_that_changes_between_epochs_is_read_again(options, tmp_path):
    job = with_own_data(options, tmp_path / "data") | {"epochs": 2, "prefetch": False, "device": "cpu"}
    gate = tmp_path / "gate"
    with started("train", **job, config=pausing_config(gate, step=30), output=tmp_path / "out") as process:
        wait_for_pause(process, gate)
        part = tmp_path / "data/part-0"
        part.write_text(part.read_text().replace("1 id0 1 ", "1 idX 1 "))
        gate.unlink()
        assert process.wait(120) == 0, process.stderr.read()
    assert "id0" in dumped(tmp_path / "out/dump/train/epoch-1")
    assert "idX" in dumped(tmp_path / "out/dump/train/epoch-2")


def test_a_job_gives_the_warnings_of_the_files_however_much_of_them_is_cached(tmp_path, caplog):
    lines = [f"{i % 2} {i % 5 + 1}:1\n" for i in range(3000)]
    lines[50] = "1 1:x\n"
    lines[60] = "1 6:1\n"  # that slot is empty in all later passes
    (tmp_path / "data").write_bytes(gzip.compress("".join(lines).encode()))
    job = {"train": tmp_path / "data", "format": "libsvm", "model": "lr", "max_bad_lines": 1, "pass_size": 512}

    def warnings():
        caplog.clear()
        summary = train_here(**job, cache_dir=tmp_path / "cache", output=tmp_path / "out", overwrite=True)
        assert summary["train"]["bad_lines"] == 1
        return caplog.messages

    from_files = warnings()
    assert sum("data:51: " in message for message in from_files) == 1
    assert warnings() == from_files
    for path in pass_files(tmp_path / "cache")[1::2]:
        path.unlink()
    assert warnings() == from_files
    assert warnings() == from_files


def test_a_pipe_command_runs_in_every_epoch(options, tmp_path, caplog):
    feed = tmp_path / "feed"
    with open(options["data_feed"]) as original:
        feed.write_text(f'pipe_command: "tr a a"\n{original.read()}')
    job = options | {"data_feed": feed, "allow_pipe_command": True, "cache_dir": tmp_path / "cache"}
    one = train_here(**job, output=tmp_path / "one")
    two = train_here(**job, epochs=2, output=tmp_path / "two")
    assert parsed_bytes(two) == 2 * parsed_bytes(one) > 0
    assert pass_files(tmp_path / "cache") == [] and "pipe_command is not cached" in caplog.text


def test_data_in_the_cache_directory_is_still_read_by_any_name_and_may_shrink(tmp_path, monkeypatch):
    for day in ("day1", "day2"):
        (tmp_path / f"logs/{day}").mkdir(parents=True)
        (tmp_path / f"logs/{day}/clicks.csv").write_text("label,item\n" + "1,a\n0,b\n" * 100)
    cache = tmp_path / "logs/day1"
    job = {"model": "lr", "batch_size": 50, "pass_size": 100, "cache_dir": cache, "output": "out", "overwrite": True}
    monkeypatch.chdir(tmp_path)
    assert train_here(**job, train="logs")["train"]["samples"] == 400
    again = train_here(**job, train=tmp_path / "logs")
    assert (again["train"]["samples"], parsed_bytes(again), len(pass_files(cache))) == (400, 0, 4)

    (tmp_path / "logs/day2/clicks.csv").write_text("label,item\n")
    assert train_here(**job, train="logs")["train"]["samples"] == 200
    assert len(pass_files(cache)) == 2


@pytest.mark.slow
def test_workers_use_only_passes_that_they_read_together(options, tmp_path):
    """With other readers, the workers' shares differ. A mix of two readings would repeat and lose samples."""
    job = options | {"workers": 2, "batch_size": 20, "pass_size": 300, "epochs": 2}
    train(**job, readers=1, cache_dir=tmp_path / "cache", output=tmp_path / "first")
    train(**job | {"epochs": 1}, readers=2, cache_dir=tmp_path / "other", output=tmp_path / "second")
    shutil.copy(pass_files(tmp_path / "other")[1], pass_files(tmp_path / "cache")[1])
    summary = train(**job, readers=1, cache_dir=tmp_path / "cache", output=tmp_path / "mixed")
    assert parsed_bytes(summary) > 0
    assert_same_model(tmp_path / "mixed", tmp_path / "first", tolerance=0)
    assert dumped(tmp_path / "mixed/dump/train/epoch-2") == dumped(tmp_path / "first/dump/train/epoch-2")
    assert len(dumped(tmp_path / "mixed/dump/train/epoch-1")) == SAMPLES


def test_a_cache_directory_that_cannot_be_made_costs_one_warning(options, cached, tmp_path, caplog):
    (tmp_path / "file").touch()
    train_here(**options, cache_dir=tmp_path / "file/cache", output=tmp_path / "out")
    assert caplog.text.count("cannot keep parsed data there (Not a directory)") == 1
    assert_same_model(tmp_path / "out", cached / "out", tolerance=0)


def test_the_cache_stops_before_a_disk_is_full(tmp_path, fleet_desc):
    log = write_log(tmp_path / "log", [200])
    data = tmp_path / "log/data/part-0"
    data.write_bytes(data.read_bytes() * 200)  # parsed, it is about 3 MB
    disk = tmp_path / "disk"
    disk.mkdir()  # it gets 2.5 MB more than the cache must spare
    job = log.options | {"fleet_desc": fleet_desc, "model": "lr", "pass_size": 2048, "device": "cpu"}
    script = f'mount -t tmpfs -o size={(1 << 20) + 2500}k none {disk} && "$@" && cp {disk}/out/summary.json {tmp_path}'
    arguments = command("train", **job, cache_dir=disk / "cache", output=disk / "out")
    done = subprocess.run(
        [*isolated("mount"), "sh", "-c", script, "sh", *arguments], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0 and done.stderr.count("would leave too little free space") == 1, done.stderr
    assert summary_of(tmp_path)["train"]["samples"] == 40_000


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"parsed_memory": "much"}, '--parsed-memory is "much"; write a size'),
        ({"resident_memory": "-1G"}, '--resident-memory is "-1G"; write a size'),
        ({"cache": False, "cache_dir": "kept"}, "--no-cache does not go with --cache-dir"),
        ({"cache_dir": "s3://bucket/kept"}, "it must be a local directory"),
    ],
)
def test_wrong_options_are_refused(settings, message):
    with pytest.raises(psgpu.InputError, match=message):
        psgpu.JobConfig(train="data", output="out", **settings)
