import numpy as np

from psgpu.native.pages import Pages


def test_pages_keep_their_content_with_or_without_a_live_view():
    pages = Pages(np.float32, 4, 3)
    pages.array[:] = 7
    pages.reserve(10_000)
    view = pages.array[:2]
    pages.reserve(1_000_000)
    assert (pages.array[:4] == 7).all()
    assert not pages.array[4:].any()
    assert (view == 7).all()
