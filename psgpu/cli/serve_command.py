"""psgpu-serve"""

from psgpu.cli.command import parse_options
from psgpu.cli.help_texts import SERVE
from psgpu.cli.until_stopped import announce_and_wait, tune_for_serving
from psgpu.config.server_options import ServerConfig


def run() -> None:
    config = parse_options(ServerConfig, SERVE)
    tune_for_serving()
    from psgpu.server.server import Server  # only here, so that --help is quick

    server = Server(config)
    lines = [f"listening on {server.address}"]
    if server.monitor:
        lines.append(f"metrics on http://{server.monitor.address}/metrics")
    announce_and_wait(lines)
    server.stop()
