"""psgpu-score"""

from psgpu.cli.command import parse_options
from psgpu.cli.until_stopped import announce_and_wait, tune_for_serving
from psgpu.config.score_options import ScoreConfig


def run() -> None:
    description = "Score requests of raw columns, by the Open Inference Protocol over gRPC and HTTP."
    config = parse_options(ScoreConfig, description, "(--load CHECKPOINT | --follow DIR) --listen HOST:PORT")
    tune_for_serving()
    from psgpu.scoring.service.score_server import ScoreServer  # only here, so that --help is quick

    server = ScoreServer(config)
    lines = [f"listening on {server.address}"]
    if server.http_address:
        lines.append(f"http on {server.http_address}")
    if server.monitor:
        lines.append(f"metrics on http://{server.monitor.address}/metrics")
    announce_and_wait(lines)
    server.stop()
