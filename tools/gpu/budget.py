"""What one GPU worker asks of the host on workload W, measured under the stand-in for CUDA. No Triton kernel runs.

    serial_ns_per_sample   CPU time of the four threads that a worker has only one of, summed, over three epochs from
                           text with --cuda-graph. What they share with a pool is left out, and so is the device's
                           work, for which each launch is charged LAUNCH_SECONDS instead. The server is left out, and
                           so is the Python code in readers and pools, although it holds the interpreter's lock
    bytes_per_sample       from host to device in that job, apart from the tables' rows
    host_syncs_per_step    of the stepping thread, with a dump, eager or replayed. Waiting for another thread counts
    distinct_step_traces   among a pass's steps, eager or replayed
    spill_bytes            of registers, in any kernel for sm_90

A step that records a graph and checks it is left out of the third and the fourth. Each thread's part of the first goes
to standard error. The targets are at most 100 ns and 300 bytes, no sync, one trace and no spill.
"""

import gc
import json
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import psgpu
from tools.bench.probe import ROOT, WORK
from tools.bench.workloads import W, descriptor
from tools.gpu.host_watch import HostWatch, watching_host
from tools.stand_in_cuda import Settings, stand_in_cuda

LAUNCH_SECONDS = 10e-6  # assumed: about what an eager operator of torch costs the host
_BATCH = 16_384
_EPOCHS = 3
_READERS = 16  # as on the machine that the targets are for


def print_budget(files: int) -> None:
    spill_bytes = _spill_bytes()
    workload = W if files == W.files else replace(W, name=f"w-{files}", files=files)
    data = workload.written()
    samples = _EPOCHS * files * workload.lines

    # These two also load the kernels and the modules, which the timed job then finds ready.
    dumping = [_watch_job(data, cuda_graph=graph, dump_fields="label,prediction") for graph in (False, True)]
    gc.collect()
    gc.freeze()  # as a worker's process does after its imports
    # Without the caches, each epoch does the work of a first one.
    timed = _watch_job(data, cuda_graph=True, epochs=_EPOCHS, cache=False, resident_memory="0")
    serial = {thread: 1e9 * seconds / samples for thread, seconds in timed.serial_seconds(LAUNCH_SECONDS).items()}
    print("serial ns a sample:", ", ".join(f"{thread} {ns:.0f}" for thread, ns in serial.items()), file=sys.stderr)
    budget = {
        "serial_ns_per_sample": round(sum(serial.values()), 1),
        "bytes_per_sample": round(timed.uploaded_bytes / samples, 1),
        "host_syncs_per_step": max(watch.syncs_in_steps / watch.steps for watch in dumping),
        "distinct_step_traces": max(watch.most_traces_in_a_pass for watch in dumping),
        "spill_bytes": spill_bytes,
    }
    print(json.dumps(budget))


def _watch_job(data: Path, **options: Any) -> HostWatch:
    with tempfile.TemporaryDirectory(dir=WORK) as output, stand_in_cuda(Settings(run_kernels=False)) as gpu:
        config = psgpu.JobConfig(
            fleet_desc=str(descriptor()),
            train=str(data / "data"),
            data_feed=str(data / "feed"),
            model="dnn",
            hidden="64,32",
            batch_size=_BATCH,
            device="cuda",
            workers=0,
            readers=_READERS,
            checkpoint=False,
            output=output,
            **options,
        )
        with watching_host(gpu, each_step="dump_fields" in options) as watch:
            psgpu.train(config)
    assert not gpu.faults.found, gpu.faults.found
    return watch


def _spill_bytes() -> int:
    """The compiler needs a process without Triton's interpreter."""
    command = ["env", "-u", "TRITON_INTERPRET", sys.executable, "-m", "tools.kernel_resources"]
    spill_bytes: int = json.loads(subprocess.check_output(command, cwd=ROOT).splitlines()[-1])["spill_bytes"]
    return spill_bytes
