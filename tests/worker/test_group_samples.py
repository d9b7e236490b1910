"""gauc over several workers and through a checkpoint, against `psgpu-dump` on the same samples."""

from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch

from psgpu.analysis.quality import assess
from psgpu.analysis.scores import read_scores
from psgpu.config.slot import Slot
from psgpu.data.columns import LABEL, choose_columns
from psgpu.data.samples import Samples
from psgpu.dump import lines
from psgpu.dump.dump_reader import Dump
from psgpu.native.ragged import Ragged, offsets_of
from psgpu.schema import Schema, Target
from psgpu.worker.record.chunk import Chunk
from psgpu.worker.record.group_samples import GroupSamples
from tests.threaded_workers import on_workers
from tools.bench.step_rig import value_columns

ROWS = 2000
SCHEMA = Schema(features=(), dense_features=(), targets=(Target(name="click"),), tables=())
SLOTS = [Slot("click", holds_keys=False), Slot("user", holds_keys=True)]
PLAN = SimpleNamespace(
    schema=SCHEMA,
    data=SimpleNamespace(columns=choose_columns(SCHEMA, SLOTS, ins_id=None, group="user")),
    dumped_slots=["user"],
    dump=SimpleNamespace(format="text"),
)


@pytest.mark.parametrize(("workers_before", "workers_after"), [(1, 1), (3, 2)])
def test_any_workers_give_the_gauc_of_the_text_dump(tmp_path, workers_before, workers_after):
    rng = np.random.default_rng(0)
    sizes = rng.integers(0, 4, ROWS, dtype=np.uint16)
    keys = Ragged(rng.integers(0, 30, sizes.sum(), dtype=np.uint64) << np.uint64(59), offsets_of(sizes))
    values = value_columns(rng.random(ROWS) * (rng.random(ROWS) < 0.5), np.empty((ROWS, 0)))
    samples = Samples(values=values, origin=np.arange(ROWS), sizes=sizes[:, None], keys=keys)
    predictions = np.float32(0.9 + 2e-5 * rng.random((ROWS, 1)))  # many become ties at six digits

    def add(kept, rows):
        kept.add(Chunk([samples], [np.append(rows, -1)], predictions[None, np.append(rows, 0)], captured=[]))

    def until_the_pause(workers):
        kept = GroupSamples(PLAN)
        add(kept, np.arange(workers.rank, ROWS // 2, workers.size))
        return safetensors.torch.save(kept.for_checkpoint(workers))

    saved = on_workers(workers_before, until_the_pause)[0]

    def after_the_pause(workers):
        kept = GroupSamples(PLAN)
        kept.restore(safetensors.torch.load(saved), workers)
        add(kept, np.arange(ROWS // 2 + workers.rank, ROWS, workers.size))
        return kept.gaucs(workers)

    fields = {"label": values[:, LABEL, None], "prediction": predictions, "user": keys}
    (tmp_path / "dump").write_bytes(lines.field_lines(Ragged.repeated(b"id", ROWS), None, fields).tobytes())
    expected = assess(read_scores(Dump(tmp_path / "dump"), "label", "prediction", group="user"))["gauc"]
    assert on_workers(workers_after, after_the_pause) == [{"click": expected}] * workers_after
