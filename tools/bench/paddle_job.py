"""Paddle's parameter server on W: one server, and one trainer with two threads.

Its trainer listens on the host name's address, so both run in a network namespace that has only loopback.
"""

import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
import time
import traceback
from typing import Any

from tools.bench.probe import WORK, Figures, probe_command, run_probe, timing_processes
from tools.bench.workloads import DENSE, W

_THREADS = 2
_POLL_SECONDS = 1
_SIOCSIFFLAGS = 0x8914  # the ioctl that sets a network interface's flags
_UP_AND_RUNNING = 0x41


def _define_program(hidden: list[int]) -> list[Any]:
    """Make the model Paddle's default program, and return its input variables in the order of the files."""
    import paddle
    from paddle import static
    from paddle.distributed import fleet

    paddle.enable_static()
    fleet.init()
    label = static.data("label", [-1, 1], "int64")
    dense = static.data("dense", [-1, DENSE], "float32")
    slots = [static.data(str(slot + 1), [-1, 1], "int64") for slot in range(W.slots)]
    click = paddle.cast(label, "float32")
    show = paddle.ones_like(click)
    show.stop_gradient = click.stop_gradient = True
    entry = paddle.distributed.ShowClickEntry(show.name, click.name)
    shared = paddle.ParamAttr(name="embedding")
    pooled = [static.nn.sparse_embedding(slot, [1 << 30, 9], entry=entry, param_attr=shared) for slot in slots]
    layer = paddle.concat([*(paddle.reshape(part, [-1, 9]) for part in pooled), dense], axis=1)
    for size in hidden:
        layer = static.nn.fc(layer, size, activation="relu")
    loss = paddle.nn.functional.binary_cross_entropy_with_logits(static.nn.fc(layer, 1), click)
    strategy = fleet.DistributedStrategy()
    strategy.a_sync = True
    table = {"sparse_optimizer": "adagrad", "sparse_embedx_dim": 8, "sparse_embedx_threshold": 0}
    strategy.fleet_desc_configs = {"use_cvm": False, "embedding": table}
    fleet.distributed_optimizer(paddle.optimizer.Adam(0.001), strategy).minimize(loss)
    return [label, dense, *slots]


def server(hidden: list[int], resave: str = "") -> Figures:
    from paddle.distributed import fleet

    _define_program(hidden)
    fleet.init_server()
    fleet.run_server()
    return {}


def trainer(hidden: list[int], resave: str = "") -> Figures:
    """`rate` runs from text on disk to the last push having reached the server, without start-up and saving."""
    import paddle
    from paddle.distributed import fleet

    inputs = _define_program(hidden)
    executor = paddle.static.Executor(paddle.CPUPlace())
    executor.run(paddle.static.default_startup_program())
    fleet.init_worker()
    if resave:
        client = fleet.fleet._runtime_handle._worker
        client.load_one_table(0, f"{resave}/ours", 0)
        client.save_one_model(0, f"{resave}/theirs", 0)
        return {"rate": 0}
    dataset = paddle.distributed.InMemoryDataset()
    dataset.init(batch_size=4096, thread_num=_THREADS, use_var=inputs, pipe_command="cat")
    dataset.set_filelist([str(path) for path in sorted((WORK / "w/data").iterdir())])
    began = time.perf_counter()
    dataset.load_into_memory()
    loaded = time.perf_counter()
    executor.train_from_dataset(paddle.static.default_main_program(), dataset)
    fleet.fleet._runtime_handle._worker.client_flush()
    ended = time.perf_counter()
    samples = W.files * W.lines
    return {
        "rate": samples / (ended - began),
        "seconds": ended - began,
        "step_rate": samples / (ended - loaded),
        "parse_rate": samples / (loaded - began) / _THREADS,
    }


def inside(hidden: list[int], resave: str = "") -> Figures:
    """Within the new namespaces: bring loopback up, run the server and the trainer, and return the latter's figures."""
    with socket.socket() as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _UP_AND_RUNNING))
    socket.sethostname("localhost")
    environment = os.environ | {
        "MKL_DEBUG_CPU_TYPE": "5",
        "OMP_NUM_THREADS": "1",
        "CPU_NUM": str(_THREADS),
        "PADDLE_PSERVERS_IP_PORT_LIST": "127.0.0.1:36001",
        "PADDLE_TRAINER_ENDPOINTS": "127.0.0.1:36002",
        "PADDLE_TRAINERS_NUM": "1",
        "PADDLE_TRAINER_ID": "0",
        "POD_IP": "127.0.0.1",
        "PADDLE_PORT": "36001",
    }

    def start(probe: str, role: str, stdout: Any) -> "subprocess.Popen[str]":
        command = probe_command(f"paddle_job:{probe}", {"hidden": hidden, "resave": resave})
        return subprocess.Popen(command, env=environment | {"TRAINING_ROLE": role}, cwd=WORK, text=True, stdout=stdout)

    with timing_processes() as spent:
        server_process = start("server", role="PSERVER", stdout=sys.stderr)
        trainer_process = start("trainer", role="TRAINER", stdout=subprocess.PIPE)
        try:
            figures = _figures_of(trainer_process, server_process)
        finally:
            for process in (server_process, trainer_process):
                process.kill()
                process.wait()
    return figures | spent


def _figures_of(trainer_process: "subprocess.Popen[str]", server_process: "subprocess.Popen[str]") -> Figures:
    """Wait for the trainer's figures. Raises if either process fails, as the other would wait for ever."""
    while True:
        try:
            printed, _ = trainer_process.communicate(timeout=_POLL_SECONDS)
            break
        except subprocess.TimeoutExpired:
            if server_process.poll() is not None:
                raise RuntimeError(f"Paddle's server exited with status {server_process.returncode}") from None
    if trainer_process.returncode:
        raise RuntimeError(f"Paddle's trainer exited with status {trainer_process.returncode}")
    return next(json.loads(line) for line in printed.splitlines() if line.startswith('{"rate"'))


def paddle_job(hidden: list[int], resave: str = "") -> Figures:
    """With `resave`, do not train, but load that directory's table `ours` and save it again as `theirs`."""
    unshare = ["unshare", "--net", "--uts", "--pid", "--fork", "--kill-child"]
    if os.geteuid() != 0:
        unshare.append("--map-root-user")
    command = probe_command("paddle_job:inside", {"hidden": hidden, "resave": resave})
    done = subprocess.run(unshare + command, stdout=subprocess.PIPE, timeout=300, check=True)
    return json.loads(done.stdout.splitlines()[-1])


if __name__ == "__main__":
    # Paddle's threads keep a process from ending in the usual way, even after an error.
    try:
        run_probe(paddle_job, inside, server, trainer)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
