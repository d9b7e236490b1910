"""Keeping a fork from happening while another thread imports or loads kernels.

The child would find the locks of that import, or numba's, held for ever.
"""

import contextlib
import os

from psgpu.table.store.shared_lock import SharedLock


class _ForkGuard:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock = SharedLock()
        self._forking = contextlib.ExitStack()

    def begin_fork(self) -> None:
        self._forking.enter_context(self.lock.exclusive())

    def end_fork(self) -> None:
        self._forking.pop_all().close()


_guard = _ForkGuard()
os.register_at_fork(before=_guard.begin_fork, after_in_parent=_guard.end_fork, after_in_child=_guard.reset)


def without_forks() -> contextlib.AbstractContextManager[None]:
    """A fork waits for the end of the block. Many threads may be in one, but blocks must not be nested."""
    return _guard.lock.shared()
