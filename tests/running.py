"""Running psgpu's commands as real processes, and reading what they wrote."""

import contextlib
import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow
import pytest
import safetensors.numpy

import psgpu
from psgpu.checkpoint.contents import rows_of
from psgpu.checkpoint.manifest import ROOT_SCOPE, open_checkpoint
from psgpu.checkpoint.row_files import read_shard
from psgpu.table.layout import Layout
from tests.reference import assert_same_lines, lines_of

DEVICE = os.environ.get("PSGPU_TEST_DEVICE", "cpu")
ROOT = Path(__file__).parent.parent
MODELS = Path(__file__).with_name("user_models.py")


def command(name, *words, **options):
    arguments = [sys.executable, "-m", f"psgpu.cli.{name}", *map(str, words)]
    for key, value in options.items():
        flag = key.replace("_", "-")
        if isinstance(value, bool):
            arguments.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None:
            arguments += [f"--{flag}", *map(str, value if isinstance(value, list) else [value])]
    return arguments


def run(name, *words, status=0, env=None, **options):
    done = subprocess.run(
        command(name, *words, **options), capture_output=True, text=True, timeout=400, env=os.environ | (env or {})
    )
    assert done.returncode == status, done.stderr
    return done


def train(**options):
    """Returns the summary."""
    run("train", **{"device": DEVICE, "threads_per_worker": 1} | options)
    return json.loads((Path(options["output"]) / "summary.json").read_text())


def train_here(**options):
    """Without a worker process, which is several times as quick."""
    return psgpu.train(psgpu.JobConfig(**{"workers": 0, "device": "cpu", "threads_per_worker": 1} | options)).metrics


def refusal(name, *words, status=2, **options):
    """The one message of a command that fails."""
    errors = run(name, *words, status=status, **options).stderr
    assert "Traceback" not in errors and errors.count(": error: ") == 1, errors
    return errors.split(": error: ")[1].strip()


def _hear_ctrl_c():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs inherit that it is ignored


@contextlib.contextmanager
def started(name, **options):
    with subprocess.Popen(
        command(name, **options), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, preexec_fn=_hear_ctrl_c
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def address_of(server):
    assert select.select([server.stdout], [], [], 120)[0], "the server did not start"
    line = server.stdout.readline()
    assert line.startswith("listening on "), server.stderr.read()
    return line.split()[-1]


@contextlib.contextmanager
def serving(shards=1, **options):
    """Gives the addresses, joined by commas."""
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(started("serve", shard=f"{i}/{shards}", **options)) for i in range(shards)]
        yield ",".join(map(address_of, servers))


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.02)


def children_of(process):
    """Process ids in starting order: workers, then servers."""
    return [int(pid) for pid in Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def saved_lines(output, table=0):
    checkpoint = open_checkpoint(output)
    layout = Layout.of(checkpoint.descriptor().tables[table])
    batches = read_shard(checkpoint, checkpoint.manifest.tables[table], layout, 0, 1)
    return {key: line for batch in batches for key, line in lines_of(layout, batch.keys, batch.rows).items()}


def saved_history(output):
    checkpoint = open_checkpoint(output)
    batches = rows_of(checkpoint, checkpoint.descriptor().tables[0])
    return {key: row for batch in batches for key, row in zip(batch.keys.tolist(), batch.history.tolist(), strict=True)}


def saved_scope(output):
    return safetensors.numpy.load(open_checkpoint(output).read(ROOT_SCOPE))


def assert_same_model(first, second, tolerance=1e-5):
    """Tolerance 0 asks for the same bits."""
    assert_same_lines(saved_lines(first), saved_lines(second), tolerance, tolerance)
    if not tolerance:
        assert saved_history(first) == saved_history(second)
    ours, theirs = saved_scope(first), saved_scope(second)
    assert ours.keys() == theirs.keys()
    for name in ours:
        if not (tolerance and name.startswith("metrics/")):
            np.testing.assert_allclose(ours[name], theirs[name], rtol=tolerance, atol=tolerance, err_msg=name)


def published(directory):
    """What a reader of the newest base and the deltas after it ends with: each key's show, click and weights."""
    rows = {}
    for path in sorted(Path(directory).glob("0*")):
        if open_checkpoint(path).manifest.kind == "base":
            rows = {}
        for file in sorted(path.glob("table-0-*.arrow"), key=lambda file: "deleted" not in file.name):
            for row in pyarrow.ipc.open_stream(file).read_all().to_pylist():
                rows.pop(row["key"], None)
                if "show" in row:
                    rows[row["key"]] = [row["show"], row["click"], row["embed_w"], *row["embedx"]]
    return rows


def in_network(*words):
    """A command with a loopback of its own, for torch's stores, which listen on every interface."""
    return [*isolated("net"), "sh", "-c", f'{program("ip")} link set lo up && exec "$@"', "sh", *map(str, words)]


def program(name):
    found = shutil.which(name, path=f"{ROOT}/build/programs/bin:{os.environ['PATH']}:/usr/sbin:/sbin")
    return found or pytest.skip(f"{name} is not installed; `make programs` gets it")


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def isolated(*kinds):
    """The start of a command that runs in namespaces of its own."""
    prefix = ["unshare", *["--map-root-user"] * bool(os.geteuid()), *(f"--{kind}" for kind in kinds)]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("this machine does not allow namespaces")
    return prefix


def dump_lines(directory):
    return [line for path in sorted(Path(directory).glob("part-*")) for line in path.read_text().splitlines()]


def dumped(directory):
    """Instance id to field to the text of its values. No id may come twice."""
    rows = [line.split("\t") for line in dump_lines(directory) if not line.startswith("(")]
    found = {row[0]: {field.split(":")[0]: field.split(":")[2] for field in row[2:]} for row in rows}
    assert len(found) == len(rows)
    return found
