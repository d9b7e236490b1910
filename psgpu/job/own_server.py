"""The process of a server that a job, or `psgpu.serve`, starts for itself."""

from psgpu.server.server import Server
from psgpu.worker.channel import Channel


def main(channel: Channel) -> None:
    channel.doing = "serving"
    server = Server(*channel.receive())
    channel.send(server.address)
    server.wait()
