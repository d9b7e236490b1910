"""psgpu-serve"""

import signal
import sys
import threading

from psgpu.cli.command import parse_options, run_command
from psgpu.config.server_options import ServerConfig
from psgpu.system.machine import keep_freed_memory


def main() -> None:
    run_command(_serve)


def _serve() -> None:
    usage = "--fleet-desc FILE --listen HOST:PORT"
    config = parse_options(ServerConfig, "Serve one shard of the descriptor's sparse tables over gRPC.", usage)
    keep_freed_memory()
    sys.setswitchinterval(0.0002)  # the longest that a pull waits for a busy background thread
    from psgpu.server.server import Server

    server, stopping = Server(config), threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stopping.set())
    print(f"listening on {server.address}", flush=True)
    if server.monitor:
        print(f"metrics on http://{server.monitor.address}/metrics", flush=True)
    while not stopping.wait(0.2):  # a signal may land on any of gRPC's threads, which would not wake this one
        pass
    server.stop()


if __name__ == "__main__":
    main()
