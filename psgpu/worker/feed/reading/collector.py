"""Gathering the pieces of a pass, and numbering their keys."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from psgpu.data.samples import Samples
from psgpu.embedding.numbering import Numbering
from psgpu.native.pages import Arena
from psgpu.native.ragged import offsets_of
from psgpu.native.threads import Threads
from psgpu.system.timers import StageTimers
from psgpu.worker.feed.reading.cutter import Piece
from psgpu.worker.feed.reading.parsed import Share

_KEYS_PER_PIECE = 1 << 17  # a thread takes at most about this many at a time
_KEYS_PER_THREAD = 1 << 18  # pieces are gathered until each thread has this many, so that threads are seldom woken


class Collector:
    """Gathers the pieces of one pass after another into arenas. This is the one copy that a lone worker makes."""

    def __init__(
        self,
        no_samples: Samples,
        numberings: Sequence[Numbering],
        dumped_slots: Sequence[int],
        threads: Threads,
        timers: StageTimers,
    ) -> None:
        """`no_samples` has the pieces' columns, and `dumped_slots` are positions among their slots."""
        self._no_samples = no_samples
        self._numberings = numberings
        self._dumped_slots = dumped_slots
        self._threads = threads
        self._timers = timers
        self._values = Arena(np.float32, no_samples.values.shape[1])
        self._origins = Arena(np.int64)

    def collect(self, pieces: Iterable[Piece]) -> Share:
        """Later pieces are being parsed meanwhile."""
        spans = []
        details = [self._details(self._no_samples)]
        for group in _in_groups(pieces, self._threads.count * _KEYS_PER_THREAD):
            spans += [(piece.start, len(piece.samples)) for piece in group]
            with self._timers.time("build"):
                details += self._add(group)
        with self._timers.time("build"):
            return Share(
                samples=replace(
                    Samples.concatenate(details), values=self._values.finish(), origin=self._origins.finish()
                ),
                tables=[numbering.finish() for numbering in self._numberings],
                spans=np.array(spans, np.int64).reshape(-1, 2),
            )

    def _add(self, pieces: list[Piece]) -> list[Samples]:
        """Returns the pieces' details."""
        for numbering in self._numberings:
            numbering.add([piece.samples for piece in pieces], self._threads)
        starts = offsets_of([len(piece.samples) for piece in pieces])
        values = self._values.extend(int(starts[-1]))
        origins = self._origins.extend(int(starts[-1]))

        def take(number: int) -> Samples:
            _, samples, origin_before = pieces[number]
            own = slice(starts[number], starts[number + 1])
            values[own] = samples.values
            np.add(samples.origin, origin_before, out=origins[own])
            return self._details(samples)

        return self._threads.map(take, range(len(pieces)))

    def _details(self, samples: Samples) -> Samples:
        """Return what has no arena, and only dumps and predictions need: the texts, and the keys that are dumped."""
        no_values = np.empty((len(samples), 0), np.float32)
        unweighted = replace(samples, weights=None)
        return replace(unweighted.with_slots(self._dumped_slots), values=no_values, origin=np.empty(0, np.int64))


def _in_groups(pieces: Iterable[Piece], group_size: int) -> Iterator[list[Piece]]:
    """Yield the pieces, with the large ones cut up, in groups of at least that many keys and samples."""
    group: list[Piece] = []
    size = 0
    for start, samples, origin_before in pieces:
        work = len(samples.keys.data) + len(samples)
        step = max(1, len(samples) * _KEYS_PER_PIECE // max(1, work))
        if step >= len(samples):
            group.append(Piece(start, samples, origin_before))
        else:
            for first in range(0, len(samples), step):
                group.append(Piece(start + first, samples[first : first + step], origin_before))
        size += work
        if size >= group_size:
            yield group
            group = []
            size = 0
    if group:
        yield group
