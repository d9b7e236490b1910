"""psgpu-score beside Triton Inference Server, bare gRPC and the dense model alone, and while it applies deltas.

tritonclient makes every call. A request's tensors are filled before the clock starts, and its scores read before it
stops.
"""

import contextlib
import itertools
import json
import os
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import tritonclient.grpc
import tritonclient.http
from numpy.typing import NDArray
from tritonclient.utils import np_to_triton_dtype

from tools.bench.probe import WORK, Figures, run_probe, seconds_of
from tools.bench.scoring_work import ROWS, exported, model_inputs, new_rows, trained
from tools.bench.servers import Server, started
from tools.bench.triton_server import MODEL_NAME, pytriton_server, triton_server

CANDIDATES = (1, 200)  # in a request
_MOST_REQUESTS = 1000  # different ones of each size, which are sent in turn
_COMPARED_REQUESTS = 20
_TURNS = 8
_LATENCY_SECONDS = 0.05  # of one contender's turn
_LOAD_SECONDS = 0.12
_IN_FLIGHT = 4
_IDLE_SECONDS = 0.4  # after a delta. The server looks for the next one half a second after it
_CALLS_AFTER_DELTA = 10  # the first of a new model count as part of the delta
_DELTA_SECONDS = 60  # the longest wait for one

Tensors = dict[str, NDArray[Any]]  # the inputs of one request
Call = Callable[[], Any]  # it makes the next request


class _Servers(NamedTuple):
    """Triton answers a lone request soonest with one instance of the model, and most requests with one for each."""

    psgpu: Server
    triton: Server
    triton_for_load: Server
    pytriton: Server


class _Caller:
    """Sends the requests in turn, over a connection of its own."""

    def __init__(self, client: Any, requests: Sequence[list[Any]], outputs: list[Any] | None = None) -> None:
        self._client = client
        self._requests = itertools.cycle(requests)
        self._outputs = outputs
        self.reply: Any = None  # the last one

    def __call__(self) -> NDArray[np.float32]:
        self.reply = self._client.infer(MODEL_NAME, next(self._requests), outputs=self._outputs)
        return self.reply.as_numpy("prediction")


def _parts(candidates: int) -> list[slice]:
    """Return the rows of each request."""
    return [slice(start, start + candidates) for start in range(0, ROWS, candidates)][:_MOST_REQUESTS]


def _raw_columns(table: pa.Table) -> Tensors:
    """Every column has a value for each candidate, so none is broadcast."""
    tensors: Tensors = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        values = column.to_pylist()
        if pa.types.is_string(column.type):
            tensors[name] = np.array([value or "" for value in values], object)
            continue
        tensors[name] = np.array([value for value in values if value is not None], np.float32)
        if column.null_count:
            tensors[f"{name}.lengths"] = np.array([value is not None for value in values], np.int32)
    return tensors


def _filled(protocol: ModuleType, requests: Sequence[Tensors], **encoding: bool) -> list[list[Any]]:
    """Return each request as the inputs that `tritonclient.grpc` or `tritonclient.http` takes."""

    def filled_input(name: str, values: NDArray[Any]) -> Any:
        empty = protocol.InferInput(name, list(values.shape), np_to_triton_dtype(values.dtype))
        return empty.set_data_from_numpy(values, **encoding)

    return [[filled_input(name, values) for name, values in request.items()] for request in requests]


def _grpc_callers(stack: contextlib.ExitStack, server: Server, requests: list[list[Any]]) -> list[_Caller]:
    """Return one for each request in flight. Each begins at another request."""
    callers = []
    for first in range(0, len(requests), len(requests) // _IN_FLIGHT):
        client = stack.enter_context(tritonclient.grpc.InferenceServerClient(server.address))
        callers.append(_Caller(client, requests[first:] + requests[:first]))
    return callers


def _http_caller(stack: contextlib.ExitStack, server: Server, requests: Sequence[Tensors], binary: bool) -> _Caller:
    client = stack.enter_context(tritonclient.http.InferenceServerClient(server.http_address))
    outputs = [tritonclient.http.InferRequestedOutput("prediction", binary_data=binary)]
    return _Caller(client, _filled(tritonclient.http, requests, binary_data=binary), outputs)


def _dense_model_alone(home: Path, requests: Sequence[Tensors]) -> Call:
    import torch

    from psgpu.checkpoint.manifest import open_checkpoint
    from psgpu.models.batch import Batch
    from psgpu.scoring.trained_model import TrainedModel

    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    module = TrainedModel(open_checkpoint(home / "out")).module
    batches = []
    for request in requests:
        embeddings, dense = map(torch.from_numpy, request.values())
        batches.append(Batch((embeddings,), dense, label=torch.zeros(len(dense)), weight=torch.ones(len(dense))))
    in_turn = itertools.cycle(batches)
    return lambda: module(next(in_turn))


def _times_for(seconds: float, call: Call) -> list[float]:
    end = time.perf_counter() + seconds
    times = [seconds_of(call)]
    while time.perf_counter() < end:
        times.append(seconds_of(call))
    return times


def _latencies(calls: dict[str, Call]) -> Figures:
    """One request is in flight. The contenders take short turns, so a slow spell of the machine hits all."""
    times = defaultdict(list)
    for _ in range(_TURNS):
        for name, call in calls.items():
            call()  # it has been idle
            times[name] += _times_for(_LATENCY_SECONDS, call)
    return {f"{name}_p50_ms": 1e3 * float(np.median(own)) for name, own in times.items()}


def _rates(callers: dict[str, list[_Caller]]) -> Figures:
    """Each caller has a thread, and sends a request as soon as it has the last one's reply."""
    answered: dict[str, int] = defaultdict(int)
    seconds: dict[str, float] = defaultdict(float)
    with ThreadPoolExecutor(_IN_FLIGHT) as pool:
        for _ in range(_TURNS):
            for name, own in callers.items():
                began = time.perf_counter()
                answered[name] += sum(pool.map(lambda call: len(_times_for(_LOAD_SECONDS, call)), own))
                seconds[name] += time.perf_counter() - began
    return {f"{name}_rate": answered[name] / seconds[name] for name in callers}


def _check_same_scores(calls: dict[str, Call]) -> None:
    """All must be at their first request. This also warms them up."""
    for _ in range(_COMPARED_REQUESTS):
        scores = {name: call() for name, call in calls.items()}
        for name, own in scores.items():
            np.testing.assert_allclose(own, scores["psgpu"], rtol=0, atol=1e-5, err_msg=name)


def _compare(servers: _Servers, raw: list[Tensors], ready: list[Tensors], dense: Call) -> Figures:
    with contextlib.ExitStack() as stack:
        raw_inputs = _filled(tritonclient.grpc, raw)
        ready_inputs = _filled(tritonclient.grpc, ready)
        callers = {
            "psgpu": _grpc_callers(stack, servers.psgpu, raw_inputs),
            "triton": _grpc_callers(stack, servers.triton_for_load, ready_inputs),
            "pytriton": _grpc_callers(stack, servers.pytriton, ready_inputs),
        }
        calls: dict[str, Call] = {
            "psgpu": callers["psgpu"][0],
            "triton": _grpc_callers(stack, servers.triton, ready_inputs)[0],
            "pytriton": callers["pytriton"][0],
            "psgpu_http": _http_caller(stack, servers.psgpu, raw, binary=True),
            "triton_http": _http_caller(stack, servers.triton, ready, binary=True),
            "psgpu_json": _http_caller(stack, servers.psgpu, raw, binary=False),
        }
        _check_same_scores(calls)

        reply = callers["psgpu"][0].reply.get_response().SerializeToString()
        bare = stack.enter_context(started("tools.bench.servers", "fixed_reply", json.dumps({"reply": reply.hex()})))
        callers["bare"] = _grpc_callers(stack, bare, raw_inputs)
        return _latencies(calls | {"bare": callers["bare"][0], "dense": dense}) | _rates(callers)


def beside_triton(hidden: list[int]) -> Figures:
    """psgpu gets the raw columns, and Triton the model's inputs ready-made."""
    home = trained(hidden)
    table = new_rows()
    inputs = model_inputs(home)
    figures = {"known_share": inputs.known_share}
    with (
        started("psgpu.cli.score", "--load", home / "out", "--http-listen", "127.0.0.1:0") as psgpu,
        triton_server(exported(home), instances=1) as triton,
        triton_server(exported(home), instances=_IN_FLIGHT) as triton_for_load,
        pytriton_server(exported(home)) as pytriton,
    ):
        servers = _Servers(psgpu, triton, triton_for_load, pytriton)
        for candidates in CANDIDATES:
            raw = [_raw_columns(table[part]) for part in _parts(candidates)]
            ready = [{name: values[part] for name, values in inputs.arrays.items()} for part in _parts(candidates)]
            measured = _compare(servers, raw, ready, dense=_dense_model_alone(home, ready))
            figures |= {f"{candidates}_{name}": value for name, value in measured.items()}
    return figures


def during_deltas(hidden: list[int]) -> Figures:
    """Time requests from when each of a job's deltas appears until it is served, and between those spells.

    The sizes of request take turns, a delta each.
    """
    base, *deltas = sorted((trained(hidden) / "published").glob("0*"))
    table = new_rows()
    times = defaultdict(list)
    with tempfile.TemporaryDirectory(dir=WORK) as followed, contextlib.ExitStack() as stack:
        _publish(base, Path(followed))
        server = stack.enter_context(started("psgpu.cli.score", "--follow", followed))
        client = stack.enter_context(tritonclient.grpc.InferenceServerClient(server.address))
        callers = {}
        for candidates in CANDIDATES:
            requests = [_raw_columns(table[part]) for part in _parts(candidates)]
            callers[candidates] = _Caller(client, _filled(tritonclient.grpc, requests))
            _times_for(_IDLE_SECONDS, callers[candidates])  # to warm up
        for delta, (candidates, caller) in zip(deltas, itertools.cycle(callers.items())):
            times[f"{candidates}_idle"] += _times_for(_IDLE_SECONDS, caller)
            _publish(delta, Path(followed))
            times[f"{candidates}_delta"] += _times_until_served(caller, int(delta.name))
    figures: Figures = {}
    for name, own in times.items():
        figures[f"{name}_requests"] = len(own)
        figures[f"{name}_p99_ms"] = 1e3 * float(np.percentile(own, 99))
        figures[f"{name}_longest_ms"] = 1e3 * max(own)
    return figures


def _publish(publication: Path, followed: Path) -> None:
    staging = shutil.copytree(publication, followed / ".staging", copy_function=os.link)
    staging.rename(followed / publication.name)


def _times_until_served(caller: _Caller, number: int) -> list[float]:
    deadline = time.monotonic() + _DELTA_SECONDS
    times = []
    while int(caller.reply.get_response().model_version) != number:
        assert time.monotonic() < deadline, f"publication {number} is not served"
        times.append(seconds_of(caller))
    return times + [seconds_of(caller) for _ in range(_CALLS_AFTER_DELTA)]


if __name__ == "__main__":
    run_probe(beside_triton, during_deltas)
