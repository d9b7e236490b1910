"""The process of a server that a job, or `psgpu.serve`, starts for itself."""

from psgpu.process.channel import Channel
from psgpu.server.server import Server


def main(channel: Channel) -> None:
    channel.doing = "serving"
    server = Server(*channel.receive())
    channel.send(server.address)
    server.wait()
