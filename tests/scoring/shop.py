"""A made-up shop's click log, and the clients that ask a scoring server about it."""

import contextlib
import json
import subprocess
import urllib.request
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch

from psgpu.config.predict_options import PredictConfig
from psgpu.config.score_options import ScoreConfig
from psgpu.job.launch import predict
from psgpu.scoring.service.score_server import ScoreServer
from tests.running import address_of, program, started, train_here

FEATURES = {
    "sparse": "user,item,history,tags",
    "dense": "price,vector",
    "share": "history=item",
    "sequence": "history:4",
}
INPUTS = ["user", "item", "history", "tags", "price", "vector"]


def clicks(rows, seed, values=20):
    """A tenth of the users and the prices are missing. With more `values`, there are keys that training never saw."""
    rng = np.random.default_rng(seed)

    def with_gaps(cells):
        return [None if rng.random() < 0.1 else cell for cell in cells]

    return pa.table(
        {
            "click": rng.integers(0, 2, rows),
            "buy": rng.integers(0, 2, rows),
            "user": with_gaps(f"u{user}" for user in rng.integers(0, values, rows)),
            "item": rng.integers(0, values, rows),
            "history": [rng.integers(0, values, count) for count in rng.integers(0, 7, rows)],
            "tags": [[f"tag é{tag}" for tag in rng.integers(0, values, count)] for count in rng.integers(0, 3, rows)],
            "price": with_gaps(rng.random(rows) * 100),
            "vector": list(rng.normal(size=(rows, 2))),
        }
    )


def trained(directory, **options):
    """Train a small model on the shop's log, and return the job's output."""
    directory.mkdir(exist_ok=True)
    pyarrow.parquet.write_table(clicks(400, seed=0), directory / "train.parquet")
    defaults = {"label": "click", "batch_size": 50, "dense_lr": 0.01, "sparse_lr": 0.5, **FEATURES}
    train_here(train=directory / "train.parquet", output=directory / "out", **(defaults | options))
    return directory / "out"


def batch_predictions(checkpoint, table, directory):
    """Return what psgpu-predict writes for the table, by column."""
    directory.mkdir()
    pyarrow.parquet.write_table(table, directory / "data.parquet")
    settings = {"workers": 0, "device": "cpu", "threads_per_worker": 1}
    predict(PredictConfig(checkpoint=checkpoint, data=directory / "data.parquet", output=directory / "out", **settings))
    written = pyarrow.parquet.read_table(directory / "out/predictions.parquet")
    return {name: written[name].to_numpy() for name in written.column_names if name.startswith("prediction")}


def arrays_of(table):
    """Return the inputs as NumPy arrays. A missing text is empty, and a missing number has the length 0."""
    columns = table.to_pydict()
    return {
        "user": np.array([(user or "").encode() for user in columns["user"]], object),
        "item": np.array(columns["item"], np.int64),
        "history": np.array([item for items in columns["history"] for item in items], np.int32),
        "history.lengths": np.array([len(items) for items in columns["history"]], np.int64),
        "tags": np.array([tag.encode() for tags in columns["tags"] for tag in tags], object),
        "tags.lengths": np.array([len(tags) for tags in columns["tags"]], np.int32),
        "price": np.array([price for price in columns["price"] if price is not None], np.float64),
        "price.lengths": np.array([price is not None for price in columns["price"]], np.int64),
        "vector": np.array(columns["vector"], np.float32).reshape(-1, 2),
    }


def json_of(table):
    """Return a request as a person would write it, with null for what is missing."""
    columns = table.to_pydict()
    inputs = [{"name": "vector", "datatype": "FP32", "shape": [len(table), 2], "data": columns["vector"]}]
    for name, datatype in (("user", "BYTES"), ("item", "INT64"), ("price", "FP32")):
        inputs.append({"name": name, "datatype": datatype, "shape": [len(table)], "data": columns[name]})
    for name, datatype in (("history", "INT64"), ("tags", "BYTES")):
        values = [value for own in columns[name] for value in own]
        lengths = [len(own) for own in columns[name]]
        inputs.append({"name": name, "datatype": datatype, "shape": [len(values)], "data": values})
        inputs.append({"name": f"{name}.lengths", "datatype": "INT64", "shape": [len(table)], "data": lengths})
    return {"inputs": inputs}


def triton(transport):
    """Return tritonclient's module for "grpc" or "http"."""
    return pytest.importorskip(f"tritonclient.{transport}")


def infer(transport, address, arrays, model="psgpu", client_options=None, **options):
    """Ask with tritonclient, and return its result."""
    module = triton(transport)
    inputs = []
    for name, array in arrays.items():
        inputs.append(module.InferInput(name, list(array.shape), module.np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array)
    with module.InferenceServerClient(address, **(client_options or {})) as client:
        return client.infer(model, inputs, **options)


def curl(url, body=None, *arguments):
    """Return the status and the reply's JSON. A body that is not bytes is sent as JSON."""
    words = [program("curl"), "--silent", "--noproxy", "*", "--write-out", "\n%{http_code}", *map(str, arguments), url]
    if body is not None:
        words += ["--data-binary", "@-"]
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
    reply, _, status = subprocess.run(words, input=body, capture_output=True, timeout=60).stdout.rpartition(b"\n")
    return int(status), json.loads(reply or "null")


@dataclass
class Scoring:
    """The addresses of a running server."""

    grpc: str
    http: str
    metrics_url: str
    process: subprocess.Popen | None = None

    def infer(self, transport, arrays, **options):
        return infer(transport, getattr(self, transport), arrays, **options)

    def curl(self, path, body=None, *arguments):
        return curl(f"http://{self.http}{path}", body, *arguments)

    def metrics(self):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        lines = direct.open(self.metrics_url).read().decode().splitlines()
        return {line.rpartition(" ")[0]: float(line.split()[-1]) for line in lines if not line.startswith("#")}


PORTS = {"http_listen": "127.0.0.1:0", "metrics_listen": "127.0.0.1:0"}


@contextlib.contextmanager
def scoring(**options):
    """Run psgpu-score during a `with` block."""
    with started("score", **PORTS, **options) as process:
        address = address_of(process)
        http, metrics = process.stdout.readline(), process.stdout.readline()
        assert http.startswith("http on ") and metrics.startswith("metrics on ")
        yield Scoring(address, http.split()[-1], metrics.split()[-1], process)


@contextlib.contextmanager
def scoring_here(**options):
    """Like `scoring`, in this process, which saves the import of torch."""
    threads = torch.get_num_threads()
    server = ScoreServer(ScoreConfig(**PORTS, **options))
    try:
        yield Scoring(server.address, server.http_address, f"http://{server.monitor.address}/metrics")
    finally:
        server.stop()
        torch.set_num_threads(threads)
