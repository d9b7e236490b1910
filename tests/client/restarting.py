"""A server in this process that comes back at the same address."""

from psgpu.config.paddle.descriptor import plain_descriptor
from psgpu.config.server_options import ServerConfig
from psgpu.server.server import Server

VECTORS = plain_descriptor(4, "naive", rate=1, vector=True, spread=0)  # a weight is minus the sum of its gradients


class Restartable:
    def __init__(self, descriptor=VECTORS, **options):
        self._descriptor = descriptor
        self._options = options
        self._server = Server(ServerConfig(**options), descriptor)
        self.address = self._server.address

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.stop()

    def stop(self):
        if self._server:
            self._server.stop()
        self._server = None

    def restart(self, descriptor=None, **options):
        """The descriptor and the options hold for this start only."""
        self.stop()
        config = ServerConfig(**self._options | options, listen=self.address)
        self._server = Server(config, descriptor or self._descriptor)
