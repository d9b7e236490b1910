"""Sequences and two labels, on a tiered table with limits on its keys, watched, killed, published in int8 and scored.

All are the real commands. The served scores are compared with NumPy's, from the bytes of the publications.
"""

import json
import signal
from pathlib import Path

import numpy as np
import pyarrow.ipc
import pytest
import safetensors.numpy

import psgpu
from tests.job.watching import Site
from tests.running import assert_same_model, saved_lines, started, wait_until
from tests.scoring.shop import scoring

LENGTH = 4  # of the sequence
WIDTH = 9  # embed_w, and embedx
MOST_KEYS = 150
JOB = {
    "label": "clicked,bought",
    "sparse": "user,item,history",
    "lists": "history=|",
    "share": "history=item",
    "sequence": f"history:{LENGTH}",
    "model": f"{Path(__file__).with_name('feature_models.py')}:Flat",
    "hidden": None,
    "dense_lr": 0.02,
    "sparse_optimizer": "torch_sparse_adam",  # beside the rows, it has a count of steps that a resume could lose
    "sparse_lr": 0.05,
    "workers": 2,
    "admit_after": 2,
    "max_keys": MOST_KEYS,
}


def samples(count, seed):
    """Few users and items are common, and many are rare. Some histories are empty, and some too long."""
    rng = np.random.default_rng(seed)

    def items(size):
        return [f"i{item}" for item in (100 * rng.random(size) ** 2).astype(int)]

    return [
        {"user": f"u{int(500 * rng.random() ** 3)}", "item": item, "history": items(rng.integers(7)), "price": price}
        for item, price in zip(items(count), rng.integers(0, 50, count).tolist(), strict=True)
    ]


def log(seed):
    """Three passes. A purchase is known only after a click."""
    lines = ["clicked,bought,user,item,history,price"]
    for sample in samples(600, seed):
        clicked = int(sample["item"][1:]) % 2
        bought = int(sample["price"] < 20) if clicked else ""
        cells = [clicked, bought, sample["user"], sample["item"], "|".join(sample["history"]), sample["price"]]
        lines.append(",".join(map(str, cells)))
    return "\n".join([*lines, ""]).encode()


def wait_for(job, condition):
    wait_until(lambda: condition() or job.poll() is not None)
    assert job.poll() is None, job.communicate()


def stop(job):
    job.send_signal(signal.SIGTERM)
    _, errors = job.communicate(timeout=120)
    assert job.returncode == 0, errors


def publications(site):
    return sorted(site.models.glob("0*"))


def read_publications(site):
    """Return each key's weights, and the dense weights, without psgpu's readers."""
    rows = {}
    for directory in publications(site):
        if json.loads((directory / "manifest.json").read_text())["kind"] == "base":
            rows = {}
        for path in directory.glob("table-0-*-deleted.arrow"):
            for key in pyarrow.ipc.open_stream(path).read_all()["key"].to_pylist():
                rows.pop(key, None)
        for path in directory.glob("table-0-*[0-9].arrow"):
            table = pyarrow.ipc.open_stream(path).read_all()
            assert table["embedx"].type.value_type == pyarrow.int8()
            for row in table.to_pylist():
                embedx = np.array(row["embedx"]) * row["embedx_scale"]
                rows[row["key"]] = np.array([row["embed_w"], *embedx])
    return rows, safetensors.numpy.load_file(directory / "root_scope.safetensors")


def plain_scores(sample, rows, dense):
    """What `Flat` computes. A key without a row has zeros."""

    def weights(slot, value):
        (key,) = psgpu.hash_keys(slot, [value]).tolist()
        return rows.get(key, np.zeros(WIDTH))

    history = [weights("item", item) for item in sample["history"][-LENGTH:]]
    padding = np.zeros(WIDTH * (LENGTH - len(history)))
    pooled = [weights("user", sample["user"]), weights("item", sample["item"])]
    inputs = np.concatenate([*pooled, [np.log1p(sample["price"])], *history, padding, [len(history) / 4]])
    hidden = np.tanh(dense["hidden.0.weight"] @ inputs + dense["hidden.0.bias"])
    logits = dense["head.weight"] @ hidden + dense["head.bias"] + len(history) / 10
    return 1 / (1 + np.exp(-logits))


def served_scores(server, asked):
    arrays = {name: np.array([sample[name] for sample in asked], object) for name in ("user", "item")}
    arrays["price"] = np.array([sample["price"] for sample in asked], np.float32)
    arrays["history"] = np.array([item for sample in asked for item in sample["history"]], object)
    arrays["history.lengths"] = np.array([len(sample["history"]) for sample in asked])
    return server.infer("grpc", arrays).as_numpy("prediction")


@pytest.mark.slow
def test_a_watched_tiered_job_is_killed_and_its_int8_publications_are_scored(tmp_path):
    plain = Site(tmp_path / "plain")  # in memory, never killed, and published in fp32
    site = Site(tmp_path / "all")
    for number in range(3):
        plain.put(f"part-{number}", log(number))
    with started("train", **plain.options | JOB | plain.publishing) as job:
        wait_for(job, lambda: len(publications(plain)) == 9)
        stop(job)
    expected = saved_lines(plain.output)
    counts = json.loads((plain.output / "summary.json").read_text())["tables"]["0"]
    assert counts["keys"] <= MOST_KEYS and counts["keys_evicted"] > 0 and counts["keys_not_admitted"] > 0

    tier = {"table_dir": tmp_path / "rows", "cache_memory": "2K"}
    options = site.options | JOB | tier | site.publishing | {"publish_precision": "int8"}
    with scoring(follow=site.models) as server:
        for number in range(2):
            site.put(f"part-{number}", log(number))
        with started("train", **options) as job:  # the block's end kills it, five passes after its checkpoint
            wait_for(job, lambda: len(publications(site)) == 6 and (site.output / "checkpoint/000001").exists())
        site.put("part-2", log(2))
        with started("train", **options) as job:
            wait_for(job, lambda: len(publications(site)) >= 10)
            stop(job)
        kinds = [json.loads((own / "manifest.json").read_text())["kind"] for own in publications(site)]
        assert kinds == ["base", *5 * ["delta"], "base", *3 * ["delta"]]
        wait_until(lambda: server.metrics()["psgpu_publication"] == len(kinds))
        asked = samples(200, seed=9)
        served = served_scores(server, asked)

    assert_same_model(site.output, plain.output, tolerance=0)
    rows, dense = read_publications(site)
    assert rows.keys() == expected.keys()
    np.testing.assert_allclose(served, [plain_scores(sample, rows, dense) for sample in asked], rtol=0, atol=2e-6)
    assert served.std(axis=0).min() > 0.02

    # A line has the slot, the show, the click, embed_w and its three words of state, and then embedx.
    unrounded = {key: np.array([line[3], *line[7:15]]) for key, line in expected.items()}
    errors = np.abs(served - [plain_scores(sample, unrounded, dense) for sample in asked])
    assert 1e-5 < errors.max() < 0.01
