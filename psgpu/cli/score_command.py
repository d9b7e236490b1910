"""psgpu-score"""

from psgpu.cli.command import parse_options
from psgpu.cli.help_texts import SCORE
from psgpu.cli.until_stopped import announce_and_wait, tune_for_serving
from psgpu.config.score_options import ScoreConfig


def run() -> None:
    config = parse_options(ScoreConfig, SCORE)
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
