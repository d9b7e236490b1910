"""What Prometheus is told of a shard, and of any server's following of publications."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from psgpu.server.follower import Follower
from psgpu.server.shard.shard import Shard

if TYPE_CHECKING:
    from psgpu.tier.disk_tier import DiskTier


def shard_metrics(shard: Shard, follower: Follower | None) -> Iterator[Metric]:
    keys = GaugeMetricFamily("psgpu_keys", "Stored keys", labels=["table"])
    with_embedx = GaugeMetricFamily("psgpu_keys_with_embedx", "Those with embedx", labels=["table"])
    memory = GaugeMetricFamily("psgpu_table_bytes", "Memory of rows and index", labels=["table"])
    pulled = CounterMetricFamily("psgpu_pulled_keys", "Keys asked for", labels=["table"])
    found = CounterMetricFamily("psgpu_found_keys", "Those that were stored", labels=["table"])
    evicted = CounterMetricFamily("psgpu_evicted_keys", "Deleted by a job's --max-keys", labels=["table"])
    not_admitted = CounterMetricFamily(
        "psgpu_not_admitted_keys", "Turned away by a job's --admit-after; shard 0 counts all", labels=["table"]
    )
    for table_id, table in shard.state.tables.items():
        labels = [str(table_id)]
        keys.add_metric(labels, len(table))
        with_embedx.add_metric(labels, table.store.keys_with_embedx)
        memory.add_metric(labels, table.store.nbytes())
        pulled.add_metric(labels, shard.pulled[table_id])
        found.add_metric(labels, shard.found[table_id])
        evicted.add_metric(labels, shard.maintainer.evicted[table_id])
        not_admitted.add_metric(labels, shard.maintainer.not_admitted[table_id])
    yield from (keys, with_embedx, memory, pulled, found, evicted, not_admitted)
    if shard.state.tier:
        yield from _disk_metrics(shard.state.tier)
    if follower:
        yield from follower_metrics(follower)


def follower_metrics(follower: Follower) -> Iterator[Metric]:
    waiting = follower.newest - follower.served
    yield GaugeMetricFamily("psgpu_publication", "Number of the one served", follower.served)
    yield GaugeMetricFamily("psgpu_delta_lag", "Publications not yet applied", waiting)
    yield GaugeMetricFamily("psgpu_delta_lag_seconds", "How long any has waited", follower.lag_seconds)
    yield GaugeMetricFamily("psgpu_follow_failing", "1 at a gap or a damaged one", 1 if follower.error else 0)


def _disk_metrics(tier: "DiskTier") -> Iterator[Metric]:
    hits = CounterMetricFamily("psgpu_cache_hits", "Stored rows that reads found in memory", labels=["table"])
    misses = CounterMetricFamily("psgpu_cache_misses", "And that they took from the disk", labels=["table"])
    cached = GaugeMetricFamily("psgpu_cache_bytes", "Memory of the rows in the cache", labels=["table"])
    for table_id, store in {store.table_id: store for store in reversed(tier.stores)}.items():  # not one being loaded
        labels = [str(table_id)]
        hits.add_metric(labels, store.hits)
        misses.add_metric(labels, store.misses)
        cached.add_metric(labels, store.cache_bytes)
    yield from (hits, misses, cached)
    yield GaugeMetricFamily(
        "psgpu_disk_bytes", "Size of the segments", tier.segments.size + tier.segments.removed_bytes
    )
    yield GaugeMetricFamily("psgpu_disk_live_bytes", "Of their rows that are not stale", tier.live_bytes)
    yield GaugeMetricFamily("psgpu_segments", "Their number", len(tier.segments.files))
    yield CounterMetricFamily("psgpu_disk_written_bytes", "Appended to them", tier.segments.bytes_written)
    yield CounterMetricFamily("psgpu_compaction_moved_bytes", "Of those, by compaction", tier.bytes_moved)
    yield CounterMetricFamily("psgpu_compacted_segments", "Removed by it", tier.segments_removed)
    yield GaugeMetricFamily("psgpu_compaction_failing", "1 on a full disk or at damage", 1 if tier.error else 0)
