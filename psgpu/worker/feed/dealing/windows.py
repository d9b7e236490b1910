"""What the loop gets from the dealing of a pass, whether the host or the device does it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from psgpu.data.samples import Samples
from psgpu.embedding.ownership import Ownership
from psgpu.worker.feed.dealing.deal import Order, Places
from psgpu.worker.feed.dealing.steps import Step
from psgpu.worker.feed.reading.parsed import Share


class Window(NamedTuple):
    """Some consecutive steps of one worker. The last two fields may be empty unless they were asked for."""

    first_step: int  # its number in the pass
    steps: Iterable[Step]  # to be taken once, each before the next is asked for
    samples: Samples  # with only the keys that are dumped
    order: Order  # into `samples`


class Dealing(Protocol):
    """All workers make the same calls, and take the same windows."""

    def prepare(
        self,
        share: Share,
        places: Places,
        ownerships: Sequence[Ownership],
        cache_rows: Sequence[Tensor],
        *,
        with_samples: bool,
        first_step: int = 0,
    ) -> Iterator[Window]:
        """Do what can be done ahead, on the thread that prepares passes. The result is for the stepping thread.

        `places` has an item for each sample of the whole pass. `cache_rows` says where each owned key's row will be.
        `with_samples` asks for the windows' samples on the host, for dumps, predictions or gauc.
        The steps before `first_step` are left out.
        """

    def close(self) -> None: ...
