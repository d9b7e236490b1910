"""The program that a launcher on the stand-in starts in place of psgpu's worker."""

from psgpu.process.channel import SocketChannel
from psgpu.worker import main as worker
from tools.stand_in_cuda.installation import installed
from tools.stand_in_cuda.settings import Settings


def main(channel: SocketChannel) -> None:
    with installed(Settings.from_environment()):
        worker.main(channel)
