"""The process of a server that a job, or `psgpu.serve`, has started for itself."""

from psgpu.job.own_server import Listening, Serve
from psgpu.process.channel import SocketChannel
from psgpu.server.server import Server


def main(channel: SocketChannel) -> None:
    channel.doing = "serving"
    serve = channel.receive(Serve)
    server = Server(
        serve.config,
        descriptor=serve.descriptor,
        private=serve.token is not None,
        token=serve.token,
        waits_for_base=False,  # the program that waits for this server may be the one that is to publish
    )
    channel.send(Listening(server.address))
    server.wait()
