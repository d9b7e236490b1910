"""Whole jobs with --watch. Their shows are compared with a count of the lines."""

import gzip
import io
import json
import os
import random
import shutil
import signal
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss, roc_auc_score

import psgpu
from psgpu.checkpoint.manifest import ROOT_SCOPE, complete_numbers, open_checkpoint
from psgpu.job import first_files, launch
from psgpu.system.storage import locate
from psgpu.worker import watch_loop
from tests.checkpoint.test_records import edit_manifest
from tests.faulty_s3 import faulty_s3
from tests.gpus import train_on_gpus
from tests.job.watching import HEADER, Site, click_rows, shows_in, time_of_day
from tests.making import write_log
from tests.running import (
    SMOOTH_SGD,
    address_of,
    assert_same_model,
    children_of,
    command,
    in_background,
    in_network,
    is_running,
    published,
    saved_history,
    saved_lines,
    serving,
    started,
    train_here,
    wait_until,
)

STOPPING = f"{Path(__file__).with_name('stopping_models.py')}:Stateful"
DAY = 86_400


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


def kinds_published(site):
    numbers = complete_numbers(locate(site.models))
    return {number: open_checkpoint(site.models / f"{number:06d}").manifest.kind for number in numbers}


def published_shows(site):
    return {key: row[0] for key, row in published(site.models).items()}


def fall_back_to_first_checkpoint(site):
    """Leave the output as a crash would have, just before the stop."""
    for directory in sorted((site.output / "checkpoint").iterdir())[1:]:
        shutil.rmtree(directory)


def test_files_are_trained_as_they_come_and_bad_ones_not_at_all(site, caplog):
    good = []
    broken = "x,u1,i1,0.5\n"

    def script():
        site.wait(lambda: "waiting to start: no file with samples" in caplog.text)
        site.put("0-empty", b"")
        site.put("0-header", [])
        good.extend(site.put("m", click_rows(450, seed=1)))
        site.wait_for("m")
        site.put("bad-early", [broken, *click_rows(30, seed=2)])
        site.put("bad-late", [*click_rows(5000, seed=3), broken])
        site.put("cut.gz", gzip.compress("".join([HEADER, *click_rows(5000, seed=4)]).encode())[:-200])
        site.put("no-item", b"clicked,user,price\n1,u1,0.5\n")
        site.put("noise", random.Random(0).randbytes(3000))
        site.put("upload.csv.tmp", click_rows(10, seed=5))
        rows = click_rows(100, seed=6)
        site.put("a-late.parquet", pd.read_csv(io.StringIO("".join([HEADER, *rows]))).to_parquet(), modified=1000)
        good.extend(rows)
        site.wait_for("bad-early", "bad-late", "cut.gz", "no-item", "noise", "a-late.parquet")
        good.extend(site.put("bad-early", click_rows(30, seed=2)))  # mended
        site.wait(lambda: "bad-early" in site.trained_files() and len(kinds_published(site)) == 5)

    summary = site.run(script, **site.publishing)
    assert site.saved_shows() == shows_in(good) == published_shows(site)
    assert summary["watch"] == {"files": 3, "samples": 580, "passes": 5, "days": 0}
    assert list(kinds_published(site).values()) == ["base", "delta", "delta", "delta", "delta"]
    reasons = site.reasons()
    assert reasons.keys() == {"0-empty", "0-header", "bad-early", "bad-late", "cut.gz", "no-item", "noise"}
    assert "no samples" in reasons["0-empty"] and "no samples" in reasons["0-header"]
    assert "bad-late:5002: " in reasons["bad-late"] and "truncated" in reasons["cut.gz"]
    assert 'no column "item"' in reasons["no-item"]
    assert all(f"not trained: {reason}" in caplog.text for reason in reasons.values())


def test_a_trained_file_may_grow_move_or_be_rewritten_and_no_sample_counts_twice(site):
    first, more = click_rows(300, seed=1), click_rows(250, seed=2)
    site.put("log", first)
    others = [site.put(name, click_rows(60, seed)) for seed, name in enumerate(["moved", "rewritten", "touched"], 3)]

    def script():
        site.wait_for("log", "moved", "rewritten", "touched")
        (site.data / "moved").rename(site.data / "moved.done")
        (site.data / "touched").touch()
        (site.data / "latest").symlink_to("touched")
        site.put("rewritten", others[1][1:])
        with open(site.data / "log", "a") as log:
            print(more[0][:3], end="", file=log, flush=True)  # the writer rests in the middle of a line
            site.wait(lambda: {"log", "rewritten"} <= site.reasons().keys())
            print(more[0][3:], *more[1:], sep="", end="", file=log)
        site.wait(lambda: site.events("pass")[-1]["trained"] >= 730)

    site.run(script)
    assert site.saved_shows() == shows_in([*first, *more, *others[0], *others[1], *others[2]])
    assert "rewritten after 60 of its samples were trained" in site.reasons()["rewritten"]
    assert "its first 300 samples were trained before" in site.reasons()["log"]
    ledger = open_checkpoint(site.output).manifest.progress.ledger
    assert {Path(file.path).name for file in ledger.files} == {"log", "moved.done", "rewritten", "touched"}


def test_a_resume_repeats_the_order_and_publishes_no_older_model(site, tmp_path):
    site.put("m", click_rows(100, seed=0))
    options = site.publishing | {"dropout": 0.3, "negative_rate": 0.5, "keep_checkpoints": 9}

    def arrive_against_the_order_of_names():
        site.wait_for("m")
        for seed, name in enumerate("zyx", 1):
            site.put(name, click_rows(100, seed))
            site.wait_for(name)
        site.wait(lambda: len(kinds_published(site)) == 4)

    site.run(arrive_against_the_order_of_names, **options)
    shutil.copytree(site.output, tmp_path / "whole")
    rows = published(site.models)
    fall_back_to_first_checkpoint(site)
    site.run(lambda: site.wait(lambda: 5 in kinds_published(site)), **options)
    assert site.trained_files() == ["m", "z", "y", "x"]
    assert saved_lines(site.output) == saved_lines(tmp_path / "whole")
    assert open_checkpoint(site.output).read(ROOT_SCOPE) == open_checkpoint(tmp_path / "whole").read(ROOT_SCOPE)
    assert kinds_published(site) == {1: "base", 2: "delta", 3: "delta", 4: "delta", 5: "base"}
    assert published(site.models) == rows


@pytest.mark.parametrize("growth", [0, 100], ids=["unchanged", "grown"])
@pytest.mark.parametrize("sizes", [[800], [200, 600]], ids=["in the checkpoint's file", "in a later one"])
def test_a_resume_publishes_no_older_model_within_a_file_of_several_passes(site, sizes, growth):
    for seed, size in enumerate(sizes):
        last = site.put(f"part-{seed}", click_rows(size, seed))
    options = site.publishing | {"keep_checkpoints": 9}
    site.run(lambda: site.wait(lambda: 4 in kinds_published(site)), **options)
    shows = published_shows(site)
    fall_back_to_first_checkpoint(site)
    kinds = {1: "base", 2: "delta", 3: "delta", 4: "delta", 5: "base"}
    if growth:
        more = click_rows(growth, seed=9)
        site.put(f"part-{seed}", [*last, *more])
        shows = dict(Counter(shows) + Counter(shows_in(more)))
        options["settle_seconds"] = 0.5
        kinds[6] = "delta"
    site.run(lambda: site.wait(lambda: 5 in kinds_published(site) and published_shows(site) == shows), **options)
    assert kinds_published(site) == kinds
    shutil.copytree(site.models / "000005", site.models.with_name("base") / "000005")
    assert sum(row[0] for row in published(site.models.with_name("base")).values()) == 2 * sum(sizes)


def test_files_that_vanish_or_change_between_a_crash_and_the_resume(site):
    kept = site.put("a", click_rows(100, seed=0))
    site.put("b", click_rows(100, seed=1))
    site.put("c", click_rows(100, seed=2))
    site.run(lambda: site.wait_for("c"), keep_checkpoints=9)
    fall_back_to_first_checkpoint(site)
    (site.data / "a").unlink()
    (site.data / "b").unlink()
    changed = site.put("c", click_rows(70, seed=3))
    site.run(lambda: site.wait(lambda: site.trained_files() == ["a", "c"]))
    assert site.saved_shows() == shows_in(kept + changed)
    assert list(site.reasons()) == ["b"] and "the model lacks its samples" in site.reasons()["b"]


@pytest.mark.parametrize("fate", ["stays", "grows", "goes"])
def test_a_stop_within_a_pass(site, tmp_path, fate, caplog):
    orders = tmp_path / "orders"
    options = SMOOTH_SGD | {"model": STOPPING, "model_arg": {"orders": str(orders)}, "hidden": None, "batch_size": 2}
    rows = site.put("a", click_rows(380, seed=0))
    after = site.put("b", click_rows(20, seed=1))
    if fate == "stays":
        site.run(lambda: site.wait_for("b"), **options)
        site.output.rename(tmp_path / "whole")
    orders.write_text(
        json.dumps({"launcher": os.getpid(), "signal_at": 163, "slow_from": 163, "seconds": 0.15, "signals": 1})
    )
    site.run(lambda: site.wait(lambda: not orders.exists()), **options)
    progress = open_checkpoint(site.output).manifest.progress
    assert progress.passes == 1 and progress.steps > 0

    if fate == "grows":
        rows = site.put("a", rows + click_rows(10, seed=2))
    if fate == "goes":
        (site.data / "a").unlink()
        rows = rows[:200]
    site.run(lambda: site.wait_for("b"), **options)
    assert site.saved_shows() == shows_in(rows + after)
    assert ("the rows lose" in caplog.text) == (fate != "stays")
    if fate == "stays":
        assert_same_model(site.output, tmp_path / "whole", tolerance=0)


def test_a_day_ends_once_on_time_and_so_do_those_that_the_trainer_missed(site):
    """The day of key "once" is the first, so its show is halved once for each end of a day."""
    options = {"show_click_decay_rate": 0.5, "delete_threshold": 0, "base_threshold": 0, "publish": site.models}
    (key,) = psgpu.hash_keys("user", ["once"]).tolist()
    site.put("a", ["1,once,i1,0.5\n", *click_rows(50, seed=0)])
    site.run(lambda: site.wait_for("a"))
    assert site.saved_shows()[key] == 1

    midnight = time.time() + 2  # a job that starts later than this makes up for it
    options["end_of_day_at"] = time_of_day(midnight)
    site.run(lambda: site.wait(lambda: kinds_published(site)), **options)
    assert open_checkpoint(site.models).manifest.created >= midnight
    assert site.saved_shows()[key] == 0.5

    def go_back_five_days(manifest):
        manifest["state"]["ledger"]["day_began"] = midnight - 5 * DAY + 1

    edit_manifest(Path(str(open_checkpoint(site.output).directory)), go_back_five_days)
    for name, days_ago in (("z", 4.5), ("y", 1.6), ("x", 1.5)):  # on the other days nothing came
        site.put(name, click_rows(50, seed=ord(name)), modified=midnight - days_ago * DAY)
    summary = site.run(lambda: site.wait(lambda: len(kinds_published(site)) == 3), **options)
    assert site.trained_files() == ["a", "z", "x", "y"]
    assert summary["watch"]["days"] == 3 and site.saved_shows()[key] == 0.125
    assert saved_history(site.output)[key][1] == 3  # unseen_days

    site.put("today", click_rows(50, seed=1))
    assert site.run(lambda: site.wait_for("today"), **options)["watch"]["days"] == 3


def test_rolling_metrics_are_of_predictions_from_before_the_update(site, tmp_path):
    """With one step for each file, the model that was published before a file has made its predictions."""
    files = [site.put(f"part-{number}", click_rows(400, seed=number)) for number in range(4)]
    options = site.publishing | {"batch_size": 400, "pass_size": 400, "base_every": 1, "metrics_window": 800}
    site.run(lambda: site.wait(lambda: len(kinds_published(site)) == 4), **options, dense_lr=0.05, sparse_lr=0.5)
    frames = [pd.read_csv(io.StringIO("".join([HEADER, *rows]))) for rows in files]
    predictions = np.concatenate([psgpu.load(site.models / f"{n:06d}").predict(frames[n]) for n in (2, 3)])
    labels = pd.concat(frames[2:]).clicked
    last = site.events("pass")[-1]
    assert (last["samples"], last["rolling"]["samples"]) == (400, 800)
    assert last["logloss"] == pytest.approx(log_loss(labels[400:], predictions[400:]), abs=1e-3)
    assert last["rolling"]["logloss"] == pytest.approx(log_loss(labels, predictions), abs=1e-3)
    assert last["rolling"]["auc"] == pytest.approx(roc_auc_score(labels, predictions), abs=5e-3)


@pytest.mark.slow
def test_old_publications_go_while_a_replica_follows(site):
    options = site.publishing | {"base_every": 3, "keep_bases": 1, "timeout": 4}
    rows = site.put("0", click_rows(50, seed=0))

    def script():
        site.wait(lambda: kinds_published(site))
        with started("serve", follow=site.models, listen="127.0.0.1:0") as replica:
            address = address_of(replica)
            for number in range(1, 7):
                rows.extend(site.put(str(number), click_rows(50, seed=number)))
            site.wait(lambda: complete_numbers(locate(site.models)) == [6, 7])
            keys, shows = map(list, zip(*shows_in(rows).items(), strict=True))
            with psgpu.Client(address) as client:
                site.wait(lambda: client.pull(np.array(keys, np.uint64), counts=True)[:, 0].tolist() == shows)
            replica.terminate()
            assert "warning" not in replica.communicate()[1]

    site.run(script, **options)
    assert kinds_published(site) == {6: "base", 7: "delta"}


def test_a_failed_publication_is_made_up_for_without_a_new_file(site, monkeypatch, caplog):
    monkeypatch.setattr(watch_loop, "_RETRY_SECONDS", 0.2)
    rows = site.put("a", click_rows(50, seed=0))
    obstacle = site.models / "000002/notes"

    def script():
        site.wait(lambda: kinds_published(site))
        obstacle.parent.mkdir()
        obstacle.touch()
        rows.extend(site.put("b", click_rows(50, seed=1)))
        site.wait(lambda: "a publication has failed" in caplog.text)
        obstacle.unlink()
        site.wait(lambda: 2 in kinds_published(site))

    site.run(script, **site.publishing)
    assert published_shows(site) == shows_in(rows)


def test_the_interval_holds_publications_back_and_a_resume_publishes_what_was_left(site):
    rows = [row for seed in range(3) for row in site.put(str(seed), click_rows(50, seed))]
    options = site.publishing | {"publish_interval": 1000}
    site.run(lambda: site.wait_for("2"), **options)
    assert published_shows(site) == shows_in(rows[:50])
    site.run(lambda: site.wait(lambda: 2 in kinds_published(site)), **options)
    assert kinds_published(site) == {1: "base", 2: "delta"} and published_shows(site) == shows_in(rows)


def test_a_first_base_without_keys_is_held_back_and_starts_no_interval(site, caplog):
    site.put("a", [f"0,u{number},i{number},0.5\n" for number in range(3)])

    def script():
        site.wait(lambda: "--base-threshold lowers" in caplog.text)
        site.put("b", click_rows(200, seed=0))
        site.wait(lambda: kinds_published(site))

    site.run(script, publish=site.models, publish_interval=600)
    assert kinds_published(site) == {1: "base"} and published_shows(site)
    assert "ends without a publication" not in caplog.text


def test_a_job_that_starts_from_another_publishes_after_its_first_pass(site, tmp_path):
    rows = site.put("a", click_rows(50, seed=0))
    train_here(**site.options | {"watch": False, "settle_seconds": 2, "output": tmp_path / "old"})
    site.put("0-empty", b"")
    options = site.publishing | {"init_from": tmp_path / "old", "publish_interval": 600}
    site.run(lambda: site.wait(lambda: kinds_published(site)), **options)
    assert published_shows(site) == shows_in(2 * rows)


@pytest.mark.parametrize(("kinds", "options"), [("cpc", {}), ("pcp", {}), ("cpc", {"format": "csv", "delimiter": ","})])
def test_a_job_resumes_with_any_kind_of_table(site, kinds, options):
    rows = []
    for seed, kind in enumerate(kinds):
        own = click_rows(50, seed)
        rows += own
        site.put(str(seed), own if kind == "c" else pd.read_csv(io.StringIO("".join([HEADER, *own]))).to_parquet())
        site.run(lambda: site.wait_for(str(seed)), **options)  # noqa: B023
        (site.data / str(seed)).unlink()
    assert site.saved_shows() == shows_in(rows)


@pytest.mark.parametrize(("module", "function"), [(first_files, "inspect_data"), (launch, "probe")])
def test_a_file_may_grow_while_the_job_starts(site, monkeypatch, module, function):
    rows = site.put("a", click_rows(50, seed=0))
    original = getattr(module, function)

    def grow_first(*arguments):
        if len(rows) == 50:
            rows.extend(click_rows(1, seed=1))
            site.put("a", rows)
        return original(*arguments)

    monkeypatch.setattr(module, function, grow_first)
    site.run(lambda: site.wait_for("a"))
    assert len(rows) == 51 and site.saved_shows() == shows_in(rows)


def test_a_step_that_is_not_finite_names_its_file(site):
    site.put("poison", click_rows(400, seed=0))
    with pytest.raises(psgpu.JobError, match=r"data/poison: .* became NaN or Inf"):
        train_here(**site.options | site.publishing, dense_optimizer="sgd", dense_lr=1e38)
    assert not kinds_published(site)


def test_lines_with_a_feed_and_a_limit_of_bad_lines_for_each_file(site, tmp_path):
    log = write_log(tmp_path / "log", [300, 200, 100], compress=[1])
    for part in (log.directory / "data").iterdir():
        site.put(part.name, part.read_bytes() + (b"" if part.name == "part-1" else b"1 broken\n"))
    site.put("table", pd.DataFrame({"label": [1]}).to_parquet())
    site.put("worse", (log.directory / "data/part-2").read_bytes() + 2 * b"1 broken\n")
    options = log.options | {"train": site.data, "label": None, "sparse": None, "dense": None, "max_bad_lines": 1}
    site.run(lambda: site.wait_for("worse"), **options)
    assert sum(site.saved_shows().values()) == sum(len(bag) for sample in log.bags for bag in sample)
    assert "the job reads multislot lines" in site.reasons()["table"]
    assert "--max-bad-lines is 1" in site.reasons()["worse"]


def test_a_new_job_whose_only_file_cannot_be_read_is_refused(site):
    site.put("a", b"click,user,item,price\n1,u,i,0\n")
    with pytest.raises(psgpu.InputError, match="clicked"):
        train_here(**site.options)
    (site.data / "a").unlink()
    with pytest.raises(psgpu.InputError, match="no file with samples"):
        train_here(**site.options, dry_run=True)


def test_a_resumed_job_without_a_readable_file_waits_unless_its_options_are_wrong(site, caplog):
    rows = site.put("a", click_rows(50, seed=0))
    site.run(lambda: site.wait_for("a"))
    with pytest.raises(psgpu.InputError, match="clickd"):
        train_here(**site.options | {"label": "clickd"})
    (site.data / "a").unlink()
    site.put("b", b"1 2:3 4:5\n")

    def script():
        site.wait(lambda: "waiting to start, as no file can be read" in caplog.text)
        rows.extend(site.put(os.fsdecode(b"c\xff"), click_rows(1, seed=1)))
        site.wait(lambda: len(site.trained_files()) == 2)

    site.run(script)
    assert site.saved_shows() == shows_in(rows)


def test_a_job_keeps_to_watching_or_not_watching(site):
    site.put("a", click_rows(50, seed=0))
    site.run(lambda: site.wait_for("a"))
    manifest = Path(str(open_checkpoint(site.output).directory)) / "manifest.json"
    assert json.loads(manifest.read_text())["version"] == 4
    plain = site.options | {"watch": False, "settle_seconds": 2}
    with pytest.raises(psgpu.InputError, match=r"has --watch\. --init-from starts"):
        train_here(**plain)
    train_here(**plain | {"output": site.models}, init_from=site.output)
    with pytest.raises(psgpu.InputError, match="has no --watch"):
        train_here(**site.options | {"output": site.models})

    edit_manifest(manifest.parent, lambda content: content["state"].pop("ledger"))
    with pytest.raises(psgpu.InputError, match="damaged: its job has --watch, and no ledger"):
        open_checkpoint(site.output)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 2}, "--watch does not go with --epochs"),
        ({"eval": "e"}, "--watch does not go with --eval"),
        ({"eval_fraction": 0.1}, "--watch does not go with --eval-fraction"),
        ({"group": "user"}, "--watch does not go with --group"),
        ({"end_of_day": True}, "Give --end-of-day-at"),
        ({"checkpoint": False}, "--watch does not go with --no-checkpoint"),
        ({"dump_fields": "label"}, "--watch does not go with --dump-fields"),
        ({"cache_dir": "c"}, "--watch does not go with --cache-dir"),
        ({"publish": "p"}, "--publish has no effect without --publish-interval"),
        ({"keep_bases": 1}, "--keep-bases has no effect without --publish"),
        ({"end_of_day_at": "25:00"}, "write a time such as 04:00"),
        ({"watch": False, "publish": "p", "publish_interval": 1}, "--publish-interval has no effect without --watch"),
    ],
)
def test_options_that_make_no_sense_are_refused_by_name(options, message):
    with pytest.raises(psgpu.InputError, match=message):
        psgpu.JobConfig(**{"train": "t", "output": "o", "watch": True} | options)


@pytest.mark.slow
def test_a_gpu_watches(site):
    rows = site.put("a", click_rows(70, seed=0))
    site.put("b", [*click_rows(300, seed=1), "x,u1,i1,0.5\n"])
    rows += site.put("c", click_rows(30, seed=2))
    site.run(lambda: site.wait_for("c"), train_on_gpus, device="cuda", cuda_graph=True)
    assert site.saved_shows() == shows_in(rows)
    assert [event["samples"] for event in site.events("pass")] == [70, 30]


@pytest.mark.slow
def test_a_pipeline_watches_a_directory_that_it_also_writes_to(site):
    rows = site.put("a", click_rows(450, seed=0))

    def script():
        wait_until(site.trained_files)
        rows.extend(site.put("b", click_rows(100, seed=1)))
        site.wait_for("b")

    options = site.publishing | {"publish": site.data / "models", "tensorboard": site.data / "curves"}
    site.run(script, **options, workers=1, pipeline_stages=2, hidden="4,4", max_keys=10_000)
    assert site.saved_shows() == shows_in(rows) and not site.reasons()


@pytest.mark.slow
def test_data_output_and_publications_in_an_object_store(site, monkeypatch):
    first, second = click_rows(450, seed=0), click_rows(30, seed=1)
    with faulty_s3(monkeypatch) as store:
        data, output, models = (store.root / name for name in ("data", "out", "models"))
        store.objects["data/a"] = "".join([HEADER, *first]).encode()

        def script():
            wait_until(lambda: complete_numbers(models))
            store.objects["data/b"] = "".join([HEADER, *second]).encode()
            wait_until(lambda: len(complete_numbers(models)) == 4)

        site.run(script, **site.publishing | {"train": str(data), "output": str(output), "publish": str(models)})
        assert {key: line[1] for key, line in saved_lines(output).items()} == shows_in(first + second)


@pytest.mark.slow
def test_two_launchers_under_torchrun_watch_together(site, tmp_path):
    rows = site.put("a", click_rows(450, seed=0))
    python, *job = command("train", **site.options)
    torchrun = in_network(python, "-m", "torch.distributed.run", "--nproc-per-node", 2, *job)
    with (tmp_path / "log").open("w") as log, in_background(torchrun, stderr=log) as launchers:
        wait_until(lambda: site.trained_files() or launchers.poll() is not None)
        rows += site.put("b", click_rows(1, seed=1))
        wait_until(lambda: "b" in site.trained_files() or launchers.poll() is not None)
        launchers.terminate()
        launchers.wait(60)
    assert site.saved_shows() == shows_in(rows), (tmp_path / "log").read_text()


@pytest.mark.slow
def test_workers_on_running_servers_wait_longer_than_the_timeout_and_stop_on_a_signal(site, fleet_desc, tmp_path):
    rows = site.put("a", click_rows(450, seed=0))
    log = tmp_path / "log"
    with serving(2, fleet_desc=fleet_desc, listen="127.0.0.1:0", lease_seconds=2) as servers, log.open("w") as errors:
        options = site.options | site.publishing | {"servers": servers, "fleet_desc": fleet_desc}
        arguments = command("train", **options, workers=2, timeout=10)
        with in_background(arguments, stderr=errors) as job:
            wait_until(lambda: "nothing to train on for 20 s" in log.read_text() or job.poll() is not None)
            site.put("b", [*click_rows(9000, seed=1), "x,u1,i1,0.5\n"])
            rows += site.put("c", click_rows(301, seed=2))
            wait_until(lambda: "c" in site.trained_files() or job.poll() is not None)
            children = children_of(job)
            job.send_signal(signal.SIGINT)
            assert job.wait(30) == 130, log.read_text()
            wait_until(lambda: not any(map(is_running, children)))
        newest = max(kinds_published(site))
        with in_background(arguments, stderr=errors) as job:
            wait_until(lambda: log.read_text().count("not trained: ") == 2 or job.poll() is not None)  # b, after c
            wait_until(lambda: max(kinds_published(site)) > newest or job.poll() is not None)
            job.terminate()
            assert job.wait(30) == 0, log.read_text()
            assert "stopped after 751 samples of 2 files" in job.stdout.read()
    assert site.saved_shows() == shows_in(rows)
    assert [kind for number, kind in kinds_published(site).items() if number > newest] == ["base"]  # no older model
    assert "b:9002: " in site.reasons()["b"] and "Traceback" not in log.read_text()


@pytest.mark.slow
def test_shows_are_exact_after_twenty_kills(site, tmp_path, capsys):
    """Each run gets new files, and dies at a seeded moment after it has begun to train, to save or to publish."""
    rng = random.Random(0)
    options = site.options | site.publishing | {"checkpoint_every": 3, "base_every": 4}
    log = tmp_path / "log"
    rows = []
    passes = 0
    for run in range(20):
        for part in range(2):
            rows += site.put(f"{rng.random()}.csv", click_rows(rng.randint(201, 500), seed=2 * run + part))
        site.put(f"{rng.random()}.bad", [*click_rows(rng.randint(0, 500), seed=100 + run), "x,u1,i1,0.5\n"])
        sign, times = rng.choice([("read as", 1), ("published ", 1), *(("trained ", count) for count in (1, 3, 4, 4))])
        workers = 2 if run % 10 == 4 else 0
        with log.open("w") as errors, in_background(command("train", **options, workers=workers), stderr=errors) as job:
            wait_until(lambda: log.read_text().count(f"\n{sign}") >= times or job.poll() is not None)  # noqa: B023
            time.sleep(rng.uniform(0, 0.4))
            children = children_of(job)
            job.kill()
            assert job.wait() == -signal.SIGKILL, log.read_text()
            wait_until(lambda: not any(map(is_running, children)))  # noqa: B023
        passes += log.read_text().count("\ntrained ")

    last = site.put("last", click_rows(10, seed=999))
    expected = shows_in(rows + last)
    summary = site.run(lambda: site.wait(lambda: published_shows(site) == expected), **options)
    assert site.saved_shows() == expected == published_shows(site)
    assert summary["watch"]["files"] == 41
    last_passes = capsys.readouterr().err.count("\ntrained ")
    assert passes > last_passes and passes + last_passes > summary["watch"]["passes"], "the kills must undo passes"
