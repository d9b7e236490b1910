"""The fuzz tests prove nothing unless the guard page works."""

import signal
import subprocess
import sys

import pytest

_READ_AT = """
import ctypes, sys
import numpy as np
from tests.guard_page import guarded_allocations

with guarded_allocations():
    array = np.empty(1000, np.uint8)
ctypes.string_at(array.ctypes.data + int(sys.argv[1]), 1)
"""


@pytest.mark.parametrize(("offset", "status"), [(999, 0), (1000, -signal.SIGSEGV)])
def test_the_first_byte_past_an_array_kills_the_process(tmp_path, offset, status):
    assert subprocess.run([sys.executable, "-c", _READ_AT, str(offset)], cwd=tmp_path).returncode == status
