"""Publications whose embedx is in fp16 or int8, and the replicas that hold them so."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

import psgpu
from psgpu import Client, InputError, ServiceError, Tables
from psgpu.checkpoint.contents import load_tables, rows_of
from psgpu.checkpoint.files.checked_files import write_file
from psgpu.checkpoint.manifest import complete_numbers, open_checkpoint
from psgpu.checkpoint.rows.row_files import read_row_file
from psgpu.client.row_transfer import read_rows, scan_rows
from psgpu.client.shards import Shards
from psgpu.config.paddle.descriptor import parse_descriptor
from psgpu.config.server_options import ServerConfig
from psgpu.server.server import Server
from psgpu.system.storage import locate
from psgpu.table.layout import Layout
from psgpu.table.survey import survey
from tests.making import table_text, write_log
from tests.running import run, train_here, wait_until

SMALL = ["fp16", "int8"]
SCORE = "base_threshold: 0 delete_threshold: 5"
KEYS = np.arange(1, 301, dtype=np.uint64)


def descriptor_of(dim=7, rule="adagrad", **settings):
    """A key gets its embedx with the hundredth show, and is published from the first. One without is stale."""
    return parse_descriptor(table_text(rule, dim, threshold=10, score=SCORE, **settings), "test")


@contextlib.contextmanager
def served(descriptor=None, **options):
    server = Server(ServerConfig(**options), descriptor)
    try:
        yield server.address
    finally:
        server.stop()


def push(address, keys, width, seed=0):
    """Every third key stays without embedx."""
    grads = np.random.default_rng(seed).normal(size=(len(keys), width))
    with Client(address) as client:
        for _ in range(2):
            client.push(keys, grads, show=np.where(keys % 3, 200, 4), click=1)


def rows_by_key(path):
    publication = open_checkpoint(path)
    batches = list(rows_of(publication, publication.descriptor().tables[0]))
    order = np.argsort(np.concatenate([batch.keys for batch in batches]))
    return np.concatenate([batch.rows for batch in batches])[order]


def kinds_in(root):
    manifests = [open_checkpoint(root / f"{number:06d}").manifest for number in complete_numbers(locate(root))]
    return [(manifest.kind, manifest.precision) for manifest in manifests]


@pytest.mark.parametrize("precision", SMALL)
@pytest.mark.parametrize("dim", [1, 7])
def test_only_embedx_is_rounded_and_the_file_is_plain_arrow(tmp_path, precision, dim):
    descriptor = descriptor_of(dim)
    layout = Layout.of(descriptor.tables[0])
    with served(descriptor) as address:
        push(address, KEYS, 1 + dim)
        with Tables(address) as tables:
            tables.publish_base(tmp_path / "whole")
            tables.publish_base(tmp_path / "small", precision=precision)
    expected = rows_by_key(tmp_path / "whole")
    embedx = expected[:, layout.embedx : layout.embed_state]
    has_embedx = expected[:, layout.has_embedx] != 0
    assert has_embedx.sum() == 200

    file = pa.ipc.open_stream(tmp_path / "small/000001/table-0-shard-0.arrow").read_all().sort_by("key")
    stored = np.float32([row or [0] * dim for row in file["embedx"].to_pylist()])
    assert file["embedx"].type == pa.list_(pa.float16() if precision == "fp16" else pa.int8())
    if precision == "fp16":
        assert np.array_equal(stored, embedx.astype(np.float16))
    else:
        stored *= np.float32(file["embedx_scale"].to_pylist())[:, None]
        assert (np.abs(stored - embedx) <= np.abs(embedx).max(axis=1, keepdims=True) / 253).all()
    embedx[:] = stored
    assert rows_by_key(tmp_path / "small").tobytes() == expected.tobytes()
    versions = [
        json.loads((tmp_path / own / "000001/manifest.json").read_text())["version"] for own in ("whole", "small")
    ]
    assert versions == [1, 4]


def test_a_base_goes_before_a_delta_in_another_precision(tmp_path):
    with served(descriptor_of()) as address:
        push(address, KEYS, 8)
        with Tables(address) as tables:
            tables.publish_base(tmp_path)
            tables.publish_delta(tmp_path, precision="int8")
            tables.publish_delta(tmp_path)
            tables.publish_base(tmp_path, precision="fp16")
            tables.publish_delta(tmp_path, precision="fp32")
            with pytest.raises(InputError, match="precision is 'int4'; choose from fp32, fp16, int8"):
                tables.publish_delta(tmp_path, precision="int4")
    assert kinds_in(tmp_path) == [
        ("base", "fp32"),
        ("base", "int8"),
        ("delta", "int8"),
        ("delta", "int8"),
        ("base", "fp16"),
        ("base", "fp32"),
        ("delta", "fp32"),
    ]


def test_a_weight_beyond_fp16_is_refused_by_its_key_and_nothing_is_lost(tmp_path):
    descriptor = parse_descriptor(
        table_text("naive", 2, accessor="DownpourSparseValueAccessor", learning_rate=1, initial_range=0).replace(
            "learning_rate", "weight_bounds: -1e9 weight_bounds: 1e9 learning_rate"
        ),
        "test",
    )
    with served(descriptor) as address:
        with Client(address) as client:
            client.push([5, 6], [[-65504, 1], [1, 70000]])
        with Tables(address) as tables:
            with pytest.raises(InputError, match="key 6 has the weight -70000, and fp16 holds none beyond ±65504"):
                tables.publish_base(tmp_path, precision="fp16")
            assert kinds_in(tmp_path) == []
            assert len(rows_by_key(tables.publish_delta(tmp_path, precision="int8"))) == 2


def assert_serves(address, path):
    """Compare every kind of read of the KEYS with a publication that has them all, bit for bit."""
    expected = rows_by_key(path)
    layout = Layout.of(open_checkpoint(path).descriptor().tables[0])
    with Client(address) as client, Shards(address, 60) as shards:
        weights = expected[:, layout.weights : layout.embed_state]
        assert client.pull(KEYS).tobytes() == weights.tobytes()
        assert np.array_equal(client.pull(KEYS, counts=True), np.hstack([layout.counts(expected), weights]))
        rows = np.empty_like(expected)
        read_rows(shards, 0, KEYS, rows)
        assert rows.tobytes() == expected.tobytes()
        scanned = [batch for shard in range(len(shards.connections)) for batch in scan_rows(shards, shard, 0)]
    for batch in scanned:
        assert batch.rows.tobytes() == expected[batch.keys - 1].tobytes()
        assert not batch.history.any()
    assert sum(len(batch.keys) for batch in scanned) == len(KEYS)


def described(address):
    with Shards(address, 60) as shards:
        return shards.descriptions[0]


@pytest.mark.parametrize(
    ("precision", "table", "on_disk"),
    [
        ("fp32", {"rule": "adam"}, False),
        ("fp16", {}, False),
        ("fp16", {"dim": 9, "accessor": "CtrDoubleAccessor"}, True),
        ("int8", {}, True),
        ("int8", {"dim": 63, "accessor": "DownpourSparseValueAccessor"}, False),
        ("int8", {"dim": 0}, False),
    ],
)
def test_replicas_on_other_shards_answer_with_the_floats_of_the_files(tmp_path, precision, table, on_disk):
    descriptor = descriptor_of(**table)
    with served(descriptor) as address:
        push(address, KEYS, descriptor.tables[0].width)
        with Tables(address) as tables:
            base = tables.publish_base(tmp_path / "models", precision=precision)
        with Client(address) as client:
            initial = client.pull([999])

    def replica(shard):
        room = {"data_dir": str(tmp_path / f"room-{shard}"), "cache_memory": "1K"} if on_disk else {}
        return served(load=base, read_only=True, shard=f"{shard}/2", **room)

    with replica(0) as first, replica(1) as second:
        for _ in range(2):  # the first reads fill the cache
            assert_serves(f"{first},{second}", base)
        with Client([first, second]) as client:
            assert np.array_equal(client.pull([999]), initial)


def test_a_follower_takes_deltas_and_bases_of_any_precision(tmp_path):
    models = tmp_path / "models"
    with served(descriptor_of()) as address:
        push(address, KEYS, 8)
        with Tables(address) as tables:
            tables.publish_base(models, precision="int8")
        embedx_words = {"int8": 3, "fp16": 4, "fp32": 7}  # a scale and 7 codes, 7 halves, or 7 floats
        other_bytes = set()
        with served(follow=str(models)) as replica:
            for seed, precision in enumerate(embedx_words, start=1):
                push(address, KEYS, 8, seed)
                with Tables(address) as tables:
                    delta = tables.publish_delta(models, precision=precision)
                newest = open_checkpoint(delta).manifest.id
                wait_until(lambda: described(replica).publication == newest, 30)  # noqa: B023
                assert_serves(replica, delta)
                info = described(replica).tables[0]
                other_bytes.add(info.bytes - 4 * embedx_words[precision] * info.keys_with_embedx)
    assert len(other_bytes) == 1


def test_a_delta_s_deleted_keys_leave_a_follower_and_the_other_rows_stay(tmp_path):
    with served(descriptor_of()) as address:
        push(address, KEYS, 8)
        with Tables(address) as tables:
            tables.publish_base(tmp_path, precision="int8")
            with served(follow=str(tmp_path)) as replica, Client(replica) as client:
                expected = client.pull(KEYS)
                assert tables.shrink() == {0: 100}
                tables.publish_delta(tmp_path)
                wait_until(lambda: described(replica).tables[0].keys == 200, 30)
                expected[KEYS % 3 == 0] = 0
                assert np.array_equal(client.pull(KEYS), expected)


@pytest.mark.parametrize("precision", SMALL)
def test_a_reader_sees_whole_rows_while_others_are_replaced_and_removed(tmp_path, precision):
    descriptor = descriptor_of()
    config = descriptor.tables[0]
    with served(descriptor) as address:
        paths = []
        for seed in range(2):
            push(address, KEYS, 8, seed)
            with Tables(address) as tables:
                paths.append(tables.publish_base(tmp_path, precision=precision))
    table = load_tables(open_checkpoint(paths[0]), descriptor)[0]
    assert table.precision == precision
    batches = [batch for path in paths for batch in rows_of(open_checkpoint(path), config)]
    versions = [rows_by_key(path)[:, table.layout.weights : table.layout.embed_state] for path in paths]

    def write():
        for batch in batches * 200:
            table.store.remove(KEYS[::2].copy())
            table.restore(batch)

    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write)
        while not writing.done():
            weights, found = table.pull(KEYS)
            assert any(np.array_equal(weights[found], version[found]) for version in versions)
        writing.result()
    assert table.read(KEYS).tobytes() == rows_by_key(paths[1]).tobytes()
    assert table.store.keys_with_embedx == 200


def test_at_embedx_dim_63_an_int8_table_has_under_40_percent_of_a_float32_one_s_bytes(tmp_path):
    descriptor = descriptor_of(63)
    keys = np.arange(1, 3000, 3, dtype=np.uint64)
    with served(descriptor) as address:
        push(address, keys, 64)
        with Tables(address) as tables:
            bases = [open_checkpoint(tables.publish_base(tmp_path, precision=own)) for own in ("fp32", "int8")]
    whole, small = (load_tables(base, descriptor)[0].store for base in bases)
    assert small.keys_with_embedx == 1000
    assert small.nbytes() <= 0.4 * whole.nbytes()
    config = descriptor.tables[0]
    assert [survey(config, rows_of(base, config), base.serving_precision)["bytes"] for base in bases] == [280e3, 96e3]


def test_psgpu_table_shows_checks_and_exports_the_rounded_rows(tmp_path):
    with served(descriptor_of()) as address:
        push(address, KEYS, 8)
        with Tables(address) as tables:
            base = tables.publish_base(tmp_path / "models", precision="int8")
    layout = Layout.of(descriptor_of().tables[0])
    embedx = rows_by_key(base)[:, layout.embedx : layout.embed_state].tolist()
    shown = json.loads(run("table", "inspect", base, key=[1, 3]).stdout)["tables"]["0"]
    assert [shown["1"]["embedx"], shown["3"]["embedx"]] == [embedx[0], None]
    assert "a sound base of 300 keys" in run("table", "verify", base).stdout
    run("table", "export", base, to="parquet", output=tmp_path / "rows.parquet")
    exported = pyarrow.parquet.read_table(tmp_path / "rows.parquet").sort_by("key")["embedx"].to_pylist()
    assert exported == [row if key % 3 else [] for key, row in zip(KEYS, embedx, strict=True)]


def test_a_job_s_model_predicts_from_int8_rows_and_no_job_starts_from_them(tmp_path):
    options = write_log(tmp_path / "log", [400]).options
    train_here(**options, output=tmp_path / "job", publish=tmp_path / "models", publish_every=9, base_threshold=0)
    with served(load=str(tmp_path / "job")) as address, Tables(address) as tables:
        bases = [tables.publish_base(tmp_path / "models", precision=own) for own in ("fp32", "int8")]
    first = open_checkpoint(bases[0])
    keys = [[key] for key in next(rows_of(first, first.descriptor().tables[0])).keys[:50]]
    frame = {"x": [[0.5, 1]] * 50, "7": keys, "tags": keys, "3": keys}
    whole, small = (psgpu.load(base).predict(frame) for base in bases)
    assert 0 < np.abs(whole - small).max() < 1e-4
    with pytest.raises(InputError, match="is a base, and this needs a checkpoint"):
        train_here(**options, output=tmp_path / "next", init_from=bases[1])


def test_no_server_trains_on_a_base(tmp_path):
    with served(descriptor_of()) as address, Tables(address) as tables:
        base = tables.publish_base(tmp_path, precision="int8")
        with pytest.raises(InputError, match="is a base, and this needs a checkpoint"):
            tables.load(base)
    with pytest.raises(InputError, match="is a base, which has no optimizer state"):
        Server(ServerConfig(load=base))
    with served(load=base, read_only=True) as replica, Client(replica) as client:
        with pytest.raises(ServiceError, match="read-only"):
            client.push(KEYS, np.ones((len(KEYS), 8)))
        assert not client.pull(KEYS).any()


def halves(*rows):
    return pa.array([np.float16(row) for row in rows], pa.list_(pa.float16()))


def codes(*rows):
    return pa.array(rows, pa.list_(pa.int8()))


@pytest.mark.parametrize(
    ("precision", "embedx", "scales", "cause"),
    [
        ("fp16", halves([1, np.inf], []), None, "no finite weights give in fp16"),
        ("fp16", halves([1, np.nan], []), None, "no finite weights give in fp16"),
        ("fp16", halves([1, 2, 3], []), None, "embedx does not have 2 weights"),
        ("fp16", halves([1, 2, 3], [4]), None, "embedx does not have 2 weights"),
        ("fp16", codes([1, 127], []), [1, 0], 'column "embedx" is of type'),
        ("fp32", halves([1, 2], []), None, 'column "embedx" is of type'),
        ("int8", codes([1, 127], []), None, "embedx_scale"),
        ("int8", codes([1, 127], []), [np.nan, 0], "no finite weights give in int8"),
        ("int8", codes([1, 127], []), [2.0**127, 0], "no finite weights give in int8"),
        ("int8", codes([1, 127], []), [-1, 0], "no finite weights give in int8"),
        ("int8", codes([1, 127], []), [0.1, 0], "no finite weights give in int8"),
        ("int8", codes([1, -128], []), [1, 0], "no finite weights give in int8"),
        ("int8", codes([1, 100], []), [1, 0], "no finite weights give in int8"),
    ],
)
def test_a_file_that_a_replica_could_not_hold_exactly_is_damaged(tmp_path, precision, embedx, scales, cause):
    ones = np.ones(2, np.float32)
    columns = {"key": KEYS[:2], "show": ones, "click": ones, "slot": ones, "embed_w": ones, "embedx": embedx}
    if scales:
        columns["embedx_scale"] = np.float32(scales)
    batch = pa.record_batch(columns)
    data = pa.BufferOutputStream()
    with pa.ipc.new_stream(data, batch.schema) as writer:
        writer.write(batch)
    file = write_file(locate(tmp_path / "rows"), data.getvalue().to_pybytes())
    with pytest.raises(InputError, match=f"rows: damaged: .*{cause}"):
        list(read_row_file(locate(tmp_path), file, Layout.of(descriptor_of(2).tables[0]), precision))
