import numpy as np

from psgpu.native.pages import Arena, Pages


def test_pages_keep_their_content_with_or_without_a_live_view():
    pages = Pages(np.float32, 4, 3)
    pages.array[:] = 7
    pages.reserve(10_000)
    view = pages.array[:2]
    pages.reserve(1_000_000)
    assert (pages.array[:4] == 7).all()
    assert not pages.array[4:].any()
    assert (view == 7).all()


def test_an_arena_uses_memory_again_only_once_nothing_refers_to_it():
    arena = Arena(np.int32, 2)

    def filled(value):
        arena.extend(2)[:] = value
        arena.extend(1)[:] = value
        return arena.finish()

    first = filled(1)
    address = first.ctypes.data
    view = first[1:, 0]
    del first
    second = filled(2)
    assert view.tolist() == [1, 1] and second.tolist() == [[2, 2]] * 3
    del view
    assert filled(3).ctypes.data == address
    assert arena.finish().shape == (0, 2)
