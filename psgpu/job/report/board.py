"""Curves for TensorBoard.

Its own writer is not used: that has a thread, which prints a traceback when a write fails, and can then block others.
"""

import importlib.util
import os
import socket
import time
import uuid
from collections.abc import Mapping
from typing import Any

from psgpu.errors import InputError
from psgpu.system.storage import Local, locate


def check_tensorboard(directory: str) -> None:
    """Raise unless TensorBoard is installed and, if the directory is remote, can reach it."""
    if not importlib.util.find_spec("tensorboard"):
        raise InputError("--tensorboard needs an extra: pip install 'psgpu[tensorboard]'")
    if not isinstance(locate(directory), Local):
        try:
            _file_systems().exists(directory)
        except Exception as error:  # each of its file systems has errors of its own
            raise InputError(f"--tensorboard {directory}: {error}") from None


class Board:
    """A new file of events. Any exception may come from it, and it is of no use after one."""

    def __init__(self, directory: str) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        if isinstance(location := locate(directory), Local):
            directory = location.path
        name = f"events.out.tfevents.{int(time.time()):010d}.{socket.gethostname()}.{uuid.uuid4().hex[:8]}"
        _file_systems().makedirs(directory)
        self._file = RecordWriter(_file_systems().GFile(os.path.join(directory, name), "wb"))
        self._write(Event(wall_time=time.time(), file_version="brain.Event:2"))

    def add(self, values: Mapping[str, float], step: int) -> None:
        """Add a point to each of these curves."""
        from tensorboard.compat.proto import event_pb2, summary_pb2, types_pb2

        event = event_pb2.Event(wall_time=time.time(), step=step)
        for tag, value in values.items():
            point = event.summary.value.add(tag=tag)
            point.metadata.plugin_data.plugin_name = "scalars"
            point.metadata.data_class = summary_pb2.DATA_CLASS_SCALAR
            point.tensor.dtype = types_pb2.DT_FLOAT
            point.tensor.float_val.append(value)
        self._write(event)

    def close(self) -> None:
        self._file.close()

    def _write(self, event: Any) -> None:
        self._file.write(event.SerializeToString())
        self._file.flush()


def _file_systems() -> Any:
    from tensorboard.compat import tf

    return tf.io.gfile
