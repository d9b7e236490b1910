"""Recording a function's work on the GPU, so that it can be queued again without running the function.

A CUDA graph cannot hold every collective: gloo works on the host, and a user's hook may do anything. So a recording is
a list of graphs with the collectives between them. With one worker it is a single graph.
"""

import contextlib
import gc
import threading
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

import torch

Result = TypeVar("Result")
Action = Callable[[], None]

_this_thread = threading.local()


def is_capturing() -> bool:
    """Whether the calling thread is making a `Recording`. Its tensors then hold no values yet."""
    return hasattr(_this_thread, "capture")


def between_graphs(action: Action) -> None:
    """Run the action or, while capturing, have every replay run it. It must write its results in place."""
    if is_capturing():
        _this_thread.capture.interpose(action)
    else:
        action()


class Recording(Generic[Result]):
    """The work that a function queues on the current stream, with its shapes, addresses and scalars."""

    def __init__(self, function: Callable[[], Result]) -> None:
        """Call the function once. The GPU does none of its work until `replay`."""
        # A graph's memory is apart from what the allocator has cached, which cannot be released while capturing.
        torch.cuda.empty_cache()
        with _capturing() as capture:
            self._result = function()
        self._actions = capture.actions

    def replay(self) -> Result:
        """Queue the work. The result is the same tensors each time, which the next replay overwrites."""
        for action in self._actions:
            action()
        return self._result


class _Capture:
    def __init__(self) -> None:
        self.actions: list[Action] = []
        self._pool = torch.cuda.graph_pool_handle()  # shared, as tensors live on from one graph into the next
        self._begin_graph()

    def interpose(self, action: Action) -> None:
        self.end_graph()
        self.actions.append(action)
        self._begin_graph()

    def end_graph(self) -> None:
        self._graph.capture_end()
        self.actions.append(self._graph.replay)

    def _begin_graph(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        # By default, the work of the feed's threads on their own streams would end the capture.
        self._graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")


@contextlib.contextmanager
def _capturing() -> Iterator[_Capture]:
    with contextlib.ExitStack() as afterwards:
        if gc.isenabled():  # the collector might destroy some old graph, and that would spoil this one
            gc.disable()
            afterwards.callback(gc.enable)
        capture = _Capture()
        _this_thread.capture = capture
        afterwards.callback(delattr, _this_thread, "capture")
        try:
            yield capture
        except BaseException:
            with contextlib.suppress(RuntimeError):  # CUDA may have given the capture up
                capture.end_graph()
            raise
        capture.end_graph()
