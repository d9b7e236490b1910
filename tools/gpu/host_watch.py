"""Watching the host's side of a job that runs in this process, under the stand-in for CUDA."""

import contextlib
import math
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any
from unittest import mock

import torch

from psgpu.distributed.cuda_device import CudaDevice
from psgpu.native.threads import Pool
from psgpu.worker.loop import WorkerLoop
from psgpu.worker.stepping.graph_stepper import GraphStepper
from psgpu.worker.stepping.stepper import Stepper
from tools.stand_in_cuda.gpu import Gpu

# The threads of which a worker has one, whatever its cores, by the names that Python gives them.
_STEPPING = "MainThread"
_SERIAL_THREADS = {_STEPPING: "steps", "prepare_0": "feed", "write-back_0": "write-back", "dump_0": "records"}
_LARGE_BYTES = 1 << 20


class HostWatch:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self.steps = 0
        self.syncs_in_steps = 0
        self.most_traces_in_a_pass = 0
        self._row_bytes = 0
        self._waits_for_threads = 0  # of the stepping thread
        self._records_graph = False  # in the step under way
        # By thread, during the loop over the passes.
        self._own_seconds: defaultdict[str, float] = defaultdict(float)
        self._own_launches: Counter[str] = Counter()

    @property
    def uploaded_bytes(self) -> int:
        """Apart from the tables' rows."""
        return self._gpu.counters.bytes_to_device - self._row_bytes

    def serial_seconds(self, launch_seconds: float) -> dict[str, float]:
        """Return the CPU time of each thread of which there is only one."""
        return {
            role: self._own_seconds[name] + launch_seconds * self._own_launches[name]
            for name, role in _SERIAL_THREADS.items()
        }

    @contextlib.contextmanager
    def counting(self, sign: int) -> Iterator[None]:
        """Add the calling thread's own work in the block to its account, or with a sign of -1 take it off again."""
        name = threading.current_thread().name
        counters = self._gpu.counters
        seconds = time.thread_time() - counters.seconds[name]
        launches = counters.launches[name]
        try:
            yield
        finally:
            self._own_seconds[name] += sign * (time.thread_time() - counters.seconds[name] - seconds)
            self._own_launches[name] += sign * (counters.launches[name] - launches)

    def watch_steps(self, outcomes: Iterator[Any]) -> Iterator[Any]:
        """Pass on the outcomes of a pass's steps. A step's syncs include those of the loop, up to the next step."""
        traces = set()
        while True:
            syncs_before = self._syncs()
            self._records_graph = False
            with self._gpu.tracing() as trace:
                outcome = next(outcomes, None)
            if outcome is None:
                break
            yield outcome
            if not self._records_graph:
                self.steps += 1
                self.syncs_in_steps += self._syncs() - syncs_before
                traces.add(trace.launches)
        self.most_traces_in_a_pass = max(self.most_traces_in_a_pass, len(traces))

    def note_graph(self, *_: object) -> None:
        self._records_graph = True

    def note_rows(self, _: object, tensor: Any, threads: object) -> None:
        self._row_bytes += tensor.nbytes

    def note_result(self, future: Future[Any], *_: object) -> None:
        if threading.current_thread().name == _STEPPING and not future.done():
            self._waits_for_threads += 1

    def _syncs(self) -> int:
        syncs = self._gpu.counters.host_syncs.copy()  # other threads are adding to it
        return self._waits_for_threads + sum(count for sync, count in syncs.items() if sync.thread == _STEPPING)


@contextlib.contextmanager
def watching_host(gpu: Gpu, each_step: bool) -> Iterator[HostWatch]:
    """Watching `each_step` costs time, so it spoils the figures of the stepping thread's."""
    watch = HostWatch(gpu)
    submit = ThreadPoolExecutor.submit

    def submit_counted(executor: ThreadPoolExecutor, task: Callable[..., Any], *arguments: Any) -> Future[Any]:
        return submit(executor, watch.counting(+1)(task), *arguments)

    patches = [
        mock.patch.object(WorkerLoop, "run", watch.counting(+1)(WorkerLoop.run)),
        mock.patch.object(ThreadPoolExecutor, "submit", submit_counted),
        _with_shared_work_left_out(watch),
        _with_device_memory_freed_apart(gpu),
        _noting_calls(CudaDevice, "filling", watch.note_rows),
    ]
    if not each_step:
        # Progress is reported twice a second, and the stand-in takes a hundred times a GPU's seconds.
        patches.append(mock.patch("psgpu.worker.record.recorder._PROGRESS_SECONDS", math.inf))
    else:
        patches += [
            _noting_calls(GraphStepper, "_record_and_check", watch.note_graph),
            _noting_calls(Future, "result", watch.note_result),
            _with_steps_watched(Stepper, watch),
            _with_steps_watched(GraphStepper, watch),
        ]
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield watch


def _with_shared_work_left_out(watch: HostWatch) -> Any:
    """The thread that hands items to a pool takes some itself. Handing them out stays on its account."""
    run_on = Pool._run_on

    def run(pool: Pool, function: Callable[[], None], threads: int) -> None:
        run_on(pool, watch.counting(-1)(function), threads)

    return mock.patch.object(Pool, "_run_on", run)


def _with_device_memory_freed_apart(gpu: Gpu) -> Any:
    """To free a device tensor costs CUDA's allocator nothing, but here the system takes its pages back.

    So large ones are held until the next allocation, where the time counts as the stand-in's.
    """
    allocate = gpu.allocate
    held: list[torch.UntypedStorage] = []

    def allocate_and_hold(tensor: torch.Tensor, stream: Any) -> None:
        held[:] = [storage for storage in held if torch._C._storage_Use_Count(storage._cdata) > 1]
        allocate(tensor, stream)
        if tensor.nbytes >= _LARGE_BYTES:
            held.append(tensor.untyped_storage())

    return mock.patch.object(gpu, "allocate", allocate_and_hold)


def _with_steps_watched(stepper: type[Stepper | GraphStepper], watch: HostWatch) -> Any:
    run: Callable[..., Iterator[Any]] = stepper.run
    return mock.patch.object(stepper, "run", lambda *args, **kwargs: watch.watch_steps(run(*args, **kwargs)))


def _noting_calls(owner: type, name: str, note: Callable[..., None]) -> Any:
    method = getattr(owner, name)

    def noted(*args: Any, **kwargs: Any) -> Any:
        note(*args)
        return method(*args, **kwargs)

    return mock.patch.object(owner, name, noted)
