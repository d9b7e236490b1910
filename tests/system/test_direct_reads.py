import errno
import os

import numpy as np
import pytest

from psgpu.system.direct_reads import ALIGNMENT, Reader, open_direct


@pytest.mark.parametrize("is_asynchronous", [True, False])
def test_requests_give_their_bytes_or_their_error(tmp_path, is_asynchronous):
    content = np.random.default_rng(0).bytes(10 * ALIGNMENT + 7)
    (tmp_path / "file").write_bytes(content)
    handle = open_direct(str(tmp_path / "file"))
    not_for_reading = os.open(tmp_path / "file", os.O_WRONLY)
    reader = Reader(is_asynchronous)
    pages = [(handle, 3, 2, 0), (handle, 10, 1, 2), (not_for_reading, 0, 1, 3), (handle, 0, 1, 4), (handle, 20, 1, 5)]
    reader.requests[:5] = np.array(pages) * [1, ALIGNMENT, ALIGNMENT, ALIGNMENT]
    assert reader.read(5).tolist() == [2 * ALIGNMENT, 7, -errno.EBADF, ALIGNMENT, 0]
    assert reader.buffer[: 2 * ALIGNMENT + 7].tobytes() == content[3 * ALIGNMENT : 5 * ALIGNMENT] + content[-7:]
    assert reader.buffer[4 * ALIGNMENT : 5 * ALIGNMENT].tobytes() == content[:ALIGNMENT]
    os.close(handle)
    os.close(not_for_reading)
