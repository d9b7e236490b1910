"""psgpu-serve"""

import signal
import sys
import threading

from psgpu.cli.command import parse_options
from psgpu.config.server_options import ServerConfig
from psgpu.process.standard_streams import excuse_lost_output
from psgpu.system.machine import keep_freed_memory, limit_heaps

_THREAD_SWITCH_SECONDS = 0.0002  # the longest that a pull waits for a busy background thread to release the GIL
_SIGNAL_POLL_SECONDS = 0.2
_HEAPS = 4  # a crowd of stalled calls spreads the work over all there are, and each then keeps its own buffers


def run() -> None:
    usage = "(--fleet-desc FILE | --load DIR | --follow DIR | --data-dir DIR) --listen HOST:PORT"
    config = parse_options(ServerConfig, "Serve one shard of the descriptor's sparse tables over gRPC.", usage)
    keep_freed_memory()
    limit_heaps(_HEAPS)
    sys.setswitchinterval(_THREAD_SWITCH_SECONDS)
    from psgpu.server.server import Server  # only here, so that --help is quick

    server = Server(config)
    stopping = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stopping.set())
    print(f"listening on {server.address}", flush=True)
    if server.monitor:
        print(f"metrics on http://{server.monitor.address}/metrics", flush=True)
    excuse_lost_output()
    # A signal may land on any of gRPC's threads, which would not wake this one from a wait without a limit.
    while not stopping.wait(_SIGNAL_POLL_SECONDS):
        pass
    server.stop()
