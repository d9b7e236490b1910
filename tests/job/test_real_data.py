"""Jobs on public click logs and on Paddle's own files."""

import gzip

import pytest
from sklearn.metrics import log_loss, roc_auc_score

from tests.making import paddle_lines
from tests.running import dumped, run, saved_lines, train, train_here


def counts_and_lengths(output):
    """Return each row's slot, show and click, and its length, which tells whether it has embedx."""
    return {key: (line[:3], len(line)) for key, line in saved_lines(output).items()}


@pytest.mark.slow
def test_criteo_reaches_the_reference_quality_on_any_layout(shared, tmp_path):
    options = {
        "fleet_desc": shared / "descriptors/custom_trainer_ps_table_config.prototxt",
        "train": shared / "data/criteo/train",
        "eval": shared / "data/criteo/eval",
        "shuffle": False,
    }
    one = train(**options, dump_fields="label,prediction", output=tmp_path / "one")
    assert (one["train"]["samples"], one["eval"]["samples"]) == (110_000, 27_139)
    assert one["eval"]["auc"] >= 0.756 and one["eval"]["logloss"] <= 0.486
    rows = dumped(tmp_path / "one/dump/eval").values()
    labels = [float(row["label"]) for row in rows]
    predictions = [float(row["prediction"]) for row in rows]
    assert one["eval"]["auc"] == pytest.approx(roc_auc_score(labels, predictions), abs=1e-5)
    assert one["eval"]["logloss"] == pytest.approx(log_loss(labels, predictions), abs=1e-5)
    assert not any(b"PLACEHOLDER" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())

    two = train(**options, workers=2, shards=3, output=tmp_path / "two")
    assert two["eval"]["auc"] == pytest.approx(one["eval"]["auc"], abs=3e-4)
    assert counts_and_lengths(tmp_path / "one") == counts_and_lengths(tmp_path / "two")


@pytest.mark.slow
def test_admission_halves_criteos_keys_at_no_cost_in_auc(shared, tmp_path):
    options = {"train": shared / "data/criteo/train", "eval": shared / "data/criteo/eval", "checkpoint": False}
    plain = train_here(**options, output=tmp_path / "plain")
    admitting = train_here(**options, admit_after=3, output=tmp_path / "admitting")
    assert admitting["tables"]["0"]["keys"] <= 0.55 * plain["tables"]["0"]["keys"]
    assert admitting["eval"]["auc"] >= plain["eval"]["auc"] - 0.001


def test_paddles_job_gives_paddles_keys_and_counts(shared, tmp_path):
    job = shared / "paddle-golden/ctr_job"
    data = {"train": job / "input.txt", "data_feed": job / "data_feed_desc.prototxt", "parse_ins_id": True}
    train_here(**data, fleet_desc=job / "server.prototxt", hidden=8, output=tmp_path)
    saved = [line for path in job.glob("model_mode0/000/*") for line in gzip.decompress(path.read_bytes()).splitlines()]
    expected = {key: line[1:3] for key, line in paddle_lines(saved).items()}
    assert len(expected) == 303 and {key: line[1:3] for key, line in saved_lines(tmp_path).items()} == expected


def test_a_feed_with_no_used_slot_uses_all_and_says_so(shared, fleet_desc, tmp_path):
    stem = f"{shared}/data/paddle/multislot_fleet_demo_"
    done = run(
        "train", fleet_desc=fleet_desc, train=f"{stem}part*", data_feed=f"{stem}data_feed.prototxt", output=tmp_path
    )
    assert "all 102 are used" in done.stderr and "sparse features 100" in done.stderr
    assert "100 samples" in done.stdout and "actual_ctr 0.4600" in done.stdout
