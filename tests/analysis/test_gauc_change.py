"""psgpu-dump diff --group."""

import json

import numpy as np
import pytest

from psgpu.analysis.comparison import compare
from psgpu.analysis.gauc_change import GroupAucs, gauc_change
from psgpu.analysis.group_auc import group_aucs
from psgpu.analysis.quality import assess
from psgpu.analysis.scored_rows import ScoredRows
from psgpu.analysis.scores import read_scores
from psgpu.dump.dump_reader import Dump
from tests.analysis.dumps import random_fields, write_dump
from tests.running import refusal, run


def rows_of(fields, rows):
    return {name: values[rows] for name, values in fields.items()}


@pytest.mark.parametrize("moved_users", [0, 200])
def test_each_side_has_the_gauc_of_a_dump_of_the_shared_instances(tmp_path, moved_users):
    rng = np.random.default_rng(1)
    in_a = random_fields(3000)
    in_b = {name: values.copy() for name, values in in_a.items()}
    in_b["prediction"] = (in_a["prediction"] + rng.normal(0, 0.2, 3000)).clip(0, 1).round(2)
    in_b["label"][500:510] ^= 1
    in_b["user"][600 : 600 + moved_users] += 150
    rows_a = np.arange(2800)
    rows_b = rng.permutation(np.arange(500, 3000))
    a = write_dump(tmp_path / "a", rows_a, **rows_of(in_a, rows_a))
    b = write_dump(tmp_path / "b", rows_b, **rows_of(in_b, rows_b))
    found = compare((Dump(a), Dump(b)), "label", "prediction", None, 1e-6, 0, group="user")["gauc"]

    for side, fields in (("a", in_a), ("b", in_b)):
        shared = Dump(write_dump(tmp_path / f"shared-{side}", **rows_of(fields, slice(510, 2800))))
        assert found[side] == assess(read_scores(shared, "label", "prediction", group="user"))["gauc"]
    assert found["change"] == found["b"] - found["a"]
    assert found["interval"][1] < 0  # the noise has done harm


@pytest.mark.parametrize(("groups", "quantile"), [(5, 2.776), (11, 2.228), (121, 1.980)])
def test_the_interval_is_students_over_the_jackknife(groups, quantile):
    rng = np.random.default_rng(0)
    sizes = rng.integers(2, 100, groups)
    a, b = rng.random((2, groups))
    without_each = [np.average(np.delete(b - a, i), weights=np.delete(sizes, i)) for i in range(groups)]
    margin = quantile * np.sqrt((groups - 1) * np.var(without_each))

    keys = np.arange(groups, dtype=np.uint64)
    found = gauc_change(GroupAucs(keys, np.c_[sizes, a]), GroupAucs(keys[::-1], np.c_[sizes, b][::-1]))
    assert np.array(found["interval"]) - found["change"] == pytest.approx([-margin, margin], rel=0.003)


def test_the_interval_covers_the_true_change_where_a_users_samples_move_together():
    rng = np.random.default_rng(0)

    def sampled_change(users):
        groups = np.repeat(np.arange(users, dtype=np.int32), rng.geometric(1 / 30, users) + 5)
        logits = rng.normal(-0.5, 1.2, len(groups))
        labels = np.float64(rng.random(len(groups)) < 1 / (1 + np.exp(-logits)))
        noise_in_b = rng.choice([0.1, 3], users)[groups]  # B serves some users well, and others badly
        sides = []
        for noise in (1, noise_in_b):
            aucs = group_aucs(ScoredRows(labels, logits + noise * rng.normal(size=len(groups))), groups)
            sides.append(GroupAucs(np.arange(len(aucs), dtype=np.uint64), aucs))
        return gauc_change(*sides)

    truth = sampled_change(30_000)["change"]
    intervals = [sampled_change(60)["interval"] for _ in range(1000)]
    assert 0.93 < np.mean([low < truth < high for low, high in intervals]) < 0.97


def test_the_command_gives_gauc_and_says_why_it_has_no_interval(tmp_path):
    labels = [0, 1, 0, 1, 1]
    a = write_dump(tmp_path / "a", label=labels, prediction=[0.1, 0.2, 0.3, 0.4, 0.5], user=[1, 1, 2, 2, 2])
    b = write_dump(tmp_path / "b", label=labels, prediction=[0.2, 0.1, 0.3, 0.4, 0.5], user=[1, 1, 2, 2, 2])
    done = run("dump", "diff", a, b, group="user")
    assert ["gauc", "1", "0.6", "-0.4", "undefined", "undefined"] in [line.split() for line in done.stdout.splitlines()]
    assert "fewer than 5 groups" in done.stderr
    done = run("dump", "diff", a, b, group="label", json=True)
    assert json.loads(done.stdout)["gauc"] is None and "no group has both classes" in done.stderr
    assert "GAUC needs a binary label" in refusal("dump", "diff", a, b, group="user", loss="squared")
