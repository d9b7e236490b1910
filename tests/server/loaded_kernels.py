"""Only the process from which `forked_server.py` forks imports this."""

from tests.server.forked_server import load_kernels

load_kernels()
