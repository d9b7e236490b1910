"""The process of a server that a job starts for itself."""

from psgpu.service.server import Server
from psgpu.worker.channel import Channel


def main(channel: Channel) -> None:
    channel.doing = "serving"
    config, descriptor = channel.receive()
    server = Server(config, descriptor, private=True)
    channel.send(server.address)
    server.wait()
