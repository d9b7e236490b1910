import contextlib
import threading

import pytest
import torch  # noqa: F401 (it loads the OpenMP library)

from psgpu.native.threads import OpenMpTeam, Pool


@pytest.fixture(params=[lambda: Pool(3, "test"), lambda: OpenMpTeam(3)], ids=["pool", "team"])
def threads(request):
    with contextlib.closing(request.param()) as threads:
        yield threads


def test_all_threads_work_at_once_and_results_keep_their_order(threads):
    meeting = threading.Barrier(3, timeout=60)

    def square(number):
        meeting.wait()
        return number * number

    assert threads.map(square, range(9)) == [number * number for number in range(9)]


def test_an_error_on_another_thread_reaches_the_caller(threads):
    meeting = threading.Barrier(3, timeout=60)
    caller = threading.get_ident()

    def fail_elsewhere(_):
        meeting.wait()
        if threading.get_ident() != caller:
            raise MemoryError("none left")

    with pytest.raises(MemoryError, match="none left"):
        threads.map(fail_elsewhere, range(3))


@pytest.mark.parametrize(("length", "sizes"), [(0, [0]), (7, [7]), (9, [4, 5]), (100, [33, 33, 34])])
def test_ranges_cover_all_and_none_is_too_small(threads, length, sizes):
    parts = [list(range(length)[part]) for part in threads.ranges(length, least=4)]
    assert [len(part) for part in parts] == sizes
    assert [number for part in parts for number in part] == list(range(length))
