"""Which line of the program under test has led to a call of the stand-in."""

import inspect
import os
from pathlib import Path

_ROOT = f"{Path(__file__).parents[2]}{os.sep}"
_LIBRARIES = ("tools.stand_in_cuda", "torch", "triton", "contextlib")


def calling_place() -> str:
    """Return file:line of the nearest caller that is neither the stand-in nor a library below it."""
    frame = inspect.currentframe()
    while frame is not None:
        if not frame.f_globals.get("__name__", "").startswith(_LIBRARIES):
            return f"{frame.f_code.co_filename.removeprefix(_ROOT)}:{frame.f_lineno}"
        frame = frame.f_back
    return "unknown"
