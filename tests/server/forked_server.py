"""Servers that start in a moment, as forks of a process that has loaded the kernels, and that can kill themselves."""

import itertools
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time

from psgpu.config.paddle.descriptor import plain_descriptor
from psgpu.config.server_options import ServerConfig
from psgpu.server.server import Server
from psgpu.system import direct_reads
from psgpu.system.storage import Local
from psgpu.tier.disk_tier import DiskTier
from psgpu.tier.segment_files import Segments

DESCRIPTOR = plain_descriptor(31, "naive", rate=1, spread=0)  # a weight is minus the sum of its gradients, up to 10
_FILE_EVENTS = ("open", "os.rename", "os.remove", "os.rmdir", "os.truncate")


def start(options, descriptor=DESCRIPTOR, kill_at_file_event=None, kill_in_compaction_after=None):
    """Return the process once it listens, or has died."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "tests.server.loaded_kernels"])
    listening = context.Event()
    arguments = (options, descriptor, kill_at_file_event, kill_in_compaction_after, listening)
    process = context.Process(target=_serve, args=arguments, daemon=True)
    process.start()
    while process.is_alive() and not listening.wait(0.01):
        pass
    return process


def load_kernels():
    with tempfile.TemporaryDirectory() as directory:
        DiskTier(Segments(Local(directory), fsync=None), 0).warm_up(DESCRIPTOR.tables[0], clients=True)
    direct_reads._idle_readers.clear()  # a fork would not have their contexts


def _serve(options, descriptor, kill_at_file_event, kill_in_compaction_after, listening):
    if kill_at_file_event is not None:
        _kill_before_file_event(str(options["data_dir"]), kill_at_file_event)
    server = Server(ServerConfig(**options), descriptor)
    listening.set()
    if kill_in_compaction_after is not None:
        tier = server._shard.state.tier
        while not (tier.bytes_moved or tier.segments_removed):
            time.sleep(0.0005)
        time.sleep(kill_in_compaction_after)
        os.kill(os.getpid(), signal.SIGKILL)
    threading.Event().wait()


def _kill_before_file_event(directory, number):
    """Count every opening, renaming and removing of a file in the directory."""
    numbers = itertools.count()

    def count(event, arguments):
        if event in _FILE_EVENTS and str(arguments[0]).startswith(directory) and next(numbers) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count)
