"""RocksDB, through rocksdict, at the work of `disk_tables.bulk`."""

import os
import tempfile
from collections.abc import Iterator

import numpy as np

from tools.bench.passes import BATCH_ROWS, Keys, bulk_rates, some_keys
from tools.bench.probe import WORK, Figures, run_probe

_VALUE_BYTES = 64  # with the key, the 72 of a row of psgpu's


def bulk(keys: int = 20_000_000) -> Figures:
    """It has direct reads too, a Bloom filter, and a cache of a tenth of the table. A pass's keys are sorted for it."""
    import rocksdict

    table_options = rocksdict.BlockBasedOptions()
    table_options.set_block_cache(rocksdict.Cache(keys * (8 + _VALUE_BYTES) // 10))
    table_options.set_bloom_filter(10, False)
    options = rocksdict.Options(raw_mode=True)
    options.set_block_based_table_factory(table_options)
    options.set_compression_type(rocksdict.DBCompressionType.none())
    options.set_use_direct_reads(True)
    options.increase_parallelism(os.cpu_count())
    values = np.random.default_rng(0).random((BATCH_ROWS, _VALUE_BYTES // 4), np.float32)

    with tempfile.TemporaryDirectory(dir=WORK) as directory:
        store = rocksdict.Rdict(directory, options)

        def read(chosen: Keys) -> None:
            for names in _sorted_batches(chosen):
                assert np.frombuffer(b"".join(store.get(names)), np.float32).size == values.size

        def write(chosen: Keys) -> None:
            for names in _sorted_batches(chosen):
                batch = rocksdict.WriteBatch(raw_mode=True)
                for name, value in zip(names, values.view(f"V{_VALUE_BYTES}").ravel().tolist(), strict=True):
                    batch.put(name, value)
                store.write(batch)
            store.flush_wal(sync=True)

        write(some_keys(0, keys))
        store.flush()
        store.compact_range(None, None)
        figures = bulk_rates(keys, read, write, os.getpid())
        store.close()
    return figures


def _sorted_batches(keys: Keys) -> Iterator[list[bytes]]:
    for batch in np.sort(keys).byteswap().view("V8").reshape(-1, BATCH_ROWS):
        yield batch.tolist()


if __name__ == "__main__":
    run_probe(bulk)
