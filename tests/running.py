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
from psgpu.checkpoint.rows.stored_rows import read_shard
from psgpu.table.layout import Layout
from tests.reference import assert_same_lines, lines_of

DEVICE = os.environ.get("PSGPU_TEST_DEVICE", "cpu")
ROOT = Path(__file__).parent.parent
MODELS = Path(__file__).with_name("user_models.py")

# Options under which rounding stays small, so that jobs on different layouts can be compared.
SMOOTH_SGD = {"model": f"{MODELS}:Smooth", "dense_optimizer": "sgd", "dense_lr": 0.1, "stat_vars": "clicks"}


def command(name, *words, **options):
    """Return the command line of psgpu-NAME. An option of None is left out, and a list gives several values."""
    arguments = [sys.executable, "-m", f"psgpu.cli.{name}", *map(str, words)]
    for key, value in options.items():
        flag = key.replace("_", "-")
        if isinstance(value, bool):
            arguments.append(f"--{flag}" if value else f"--no-{flag}")
        elif isinstance(value, list):
            arguments += [f"--{flag}", *map(str, value)]
        elif value is not None:
            arguments += [f"--{flag}", str(value)]
    return arguments


def run(name, *words, status=0, env=None, **options):
    """Run a command to its end, and assert its exit status. `env` is added to the environment."""
    environment = os.environ | (env or {})
    done = subprocess.run(
        command(name, *words, **options), capture_output=True, text=True, timeout=400, env=environment
    )
    assert done.returncode == status, done.stderr
    return done


def train(**options):
    """Run psgpu-train, and return its summary."""
    defaults = {"device": DEVICE, "threads_per_worker": 1}
    run("train", **(defaults | options))
    return summary_of(options["output"])


def train_here(**options):
    """Like `train`, without a worker process, which is several times as quick."""
    defaults = {"workers": 0, "device": "cpu", "threads_per_worker": 1}
    return psgpu.train(psgpu.JobConfig(**(defaults | options))).metrics


def summary_of(output):
    return json.loads((Path(output) / "summary.json").read_text())


def refusal(name, *words, status=2, **options):
    """Return the one message of a command that must fail."""
    errors = run(name, *words, status=status, **options).stderr
    assert "Traceback" not in errors and errors.count(": error: ") == 1, errors
    return errors.split(": error: ")[1].strip()


def _let_children_hear_ctrl_c():
    """A shell's background job ignores SIGINT, and its children inherit that. They do not inherit a handler.

    `preexec_fn` cannot do this: it makes Popen fork, and gRPC may abort in the fork of a process with open channels.
    """
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@contextlib.contextmanager
def in_background(arguments, **popen_options):
    """Start a process whose output is captured, and kill it at the end of the block."""
    _let_children_hear_ctrl_c()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(arguments, text=True, **(pipes | popen_options)) as process:
        try:
            yield process
        finally:
            process.kill()


def started(name, **options):
    """Run one of psgpu's commands during a `with` block."""
    return in_background(command(name, **options))


def address_of(server):
    """Wait until a server listens, and return its address."""
    assert select.select([server.stdout], [], [], 120)[0], "the server did not start"
    line = server.stdout.readline()
    assert line.startswith("listening on "), server.stderr.read()
    return line.split()[-1]


@contextlib.contextmanager
def serving(shards=1, **options):
    """Run a server for each shard, and give their addresses, joined by commas."""
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(started("serve", shard=f"{i}/{shards}", **options)) for i in range(shards)]
        yield ",".join(map(address_of, servers))


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.02)


def pausing_config(gate, step):
    """Write a file for --config that makes each worker add a line to `gate` in this step, and wait for its removal."""
    path = gate.with_suffix(".toml")
    path.write_text(f'model_arg = {{ pause_at = {step}, gate = "{gate}" }}')
    return path


def wait_for_pause(job, gate, workers=1):
    """Wait until so many workers are at the gate. One that comes after its removal makes it anew, and stays."""

    def all_wait():
        return gate.exists() and len(gate.read_text().splitlines()) >= workers

    wait_until(lambda: all_wait() or job.poll() is not None)
    assert job.poll() is None, job.communicate()


def children_of(process):
    """Return the ids of a process's children in starting order, which for a job is workers, then servers."""
    return [int(pid) for pid in Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()]


def is_running(pid):
    try:
        after_name = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2]
    except OSError:
        return False
    state = after_name.split()[0]
    return state != "Z"  # a zombie has ended


def saved_lines(output, table=0):
    """Return the rows of the newest checkpoint in the form of `ReferenceTable.lines`."""
    checkpoint = open_checkpoint(output)
    layout = Layout.of(checkpoint.descriptor().tables[table])
    batches = read_shard(checkpoint, checkpoint.manifest.tables[table], layout, 0, 1)
    return {key: line for batch in batches for key, line in lines_of(layout, batch.keys, batch.rows).items()}


def saved_history(output):
    """Return the history of each key in the first table of the newest checkpoint."""
    checkpoint = open_checkpoint(output)
    batches = rows_of(checkpoint, checkpoint.descriptor().tables[0])
    return {key: row for batch in batches for key, row in zip(batch.keys.tolist(), batch.history.tolist(), strict=True)}


def saved_scope(output):
    return safetensors.numpy.load(open_checkpoint(output).read(ROOT_SCOPE))


def assert_same_model(first, second, tolerance=1e-5):
    """Compare two outputs' rows and root scopes. Tolerance 0 asks for the same bits, in history and metrics too."""
    exact = tolerance == 0
    assert_same_lines(saved_lines(first), saved_lines(second), rtol=tolerance, atol=tolerance)
    if exact:
        assert saved_history(first) == saved_history(second)
    ours = saved_scope(first)
    theirs = saved_scope(second)
    assert ours.keys() == theirs.keys()
    for name in ours:
        if exact or not name.startswith("metrics/"):
            np.testing.assert_allclose(ours[name], theirs[name], rtol=tolerance, atol=tolerance, err_msg=name)


def assert_same_job(output, baseline):
    """Compare the models of two outputs, and the numbers that they dumped in training and evaluation."""
    assert_same_model(output, baseline)
    for phase in ("train", "eval"):
        ours = _dumped_numbers(output / "dump" / phase)
        theirs = _dumped_numbers(baseline / "dump" / phase)
        assert ours.keys() == theirs.keys()
        np.testing.assert_allclose([ours[ins_id] for ins_id in theirs], list(theirs.values()), atol=2e-5)


def _dumped_numbers(directory):
    return {
        ins_id: [float(value) for text in fields.values() for value in text.split(",")]
        for ins_id, fields in dumped(directory).items()
    }


def published(directory):
    """Return each key's show, click and weights after the newest base and the deltas that follow it."""
    rows = {}
    for publication in sorted(Path(directory).glob("0*")):
        if open_checkpoint(publication).manifest.kind == "base":
            rows = {}
        for row in _arrow_rows(publication.glob("table-0-*-deleted.arrow")):
            rows.pop(row["key"], None)
        for row in _arrow_rows(publication.glob("table-0-*[0-9].arrow")):
            rows[row["key"]] = [row["show"], row["click"], row["embed_w"], *row["embedx"]]
    return rows


def _arrow_rows(paths):
    return [row for path in paths for row in pyarrow.ipc.open_stream(path).read_all().to_pylist()]


def in_network(*words):
    """Give a command a network of its own with only loopback, as torch's stores listen on every interface."""
    return [*isolated("net"), "sh", "-c", f'{program("ip")} link set lo up && exec "$@"', "sh", *map(str, words)]


def program(name):
    """Return a program's path, or skip the test."""
    found = shutil.which(name, path=f"{ROOT}/build/programs/bin:{os.environ['PATH']}:/usr/sbin:/sbin")
    return found or pytest.skip(f"{name} is not installed; `make programs` gets it")


def free_ports(count):
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


def isolated(*kinds):
    """Return the start of a command that runs in new namespaces of these kinds, or skip the test."""
    prefix = ["unshare", *(f"--{kind}" for kind in kinds)]
    if os.geteuid() != 0:
        prefix.append("--map-root-user")
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("this machine does not allow namespaces")
    return prefix


def dump_lines(directory):
    return [line for path in sorted(Path(directory).glob("part-*")) for line in path.read_text().splitlines()]


def dumped(directory):
    """Return, by instance id and field, the text of the dumped values. No id may come twice."""
    samples = {}
    for line in dump_lines(directory):
        if line.startswith("("):  # a parameter's
            continue
        ins_id, _content, *fields = line.split("\t")
        assert ins_id not in samples
        parts = [field.split(":") for field in fields]  # name:count:values
        samples[ins_id] = {part[0]: part[2] for part in parts}
    return samples


def dumped_parameters(directory):
    """Return the text of each dumped parameter's values, by "worker,batch,name"."""
    lines = [line.removeprefix("(") for line in dump_lines(directory) if line.startswith("(")]
    return dict(line.split(")") for line in lines)
