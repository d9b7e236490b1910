"""The device's numbering, dealing and planning against the host's. The workers are threads."""

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from psgpu.config.slot import Slot
from psgpu.data.columns import choose_columns
from psgpu.data.samples import Samples
from psgpu.distributed.device import Device
from psgpu.distributed.process_groups import Groups
from psgpu.embedding.embeddings import Embeddings
from psgpu.embedding.ownership import assign_owners
from psgpu.embedding.row_source import LocalRows
from psgpu.native.ragged import Ragged, offsets_of
from psgpu.native.threads import ONE_THREAD
from psgpu.schema import DenseFeature, Feature, Schema, TableSchema, Target
from psgpu.system.timers import StageTimers
from psgpu.table.sparse_table import Table
from psgpu.worker.feed.dealing.deal import BatchShape, shuffled, slice_sizes
from psgpu.worker.feed.dealing.host_dealing import HostDealing
from psgpu.worker.feed.reading.collector import Collector
from psgpu.worker.feed.reading.cutter import Piece
from tests.making import EDGE_KEYS, table_config
from tests.threaded_workers import on_workers, one_launch_at_a_time

DeviceDealing = pytest.importorskip("psgpu.worker.feed.dealing.device_dealing").DeviceDealing

CPU = Device(torch.device("cpu"))
SLOTS = [("9", "4"), ("6",), ()]  # of each table
TABLES = [table_config(number=number) for number in range(len(SLOTS))]
SCHEMA = Schema(
    features=tuple(Feature(name=name, table=i, key_mode="raw") for i, names in enumerate(SLOTS) for name in names),
    dense_features=(DenseFeature(name="x", width=2),),
    targets=(Target(name="label"),),
    tables=tuple(TableSchema(i, names, TABLES[i].width, embed_w=0) for i, names in enumerate(SLOTS)),
)
COLUMNS = choose_columns(SCHEMA, [Slot(name, holds_keys=True) for name in ("6", "9", "4")], ins_id=None)


def draw_samples(count, form, rng):
    """In the form "last is ragged", only one worker reads a bag that does not hold exactly one key."""
    sizes = rng.integers(0, 4, (count, 3)) if form == "ragged" else np.full((count, 3), int(form != "empty"))
    if form == "last is ragged":
        sizes[-1] = [0, 2, 1]
    keys = rng.choice(np.array([*EDGE_KEYS, *range(10)], np.uint64), sizes.sum())
    values = rng.integers(0, 4, (count, COLUMNS.value_count)).astype(np.float32)
    return Samples(values, np.arange(count), sizes.astype(np.uint16), Ragged(keys, offsets_of(sizes.sum(1))))


def described(plan, row_keys, group):
    """Return the keys in each of this worker's bags, and the counts of each key that it updates."""
    keys = [row_keys[row] if row >= 0 else None for row in plan.targets.tolist()]
    counts = {key: own for key, own in zip(keys, plan.counts.tolist(), strict=True) if key is not None}
    if exchange := plan.exchange:
        given = np.array([keys[row] if row >= 0 else 0 for row in exchange.routing.inverse.tolist()], np.int64)
        keys = group.exchange_array(given, exchange.asked, exchange.given).tolist()
    inverse = plan.routing.inverse.tolist()
    offsets = plan.routing.offsets.tolist() or range(len(inverse) + 1)
    bags = [inverse[offsets[bag] : offsets[bag + 1]] for bag in range(plan.routing.bags)]
    return [[keys[row] for row in bag if row >= 0] for bag in bags], counts


def steps_of(backend, passes, batch_size, group):
    """Return all that this worker's steps hold, in a form that does not depend on how keys are numbered."""
    rows = LocalRows({table.id: Table(table, 0) for table in TABLES})
    embeddings = Embeddings(COLUMNS, TABLES, rows, use_cvm=False, backend=backend, device=CPU, group=group)
    common = {
        "shape": BatchShape(batch_size, slice_sizes(batch_size, group.size)[0] + 1, SCHEMA),
        "embeddings": embeddings,
        "groups": Groups(workers=group, feed=group, planning=group),
        "preparing_threads": ONE_THREAD,
        "timers": StageTimers(),
    }
    if backend == "numba":
        dealing = HostDealing(**common, most_readers=1, between_steps=ONE_THREAD)
    else:
        dealing = DeviceDealing(**common, device=CPU)
    collector = Collector(passes[0][:0], embeddings.numberings(), [], ONE_THREAD, StageTimers())

    steps = []
    for seed, samples in enumerate(passes):
        starts = range(4 * group.rank, len(samples), 4 * group.size)
        share = collector.collect([Piece(start, samples[start : start + 4]) for start in starts])
        ownerships = [assign_owners(table.keys, group, CPU) for table in share.tables]
        cache_rows = [torch.arange(len(own.owned), dtype=torch.int32).flip(0) for own in ownerships]
        row_keys = [own.owned.flip(0).tolist() for own in ownerships]
        for window in dealing.prepare(share, shuffled(len(samples), [seed]), ownerships, cache_rows, with_samples=True):
            for step, order in zip(window.steps, window.order, strict=True):
                tensors = [step.global_samples, step.share, step.show, step.real, step.batch.pack(step.share)]
                plans = [described(plan, keys, group) for plan, keys in zip(step.plans, row_keys, strict=True)]
                origins = window.samples.origin[order[order >= 0]]
                steps.append(([tensor.tolist() for tensor in tensors], plans, origins.tolist()))
    dealing.close()
    return steps


forms = st.sampled_from(["one key each", "ragged", "last is ragged", "empty"])


@settings(max_examples=20)
@given(
    passes=st.lists(st.tuples(st.integers(1, 20), forms), min_size=1, max_size=3),
    batch_size=st.integers(5, 12),
    workers=st.integers(1, 3),
)
@example(passes=[(2, "ragged"), (19, "one key each"), (14, "last is ragged")], batch_size=9, workers=2)
@example(passes=[(3, "one key each")], batch_size=2, workers=3)
def test_the_device_makes_the_hosts_steps(passes, batch_size, workers):
    rng = np.random.default_rng(0)
    samples = [draw_samples(count, form, rng) for count, form in passes]

    def both(group):
        return [steps_of(backend, samples, batch_size, group) for backend in ("numba", "triton")]

    with one_launch_at_a_time():
        results = on_workers(workers, both)
    for on_host, on_device in results:
        assert len(on_host) >= len(passes)
        assert on_device == on_host
