"""The values that all workers have seen in one phase's dumped slots."""

import itertools

from psgpu.data.seen_values import MAX_VALUES, Values
from psgpu.distributed.collectives import Group


class PhaseValues:
    """All workers make the same calls, and hold the same values. A slot's only grow, at their end, up to MAX_VALUES."""

    def __init__(self, slots: list[str], group: Group) -> None:
        self._group = group
        self._values: Values = {slot: {} for slot in slots}

    def add(self, own: Values) -> Values:
        """Return all values so far. Later calls do not change the result."""
        open_slots = [slot for slot, texts in self._values.items() if len(texts) < MAX_VALUES]
        if not open_slots:
            return self._values
        values = dict(self._values)
        own_news = {slot: _fitting_news(own[slot], values[slot]) for slot in open_slots if slot in own}
        for news in self._group.gather_objects(own_news):
            for slot, texts in news.items():
                if added := _fitting_news(texts, values[slot]):
                    values[slot] = values[slot] | added
        self._values = values
        return values


def _fitting_news(texts: dict[int, str], known: dict[int, str]) -> dict[int, str]:
    """Return the first of the texts that are not known, as many as there is room for."""
    news = ((key, text) for key, text in texts.items() if key not in known)
    return dict(itertools.islice(news, MAX_VALUES - len(known)))
