"""Pulling, pushing and maintaining tables through their servers."""

import os
import sys

# gRPC's handlers for a fork now and then hang the child, or a call of the parent, and the relay makes them needless.
# If the program has loaded gRPC for something else, that may rely on them.
if "grpc" not in sys.modules:
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
