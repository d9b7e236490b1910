"""One table's keys in some samples, with a small number standing for each key."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from psgpu.native.jit import at, copy, kernel, prefetch
from psgpu.native.ragged import Offsets, offsets_of
from psgpu.native.threads import Threads
from psgpu.table.layout import LINE_WORDS

Integers = NDArray[np.int32]
Floats = NDArray[np.float32]
Sizes = NDArray[np.uint16]
SampleNumbers = NDArray[np.int64]  # -1 is padding, whose bags are empty

ONE_KEY_EACH = np.empty(0, np.int32)  # in place of a batch's offsets

# Shuffled samples lie anywhere in the pass, so each is prefetched this many samples before it is copied.
_SAMPLES_AHEAD = 12
_MOST_KEYS_PREFETCHED = 128  # the processor's own prefetcher follows a longer sample
_NUMBERS_AHEAD = 64
_LEAST_SAMPLES_PER_THREAD = 1024


class Bags(NamedTuple):
    """If every bag holds exactly one key, `sizes` has no rows and `offsets` is empty."""

    numbers: Integers  # sample after sample, slot after slot
    sizes: Sizes  # [samples, slots]
    offsets: Offsets  # [samples + 1] into `numbers`
    weights: Floats | None = None  # a factor for each of the numbers, if the table has any

    @property
    def slots(self) -> int:
        return int(self.sizes.shape[1])

    @property
    def one_key_each(self) -> bool:
        return len(self.offsets) == 0

    def with_sizes(self, samples: int) -> "Bags":
        """Return the same bags in the form that has sizes and offsets."""
        if not self.one_key_each:
            return self
        sizes = np.ones((samples, self.slots), np.uint16)
        return self._replace(sizes=sizes, offsets=np.arange(samples + 1) * self.slots)

    def batch(self, order: SampleNumbers) -> tuple[Integers, Integers]:
        """Return a copy of these samples' numbers, and their bags' offsets [bags + 1] into it or ONE_KEY_EACH."""
        if self.one_key_each and order.min(initial=0) >= 0:
            offsets = ONE_KEY_EACH
            occurrences = len(order) * self.slots
        else:
            offsets = np.empty(len(order) * self.slots + 1, np.int32)
            one_key_each = _bag_offsets(self.sizes, order, offsets)
            occurrences = int(offsets[-1])
            if one_key_each:
                offsets = ONE_KEY_EACH
        numbers = np.empty(occurrences, np.int32)
        _take_numbers(self.numbers, self.offsets, self.slots, order, numbers)
        return numbers, offsets

    def weights_of(self, order: SampleNumbers, occurrences: int) -> Floats | None:
        """Return a copy of the weights of these samples, which have that many keys."""
        if self.weights is None:
            return None
        bits = np.empty(occurrences, np.int32)
        _take_numbers(self.weights.view(np.int32), self.offsets, self.slots, order, bits)
        return bits.view(np.float32)

    def renumbered(self, chosen: SampleNumbers, new_numbers: Integers, threads: Threads) -> "Bags":
        """Return a copy of the chosen samples, without padding, in which number n has become `new_numbers[n]`."""
        if self.one_key_each:
            offsets = np.arange(len(chosen) + 1) * self.slots
        else:
            offsets = offsets_of(self.offsets[chosen + 1] - self.offsets[chosen])
        numbers = np.empty(offsets[-1], np.int32)

        def take(part: slice) -> None:
            out = numbers[offsets[part.start] : offsets[part.stop]]
            _take_numbers(self.numbers, self.offsets, self.slots, chosen[part], out)
            renumber(out, new_numbers)

        threads.map(take, threads.ranges(len(chosen), _LEAST_SAMPLES_PER_THREAD))
        weights = self.weights_of(chosen, len(numbers))
        if self.one_key_each:
            return self._replace(numbers=numbers, weights=weights)
        return Bags(numbers, self.sizes.take(chosen, axis=0), offsets, weights)


@kernel
def renumber(numbers: Integers, new_numbers: Integers) -> None:
    """Replace each number n by `new_numbers[n]`."""
    number = at(numbers, 0)
    for i in range(len(numbers)):
        prefetch(at(new_numbers, number[min(i + _NUMBERS_AHEAD, len(numbers) - 1)]))
        number[i] = at(new_numbers, number[i])[0]


@kernel
def _bag_offsets(sizes: Sizes, order: SampleNumbers, offsets: Integers) -> bool:
    """Fill `offsets`, and return whether every bag holds exactly one key."""
    slots = sizes.shape[1]
    end = 0
    uneven = 0  # not 0 once a bag's size differs from 1
    offsets[0] = 0
    for i in range(len(order)):
        if i + _SAMPLES_AHEAD < len(order):
            later = at(sizes, order[i + _SAMPLES_AHEAD] * slots)
            prefetch(later)
            prefetch(at(later, slots - 1))
        bag_ends = at(offsets, i * slots + 1)
        if order[i] < 0 or len(sizes) == 0:
            size = 0 if order[i] < 0 else 1
            for slot in range(slots):
                end += size
                bag_ends[slot] = end
                uneven |= size ^ 1
            continue
        bag_sizes = at(sizes, order[i] * slots)
        for slot in range(slots):
            end += bag_sizes[slot]
            bag_ends[slot] = end
            uneven |= bag_sizes[slot] ^ 1
    return uneven == 0


@kernel
def _take_numbers(numbers: Integers, offsets: Offsets, slots: int, order: SampleNumbers, out: Integers) -> None:
    """A sample's offset is prefetched first, and its numbers once that has arrived."""
    one_key_each = len(offsets) == 0
    written = 0
    for i in range(len(order)):
        if i + 2 * _SAMPLES_AHEAD < len(order):
            later = max(0, order[i + _SAMPLES_AHEAD])  # sample 0 stands in for padding
            start = later * slots
            count = slots
            if not one_key_each and later + 1 < len(offsets):
                prefetch(at(offsets, order[i + 2 * _SAMPLES_AHEAD]))
                start = offsets[later]
                count = offsets[later + 1] - start
            # The numbers need not begin on a cache line.
            for word in range(0, min(count, _MOST_KEYS_PREFETCHED) + LINE_WORDS - 1, LINE_WORDS):
                prefetch(at(numbers, start + word))

        sample = order[i]
        if sample < 0:
            continue
        start = sample * slots if one_key_each else offsets[sample]
        count = slots if one_key_each else offsets[sample + 1] - start
        copy(at(out, written), at(numbers, start), count)
        written += count
