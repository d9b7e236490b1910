"""What the benchmark runs, and the ratios that it forms."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tools.bench.beauty_samples import sequences_file
from tools.bench.peers import BEFORE_SEGMENTS, RELEASE
from tools.bench.probe import Figures
from tools.bench.small_tables import criteo_folder
from tools.bench.workloads import W, descriptor

SMALL = [64, 32]  # hidden layers
LARGE = [400, 400, 400]
_SCORING_MODELS = {"small": SMALL, "large": LARGE}
_LR = {"model": "lr", "hidden": None}

Formula = Callable[[Figures], float]  # of the medians, which are named "probe.figure"


class Probe(NamedTuple):
    groups: str  # separated by spaces
    call: str  # module:function
    arguments: dict[str, Any]
    peer: str | None = None  # in whose environment it runs
    slow: bool = False  # it runs in the first round only


class Target(NamedTuple):
    name: str
    value: Formula
    least: float | None = None
    most: float | None = None


def probes() -> dict[str, Probe]:
    """They run in this order, in which those that are compared stand close together."""
    return (
        _whole_job_probes()
        | _linear_probes()
        | _feed_probes()
        | _memory_probes()
        | _start_probes()
        | _reading_probes()
        | _epoch_probes()
        | _step_probes()
        | _sequence_probes()
        | _service_probes()
        | _scoring_probes()
        | _precision_probes()
        | _disk_probes()
        | _dump_probes()
        | _pipeline_probes()
    )


def _job(groups: str, slow: bool = False, **arguments: Any) -> Probe:
    return Probe(f"job {groups}", "jobs:job", arguments, slow=slow)


def _whole_job_probes() -> dict[str, Probe]:
    return {
        "paddle": Probe("job whole", "paddle_job:paddle_job", {"hidden": SMALL}, peer="paddle"),
        "w_dump": _job("whole", dump_fields="label,prediction"),
        "w": _job("whole peak"),
        "w_two": _job("whole", workers=2),
        "w_released": _job("whole peak", released=True),
        "criteo": _job("formats", form="criteo"),
        "criteo_released": _job("formats", form="criteo", released=True),
        "parquet": _job("formats", form="parquet"),
        "parquet_released": _job("formats", form="parquet", released=True),
    }


def _linear_probes() -> dict[str, Probe]:
    return {
        "vw": Probe("job linear", "vw_job:vw_job", {}, peer="vw"),
        "vw_sgd": Probe("job linear", "vw_job:vw_job", {"rule": "sgd"}, peer="vw", slow=True),
        "lr": _job("linear", **_LR),
        "vw_cached": Probe("job linear", "vw_job:vw_job", {"cached": True}, peer="vw"),
        "lr_cached": Probe("job linear", "jobs:cached_job", _LR),
        "vw_sgd_cached": Probe("job linear", "vw_job:vw_job", {"rule": "sgd", "cached": True}, peer="vw", slow=True),
    }


def _feed_probes() -> dict[str, Probe]:
    feed = _LR | {"threads_per_worker": 1}
    return {
        "feed_1": _job("feed", **feed),
        "feed_1_released": _job("feed", **feed, released=True),
        "feed_4": _job("feed", **feed, workers=4, slow=True),
        "feed_4_released": _job("feed", **feed, workers=4, released=True, slow=True),
    }


def _memory_probes() -> dict[str, Probe]:
    wide = {"workload": "wide", "batch_size": 1024, "pass_size": 16384}
    return {
        "w_16_passes": _job("peak", pass_size=W.lines, slow=True),
        "w_4_passes": _job("peak", pass_size=W.lines, files=4, slow=True),
        "w10": _job("scale", workload="w10", pass_size=250_000, slow=True),
        "w_passes": _job("scale", pass_size=250_000),
        "wide": _job("scale", **wide),
        "wide_3": _job("scale", **wide, files=12, slow=True),
    }


def _start_probes() -> dict[str, Probe]:
    return {
        "tiny_released": _job("start", workload="tiny", released=True),
        "tiny": _job("start", workload="tiny"),
        "import": Probe("job start", "jobs:import_torch", {}),
    }


def _reading_probes() -> dict[str, Probe]:
    return {
        "multislot": Probe("job reading", "reading:parse", {"kind": "multislot"}),
        "parquet_raw": Probe("job reading", "reading:parse", {"kind": "parquet", "raw_keys": "*"}),
        "parquet_hashed": Probe("job reading", "reading:parse", {"kind": "parquet", "raw_keys": []}),
        "csv": Probe("job reading", "reading:parse", {"kind": "csv"}),
        "arrow_csv": Probe("job reading", "reading:arrow_csv", {}),
        "columns_10": Probe("reading", "reading:short_job", {"columns": 10, "model": "lr"}),
        "columns_9990": Probe("reading", "reading:short_job", {"columns": 9990, "model": "lr"}),
        "columns_10_deep": Probe("reading", "reading:short_job", {"columns": 10, "model": "wide_deep"}),
        "columns_9990_deep": Probe("reading", "reading:short_job", {"columns": 9990, "model": "wide_deep"}),
    }


def _epoch_probes() -> dict[str, Probe]:
    return {"w_epochs": _job("epochs", epochs=3)}


def _sequence_probes() -> dict[str, Probe]:
    if sequences_file() is None:
        return {}
    return {
        "din": Probe("sequences", "din_jobs:psgpu_din", {}),
        "din_rechub": Probe("sequences", "din_jobs:rechub_din", {}, peer="rechub"),
    }


def _service_probes() -> dict[str, Probe]:
    fleet = {"fleet": str(descriptor())}
    return {
        "transfer": Probe("service", "servers:transfer", fleet),
        "memory": Probe("service", "servers:memory", fleet | {"embedx": True}, slow=True),
        "memory_bare": Probe("service", "servers:memory", fleet | {"embedx": False}, slow=True),
        "pulls": Probe("service", "serving:pulls", fleet, slow=True),
        "busy": Probe("service", "serving:busy_pulls", fleet, slow=True),
        "stalled": Probe("service", "serving:stalled_pulls", fleet, slow=True),
        "checkpoint": Probe("service", "serving:checkpoint", fleet),
    }


def _scoring_probes() -> dict[str, Probe]:
    found = {}
    for model, hidden in _SCORING_MODELS.items():
        arguments = {"hidden": hidden}
        once = model == "large"
        found[f"score_{model}"] = Probe("scoring", "scoring:beside_triton", arguments)
        found[f"deltas_{model}"] = Probe("scoring", "scoring:during_deltas", arguments, slow=once)
        found[f"predict_{model}"] = Probe("scoring", "predicting:beside_release", arguments, slow=once)
    return found


def _precision_probes() -> dict[str, Probe]:
    found = {"replicas": Probe("precision", "small_tables:replicas", {}, slow=True)}
    if criteo_folder():
        found["rounded"] = Probe("precision", "small_tables:quality", {}, slow=True)
    return found


def _disk_probes() -> dict[str, Probe]:
    found = {}
    for dim in (8, 63):
        for place in ("memory", "disk"):
            arguments = {"dim": dim, "on_disk": place == "disk"}
            found[f"w{dim}_{place}"] = Probe("disk disk_jobs", "jobs:stored_table_job", arguments)
    for place in ("memory", "disk"):
        found[f"second_{place}"] = Probe("disk", "disk_tables:second_checkpoint", {"on_disk": place == "disk"})
        found[f"growth_{place}"] = Probe("disk", "disk_tables:growth_pause", {"on_disk": place == "disk"}, slow=True)
    return found | {
        "plain_life": Probe("disk in_memory", "memory_tables:life", {"durable": False}),
        "durable_life": Probe("disk in_memory", "memory_tables:life", {"durable": True}),
        "bulk": Probe("disk", "disk_tables:bulk", {}),
        "bulk_served": Probe("disk", "disk_tables:served_bulk", {}),
        "bulk_rocksdb": Probe("disk", "rocks:bulk", {}, peer="rocksdb"),
        "skewed": Probe("disk", "disk_tables:skewed_pulls", {}),
        "overwriting": Probe("disk", "disk_tables:overwriting", {}, slow=True),
        "day": Probe("disk", "disk_tables:restart_and_day", {"keys": 5_000_000}),
        "day_10": Probe("disk", "disk_tables:restart_and_day", {"keys": 50_000_000}),
        "capacity": Probe("disk", "disk_tables:capacity", {}, slow=True),
    }


def _dump_probes() -> dict[str, Probe]:
    return {"dump": Probe("dump", "reading:dump_metrics", {})}


def _step_probes() -> dict[str, Probe]:
    small = {"hidden": SMALL, "samples": 500_000}
    # Each case has its arguments, and the peers that run it too.
    cases: dict[str, tuple[dict[str, Any], tuple[str, ...]]] = {
        "small": (small, ("fbgemm", "torchrec", "embedding", "dense")),
        "small_512": ({"hidden": SMALL, "batch": 512, "samples": 300_000}, ("fbgemm", "torchrec", "embedding")),
        "large": ({"hidden": LARGE, "samples": 200_000}, ("dense",)),
        "alone": ({}, ("fbgemm", "embedding")),
        "bags": ({"workload": "bags"}, ("fbgemm",)),
        "dim_63": ({"dim": 63, "samples": 500_000}, ("fbgemm",)),
    }
    found = {}
    for case, (arguments, peers) in cases.items():
        groups = "steps job epochs" if case == "small" else "steps"  # later epochs are measured against it
        found[case] = Probe(groups, "steps:steps", arguments)
        for peer in peers:
            peer_arguments = arguments | {"peer": peer}
            found[f"{case}_{peer}"] = Probe("steps", "torch_steps:peer_steps", peer_arguments, peer="torchrec")
    for choice in ("forward-train", "complete-update"):
        found[choice] = Probe("steps", "steps:steps", small | {"compile": choice})
    return found


def _pipeline_probes() -> dict[str, Probe]:
    found = {}
    for schedule in ("1f1b", "fthenb"):
        for micro_batches in (4, 16):
            arguments = {
                "pipeline_stages": 2,
                "pipeline_schedule": schedule,
                "accumulate_steps": micro_batches,
                "batch_size": 2048 * micro_batches,
                "files": 1,
                "hidden": "4096,16,4096,16",
            }
            found[f"{schedule}_{micro_batches}"] = Probe("pipeline", "jobs:job", arguments, slow=True)
    return found


def ratio(ours: str, *theirs: str) -> Formula:
    """Divide our figure by the largest of theirs."""
    return lambda medians: medians[ours] / max(medians[name] for name in theirs)


def figure(name: str, unit: float = 1) -> Formula:
    return lambda medians: medians[name] / unit


def _percent(part: str, whole: str) -> Formula:
    return lambda medians: 100 * medians[part] / medians[whole]


def _over_few_columns(suffix: str) -> Callable[[Figures], float]:
    return ratio(f"columns_9990{suffix}.process_cpu_seconds", f"columns_10{suffix}.process_cpu_seconds")


def _over_release(probe: str, name: str) -> Formula:
    return ratio(f"{probe}.{name}", f"{probe}_released.{name}")


def _growth_in_mb(schedule: str) -> Formula:
    return lambda medians: (medians[f"{schedule}_16.peak_bytes"] - medians[f"{schedule}_4.peak_bytes"]) / 1e6


def _over_fastest_peer(case: str) -> Formula:
    return ratio(f"{case}.rate", f"{case}_fbgemm.rate", f"{case}_torchrec.rate", f"{case}_embedding.rate")


def _scoring_targets(model: str, candidates: int) -> list[Target]:
    case = f"Scoring {candidates}, {model} model"
    score = f"score_{model}.{candidates}"
    deltas = f"deltas_{model}.{candidates}"

    def over_floor(bare_factor: float) -> Formula:
        def formula(medians: Figures) -> float:
            floor = bare_factor * medians[f"{score}_bare_p50_ms"] + medians[f"{score}_dense_p50_ms"]
            return medians[f"{score}_psgpu_p50_ms"] / floor

        return formula

    return [
        Target(f"{case}: p50 / Triton", ratio(f"{score}_psgpu_p50_ms", f"{score}_triton_p50_ms"), most=1),
        Target(f"{case}: requests/s / Triton", ratio(f"{score}_psgpu_rate", f"{score}_triton_rate"), least=1),
        Target(f"{case}: p50 / pytriton", ratio(f"{score}_psgpu_p50_ms", f"{score}_pytriton_p50_ms"), most=1),
        Target(f"{case}: requests/s / pytriton", ratio(f"{score}_psgpu_rate", f"{score}_pytriton_rate"), least=1),
        Target(f"{case}: p50 / (bare gRPC + the dense model)", over_floor(bare_factor=1), most=1.5),
        Target(f"{case}: p50 / (1.5 bare gRPC + the dense model)", over_floor(bare_factor=1.5), most=1),
        Target(f"{case}: HTTP's p50 / Triton", ratio(f"{score}_psgpu_http_p50_ms", f"{score}_triton_http_p50_ms")),
        Target(f"{case}: p99 during deltas / idle", ratio(f"{deltas}_delta_p99_ms", f"{deltas}_idle_p99_ms"), most=3),
    ]


def _predict_target(model: str, rows: int, form: str) -> Target:
    speed = ratio(f"predict_{model}.released_{rows}_{form}_p50_ms", f"predict_{model}.{rows}_{form}_p50_ms")
    name = f"predict on {rows}, {form}, {model} model: speed / {RELEASE}"
    return Target(name, speed, least=5 if rows == 1 else None)


_TRANSFER = ratio("transfer.bytes_per_second", "transfer.echo_bytes_per_second")
_LIFE_FIGURES = (
    "bytes_per_key",
    "peak_bytes_per_key",
    "fill_seconds",
    "overwrite_seconds",
    "pull_100_ms",
    "pull_10000_ms",
    "push_100_ms",
    "push_10000_ms",
    "load_seconds",
    "restart_seconds",
)
_LOADING = ratio("checkpoint.load", "checkpoint.plain_load")

TARGETS = [
    Target("W from text to rows in the server / Paddle", ratio("w.rate", "paddle.rate"), least=5),
    Target("The same, CPU time of all processes", ratio("w.process_cpu_seconds", "paddle.process_cpu_seconds")),
    Target(f"W / {RELEASE}", _over_release("w", "rate")),
    Target("The same, CPU time of all processes ", _over_release("w", "process_cpu_seconds")),
    Target("Second and later epochs / the steps alone", ratio("w_epochs.later_rate", "small.rate"), least=0.85),
    Target("lr from text / Vowpal Wabbit", ratio("lr.rate", "vw.rate"), least=2),
    Target("The same, each from its cache", ratio("lr_cached.rate", "vw_cached.rate"), least=2.5),
    Target("lr from text / Vowpal Wabbit with plain SGD", ratio("lr.rate", "vw_sgd.rate")),
    Target("The same, each from its cache ", ratio("lr_cached.rate", "vw_sgd_cached.rate")),
    Target(f"Feed, samples a CPU second / {RELEASE}", _over_release("feed_1", "feed_rate_per_core"), least=2.5),
    Target("The same with 4 workers", _over_release("feed_4", "feed_rate_per_core"), least=2.5),
    Target("Two workers / one", ratio("w_two.rate", "w.rate"), least=0.9),
    Target(f"Job on raw Criteo text / {RELEASE}", _over_release("criteo", "rate"), least=1.7),
    Target(f"Job on Parquet with hashed columns / {RELEASE}", _over_release("parquet", "rate"), least=1.7),
    Target(f"W, the worker's peak memory / {RELEASE}", _over_release("w", "peak_bytes"), most=0.75),
    Target("Its peak over 16 passes / 4", ratio("w_16_passes.peak_bytes", "w_4_passes.peak_bytes"), most=1.1),
    Target("Steps, small model / fastest torch peer", _over_fastest_peer("small"), least=1.8),
    Target("The same at batch 512", _over_fastest_peer("small_512"), least=1.5),
    Target("Embedding step / FBGEMM", ratio("alone.rate", "alone_fbgemm.rate"), least=4),
    Target("The same with 1 to 40 keys a slot", ratio("bags.rate", "bags_fbgemm.rate"), least=2),
    Target("The same at embedx_dim 63", ratio("dim_63.rate", "dim_63_fbgemm.rate"), least=1.5),
    Target("Embedding step / nn.Embedding", ratio("alone.rate", "alone_embedding.rate"), least=4),
    Target("Steps, large model / the dense model alone", ratio("large.rate", "large_dense.rate"), least=0.9),
    Target("Steps, forward-train / eager", ratio("forward-train.rate", "small.rate")),
    Target("Steps, complete-update / eager", ratio("complete-update.rate", "small.rate")),
    Target("DIN on Beauty / Torch-RecHub", ratio("din.rate", "din_rechub.rate"), least=1.5),
    Target("MultiSlot parsing, one thread / Paddle's", ratio("multislot.rate", "paddle.parse_rate"), least=3),
    Target("Parquet with raw keys / MultiSlot", ratio("parquet_raw.rate", "multislot.rate"), least=1),
    Target("Parquet with hashed integers / MultiSlot", ratio("parquet_hashed.rate", "multislot.rate"), least=1),
    Target("CSV, time / pyarrow's own read", ratio("arrow_csv.rate", "csv.rate"), most=2),
    Target("256 rows of 9,990 CSV columns, CPU time / of 10", _over_few_columns(""), most=3),
    Target("The same with the default model", _over_few_columns("_deep"), most=3),
    Target("Ten times W, time / W's", ratio("w10.seconds", "w_passes.seconds"), most=11),
    Target("Ten times W, peak memory / W's", ratio("w10.peak_bytes", "w_passes.peak_bytes"), most=1.3),
    Target("Wide rows, keys/s of the embedding step / W's", ratio("wide.key_rate", "w.key_rate"), least=0.7),
    Target("Wide rows, peak memory of 10 passes / 3", ratio("wide.peak_bytes", "wide_3.peak_bytes"), most=1.1),
    Target("Feed of 4 workers, busiest / its share", figure("feed_4.busiest_share"), most=1.2),
    Target("Feed of 4 workers, samples/s per core", figure("feed_4.feed_rate_per_core")),
    Target("Time with a dump / without", ratio("w_dump.seconds", "w.seconds"), most=1.15),
    Target("A 1,000-line job / import torch", ratio("tiny.process_seconds", "import.process_seconds"), most=4),
    Target(f"A 1,000-line job, time / {RELEASE}", _over_release("tiny", "process_seconds")),
    Target("Whole-row transfer / bare echo", _TRANSFER, least=0.7),
    Target("The same, against the lower bar", _TRANSFER, least=0.5),
    Target("Server bytes a key, with embedx", figure("memory.bytes_per_key"), most=100),
    Target("The same at its peak while growing", figure("memory.peak_bytes_per_key"), most=150),
    Target("Server bytes a key, without embedx", figure("memory_bare.bytes_per_key"), most=64),
    Target("The same at its peak while growing ", figure("memory_bare.peak_bytes_per_key"), most=96),
    Target(
        "Saving 10 million keys, time / transfer + Arrow", ratio("checkpoint.save", "checkpoint.plain_save"), most=2
    ),
    Target("Loading them, likewise", _LOADING, most=2),
    Target("The same, against the lower bar ", _LOADING, most=2.5),
    Target(
        "Pull of 10,000 keys / Redis",
        ratio("pulls.psgpu_10000_keys_per_second", "pulls.redis_10000_keys_per_second"),
        least=5,
    ),
    Target(
        "Pull of 1,000 keys / Redis",
        ratio("pulls.psgpu_1000_keys_per_second", "pulls.redis_1000_keys_per_second"),
        least=1.5,
    ),
    Target(
        "Pull of 100 keys, p50 / an empty call", ratio("pulls.psgpu_100_p50_ms", "pulls.empty_100_p50_ms"), most=1.5
    ),
    Target("Its p99 during compaction / idle", ratio("busy.compaction_p99_ms", "busy.idle_p99_ms"), most=5),
    Target("Its p99 during a delta / idle", ratio("busy.delta_p99_ms", "busy.replica_idle_p99_ms"), most=5),
    Target("Its p99 beside 1,000 stalled calls / idle", ratio("stalled.stalled_p99_ms", "stalled.idle_p99_ms"), most=3),
    *(target for model in _SCORING_MODELS for size in (1, 200) for target in _scoring_targets(model, size)),
    *(
        _predict_target(model, rows, form)
        for model in _SCORING_MODELS
        for rows in (1, 200)
        for form in ("arrow", "dict", "frame")
    ),
    Target("An int8 replica's memory, % of float32's", _percent("replicas.int8_bytes", "replicas.fp32_bytes"), most=40),
    Target("The same, net of an empty server", _percent("replicas.int8_net_bytes", "replicas.fp32_net_bytes"), most=40),
    Target("Its pull of 5,000 keys / float32's", ratio("replicas.int8_pull_5000_ms", "replicas.fp32_pull_5000_ms")),
    Target("AUC that int8 costs on Criteo, millionths", figure("rounded.int8_worst_loss_in_millionths"), most=200),
    Target("100 million keys, bytes of memory a key beside the cache", figure("capacity.bytes_per_key"), most=28),
    Target("W on a table of 10 times its cache / in memory", ratio("w8_disk.rate", "w8_memory.rate"), least=0.8),
    Target("The same at embedx_dim 63 ", ratio("w63_disk.rate", "w63_memory.rate"), least=0.8),
    Target("Reading a pass's rows from disk / RocksDB", ratio("bulk.read_rate", "bulk_rocksdb.read_rate"), least=3),
    Target("Writing them, likewise", ratio("bulk.write_rate", "bulk_rocksdb.write_rate"), least=3),
    Target("Both through gRPC / RocksDB in its own process", ratio("bulk_served.rate", "bulk_rocksdb.rate"), least=3),
    Target("Pull of 1,000 of W's keys, p50 / in memory", ratio("skewed.disk_p50_ms", "skewed.memory_p50_ms"), most=2.5),
    *(
        Target(
            f"Checkpoint after 1% changed, rows in {place}, % of the first's {measure}",
            _percent(f"second_{place}.{measure}", f"second_{place}.first_{measure}"),
            most=most,
        )
        for place in ("memory", "disk")
        for measure, most in (("bytes", 5), ("seconds", 15))
    ),
    Target("Disk under overwriting, publishing and kills / live rows", figure("overwriting.peak_over_live"), most=2.5),
    Target("Ten times the keys, restart", ratio("day_10.restart", "day.restart"), most=11),
    Target("The same without an empty start", ratio("day_10.restart_without_start", "day.restart_without_start")),
    Target("Ten times the keys, end of day", ratio("day_10.day", "day.day"), most=11),
    Target("Ten times the keys, longest pull, in memory", ratio("growth_memory.large_ms", "growth_memory.small_ms")),
    Target("The same on disk", ratio("growth_disk.large_ms", "growth_disk.small_ms")),
    *(
        Target(f"{kind}, {name} / {BEFORE_SEGMENTS}", ratio(f"{probe}.{name}", f"{probe}.old_{name}"), most=1)
        for probe, kind in (("plain_life", "Table in memory"), ("durable_life", "The same with --data-dir"))
        for name in _LIFE_FIGURES
    ),
    Target("Dump metrics / Python with scikit-learn", ratio("dump.plain_seconds", "dump.psgpu_seconds"), least=10),
    Target("Their peak memory, GB", figure("dump.psgpu_peak_bytes", unit=1e9), most=1),
    Target("1F1B, MB more at 16 micro-batches than at 4", _growth_in_mb("1f1b")),
    Target("FThenB, likewise", _growth_in_mb("fthenb")),
]
