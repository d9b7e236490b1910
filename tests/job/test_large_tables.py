"""Jobs whose rows lie on disk, that admit or evict keys, and that save while they train."""

import os
import shutil
import urllib.request
from collections import Counter

import numpy as np
import pytest

import psgpu
from psgpu import InputError
from psgpu.checkpoint.manifest import open_checkpoint
from psgpu.config.server_options import ServerConfig
from psgpu.table.sharding import SPLITMIX_STEP
from psgpu.worker.feed.rows.key_gate import are_admitted
from tests.making import table_text, write_log
from tests.running import (
    SMOOTH_SGD,
    address_of,
    assert_same_model,
    published,
    run,
    saved_lines,
    saved_scope,
    serving,
    started,
    summary_of,
    train,
    train_here,
)

pytestmark = pytest.mark.xdist_group("large tables")

PASS_SIZE = 96


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return write_log(tmp_path_factory.mktemp("log"), [400, 177])


@pytest.fixture(scope="module")
def options(fleet_desc, log):
    return log.options | SMOOTH_SGD | {"fleet_desc": fleet_desc, "batch_size": 32, "pass_size": PASS_SIZE}


def counts_of(output):
    return {key: tuple(line[1:3]) for key, line in saved_lines(output).items()}


def mix(word):
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
    return word ^ word >> 31


def plain_counts(log, admit_after=0, max_keys=0, epochs=1):
    """Each stored key's show and click by the manual's rules, and how many keys were turned away and evicted."""
    stored = {}
    not_admitted = evicted = 0
    starts = [*range(0, len(log.labels), PASS_SIZE)] * epochs
    for number, start in enumerate(starts):
        shows = Counter()
        clicks = Counter()
        for sample in range(start, min(start + PASS_SIZE, len(log.labels))):
            keys = [key for bag in log.bags[sample] for key in bag]
            shows.update(keys)
            clicks.update(keys * log.labels[sample])
        for key in shows:
            draw = mix(mix(key) ^ mix(number * SPLITMIX_STEP % 2**64)) / 2**64
            if key in stored or draw * admit_after < shows[key]:
                stored[key] = tuple(np.add(stored.get(key, (0, 0)), (shows[key], clicks[key])).tolist())
            else:
                not_admitted += 1
        if max_keys and len(stored) > max_keys:

            def rank(key):
                show, click = stored[key]
                return np.float32(0.1) * np.float32(show - click) + np.float32(click), mix(mix(key))

            kept = max_keys if number == len(starts) - 1 else max_keys - max_keys // 20
            for key in sorted(stored, key=rank)[:-kept]:
                del stored[key]
                evicted += 1
    return stored, not_admitted, evicted


def test_a_tiny_cache_gives_the_bits_of_memory(options, tmp_path):
    days = {"epochs": 2, "resident_memory": 0, "checkpoint_every": 1, "publish_every": 2, "end_of_day": True}
    tiny = {"table_dir": tmp_path / "rows", "cache_memory": "1K", "shards": 2}
    for name, place in (("memory", {}), ("disk", tiny)):
        first = tmp_path / name / "1"
        publish = tmp_path / name / "published"
        train_here(**options, **days, **place, publish=publish, output=first)
        train_here(**options, **days, **place, publish=publish, init_from=first, output=tmp_path / name / "2")
    assert_same_model(tmp_path / "disk/2", tmp_path / "memory/2", tolerance=0)
    assert published(tmp_path / "disk/published") == published(tmp_path / "memory/published")
    assert os.listdir(tmp_path / "rows") == []

    expected = published(tmp_path / "memory/published")
    room = {"data_dir": tmp_path / "rows", "cache_memory": "1K"}
    with psgpu.serve(follow=tmp_path / "disk/published", **room) as address, psgpu.Client(address) as client:
        assert client.pull(list(expected), counts=True).tolist() == list(expected.values())


def test_a_pass_of_many_messages_gives_the_bits_of_memory(tmp_path):
    log = write_log(tmp_path, [3000])
    job = log.options | {"model": "lr", "embedding_dim": 4096, "epochs": 2, "resident_memory": 0, "pass_size": 1024}
    train_here(**job, output=tmp_path / "memory")
    train_here(**job, table_dir=tmp_path, cache_memory="1M", output=tmp_path / "disk")
    assert saved_lines(tmp_path / "disk") == saved_lines(tmp_path / "memory")


@pytest.mark.parametrize("rules", [{"admit_after": 3}, {"max_keys": 60}, {"admit_after": 5, "max_keys": 100}], ids=str)
def test_any_layout_keeps_the_keys_that_the_rules_say(options, log, tmp_path, rules):
    expected, not_admitted, evicted = plain_counts(log, **rules, epochs=2)
    options = options | rules | {"epochs": 2, "checkpoint_every": 4, "keep_checkpoints": 9}
    summary = train_here(**options, prefetch=True, output=tmp_path / "one")
    assert counts_of(tmp_path / "one") == expected
    for name, count in (("keys_not_admitted", not_admitted), ("keys_evicted", evicted)):
        assert summary["tables"]["0"].get(name, 0) == count
        assert sum(epoch["train"].get(name, 0) for epoch in summary["epochs"]) == count
    assert (not_admitted > 0, evicted > 0) == ("admit_after" in rules, "max_keys" in rules)

    shutil.copytree(tmp_path / "one", tmp_path / "resumed")
    (tmp_path / "resumed/summary.json").unlink()
    for later in sorted((tmp_path / "resumed/checkpoint").iterdir())[1:]:
        shutil.rmtree(later)
    resumed = train_here(**options, resident_memory=0, resume=True, output=tmp_path / "resumed")
    assert_same_model(tmp_path / "resumed", tmp_path / "one", tolerance=0)
    assert resumed["tables"]["0"] | {"bytes": 0} == summary["tables"]["0"] | {"bytes": 0}

    if len(rules) == 2:
        train(**options, workers=2, shards=3, table_dir=tmp_path, cache_memory="3K", output=tmp_path / "many")
        assert counts_of(tmp_path / "many") == expected
        assert_same_model(tmp_path / "many", tmp_path / "one", tolerance=1e-4)


def test_a_key_is_admitted_with_the_probability_of_its_shows():
    keys = np.arange(100_000, dtype=np.uint64)
    shares = [are_admitted(keys, np.full(len(keys), shows), 4, salt=7).mean() for shows in (0, 1, 2.5, 4, 9)]
    assert shares == pytest.approx([0, 0.25, 0.625, 1, 1], abs=0.005)
    assert shares[3:] == [1, 1]


def test_the_next_day_draws_anew(options, tmp_path):
    job = options | {"admit_after": 50, "pass_size": 1024}
    train_here(**job, output=tmp_path / "1")
    train_here(**job, init_from=tmp_path / "1", output=tmp_path / "2")
    assert saved_lines(tmp_path / "2").keys() > saved_lines(tmp_path / "1").keys()


def test_evictions_reach_a_replica_and_the_servers_metrics(options, log, fleet_desc, tmp_path, caplog):
    rules = {"admit_after": 2, "max_keys": 60}
    expected, not_admitted, evicted = plain_counts(log, **rules)
    publishing = {"publish": tmp_path / "published", "publish_every": 1, "base_threshold": 0, "delta_threshold": 0}
    with started("serve", fleet_desc=fleet_desc, metrics_listen="127.0.0.1:0") as server:
        train_here(**options, **rules, **publishing, servers=address_of(server), output=tmp_path / "out")
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        metrics = opener.open(server.stdout.readline().split()[-1], timeout=10).read().decode()
    assert "the job's thresholds apply, and not the servers': --base-threshold 0, not 1.5;" in caplog.text
    assert f'psgpu_evicted_keys_total{{table="0"}} {evicted}.0' in metrics
    assert f'psgpu_not_admitted_keys_total{{table="0"}} {not_admitted}.0' in metrics
    assert [open_checkpoint(path).manifest.kind for path in (tmp_path / "published").iterdir()].count("base") == 1
    all_keys = np.unique(np.uint64([key for sample in log.bags for bag in sample for key in bag]))
    with serving(2, follow=tmp_path / "published") as replicas, psgpu.Client(replicas) as client:
        assert set(all_keys[client.pull(all_keys, found=True)[1]].tolist()) == expected.keys()


def test_training_goes_on_while_a_checkpoint_is_written(options, fleet_desc, tmp_path):
    job = options | {"checkpoint_every": 4, "keep_checkpoints": 9}
    train_here(**job, output=tmp_path / "plain")
    model = tmp_path / "slow_disk.py"
    model.write_text(SLOW_DISK)
    with serving(2, fleet_desc=fleet_desc) as servers:
        train(**job | {"model": f"{model}:Model"}, servers=servers, output=tmp_path / "slow")
    for number in ("000001", "000002"):
        assert_same_model(tmp_path / "slow/checkpoint" / number, tmp_path / "plain/checkpoint" / number, tolerance=0)
    assert saved_scope(tmp_path / "slow/checkpoint/000001")["clicks"] < saved_scope(tmp_path / "slow")["clicks"]


# Opening a checkpoint's first row file takes until step 19, which is in the third pass after it.
SLOW_DISK = """
import sys, threading
from tests.user_models import Smooth

later_step = threading.Event()

def wait_for_later_step(event, arguments):
    if event == "open" and ".000001.partial/table" in str(arguments[0]):
        assert later_step.wait(60), "the job waits for its checkpoint"

sys.addaudithook(wait_for_later_step)

class Model(Smooth):
    def forward(self, batch):
        self.steps += self.training
        if self.steps >= 19:
            later_step.set()
        return super().forward(batch)
"""


def test_thresholds_are_options_that_a_later_job_inherits(log, tmp_path):
    job = log.options | {"model": "lr", "end_of_day": True}
    thresholds = {"show_click_decay_rate": 0.5, "delete_threshold": 2, "base_threshold": 5, "embedx_threshold": 9}
    train_here(**job, **thresholds, publish=tmp_path / "published", output=tmp_path / "1")
    scores = {key: (0.1 * (show - click) + click) / 2 for key, (show, click) in plain_counts(log)[0].items()}
    assert saved_lines(tmp_path / "1").keys() == {key for key, score in scores.items() if score >= 2}
    assert published(tmp_path / "published").keys() == {key for key, score in scores.items() if score >= 5}

    train_here(**job, init_from=tmp_path / "1", sparse_lr=0.2, delta_keep_days=3, output=tmp_path / "2")
    table = open_checkpoint(tmp_path / "2").descriptor().tables[0]
    assert {name: getattr(table, name) for name in thresholds} == thresholds and table.delta_keep_days == 3
    keys = summary_of(tmp_path / "2")["tables"]["0"]["keys"]
    done = run("table", "shrink", tmp_path / "2", dry_run=True, delete_after_unseen_days=0)
    assert done.stdout == f"table 0: would delete {keys} keys\n"


def test_a_threshold_alone_keeps_the_rest_of_an_inherited_descriptor(log, tmp_path):
    (tmp_path / "fleet").write_text(table_text("adam", dim=3))
    train_here(**log.options, model="lr", fleet_desc=tmp_path / "fleet", output=tmp_path / "1")
    train_here(**log.options, init_from=tmp_path / "1", delete_threshold=0.5, output=tmp_path / "2")
    table = open_checkpoint(tmp_path / "2").descriptor().tables[0]
    assert (table.embedx.name, table.embedx_dim, table.delete_threshold) == ("adam", 3, 0.5)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"table_dir": "rows"}, "--table-dir has no effect without --cache-memory"),
        ({"cache_memory": "1G"}, "--cache-memory has no effect without --table-dir"),
        ({"table_dir": "rows", "cache_memory": "much"}, "write a size such as"),
        ({"table_dir": "s3://rows", "cache_memory": "1G"}, "must be a local directory"),
        ({"table_dir": "rows", "cache_memory": "1G", "servers": "localhost:1"}, "servers that the job starts itself"),
        ({"admit_after": 0}, "at least 1"),
        ({"show_click_decay_rate": 2}, "at most 1"),
    ],
)
def test_wrong_options_of_a_job_are_named(wrong, message):
    with pytest.raises(InputError, match=message):
        psgpu.JobConfig(train="data", output="out", **wrong)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"cache_memory": "1G"}, "--cache-memory needs --data-dir"),
        ({"follow": "models", "data_dir": "rows"}, "With --cache-memory, it takes the rows"),
        ({"follow": "models", "delete_threshold": 1}, "--delete-threshold has no effect"),
    ],
)
def test_wrong_options_of_a_server_are_named(wrong, message):
    with pytest.raises(InputError, match=message):
        ServerConfig(**wrong)


def test_an_ssd_table_class_points_to_the_options_until_they_are_given(log, tmp_path):
    (tmp_path / "fleet").write_text(table_text().replace("table_id: 0", 'table_id: 0 table_class: "SSDSparseTable"'))
    job = log.options | {"fleet_desc": tmp_path / "fleet", "dry_run": True, "output": tmp_path / "out"}
    assert "--cache-memory with --table-dir keeps them on disk" in run("train", **job).stderr
    done = run("train", **job, table_dir=tmp_path, cache_memory="2G", max_keys=5000)
    assert "SSD" not in done.stderr and f"rows in {tmp_path}, 2G of them" in done.stdout and "5,000 keys" in done.stdout
    with started("serve", fleet_desc=tmp_path / "fleet") as server:
        assert "--cache-memory with --data-dir keeps them on disk" in server.stderr.readline()
