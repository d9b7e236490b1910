"""Finding the slots that an option names."""

import fnmatch
import re
from collections.abc import Iterable, Sequence

from psgpu.config.slot import Slot
from psgpu.errors import InputError, listing, nearest
from psgpu.schema import MAX_SLOTS, plain

_MAX_RANGE = 100 * MAX_SLOTS  # slots may be numbered with gaps
_RANGE = re.compile(r"(?P<prefix>\D*)(?P<first>[0-9]{1,99})\.\.(?P=prefix)(?P<last>[0-9]{1,99})")  # such as C1..C26
_GLOB_CHARACTER = re.compile(r"[*?[]")


class Names:
    """Finds slots by name, whatever its case, by range or by glob. Results are spelled as in the data."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        if len(slots) > MAX_SLOTS:
            raise InputError(f"the data has {len(slots):,} slots; the limit is {MAX_SLOTS:,}")
        self.slots = {slot.name: slot for slot in slots}
        self._by_plain_name = {plain(name): name for name in self.slots}

    @classmethod
    def of(cls, names: Iterable[str]) -> "Names":
        """For slots of which only the names are known."""
        return cls([Slot(name, holds_keys=True) for name in names])

    def find(self, name: str | None) -> str | None:
        """Return the slot of this name, or None."""
        if name is None or name in self.slots:
            return name
        return self._by_plain_name.get(plain(name))

    def role(self, flag: str, given: str | None, *usual: str) -> str | None:
        """Return the slot `given` with the flag, which must exist; or else the first used one with a `usual` name."""
        if given is None:
            used = self._used(usual)
            return used[0] if used else None
        return self.require(flag, given)

    def require(self, flag: str, given: str) -> str:
        """Return the slot `given` with the flag, which must exist."""
        name = self.find(given)
        if not name:
            raise self._no_slot(flag, given)
        return name

    def select(self, flag: str, patterns: Sequence[str], globbed: Sequence[str]) -> tuple[str, ...]:
        """Return the slots that the patterns match, in their order and each once. Every pattern must match.

        A name may choose any slot, a range any used one, and a glob only those in `globbed`.
        """
        chosen: list[str] = []
        for pattern in patterns:
            matches = self._matches(pattern, globbed)
            if not matches:
                raise self._no_slot(flag, pattern)
            chosen += matches
        return tuple(dict.fromkeys(chosen))

    def matching(self, patterns: Sequence[str]) -> list[str]:
        """Return the slots that the patterns match, where a glob may choose any slot, and a pattern none."""
        return [name for pattern in patterns for name in self._matches(pattern, self.slots)]

    def _matches(self, pattern: str, globbed: Iterable[str]) -> list[str]:
        if name := self.find(pattern):
            return [name]
        if _RANGE.fullmatch(pattern):
            return self._used(spelled_out([pattern]))
        return [name for name in globbed if fnmatch.fnmatchcase(plain(name), plain(pattern))]

    def _used(self, names: Sequence[str]) -> list[str]:
        """Return the slots of these names that exist and are used."""
        return [name for name in map(self.find, names) if name and self.slots[name].used]

    def _no_slot(self, flag: str, name: str) -> InputError:
        return InputError(f'{flag}: no slot for "{name}".{nearest(name, self.slots)} Slots: {listing(self.slots)}')


def spelled_out(patterns: Sequence[str]) -> list[str]:
    """Return the plain names among the patterns and the names in their ranges. Globs are left out."""
    names = []
    for pattern in patterns:
        if match := _RANGE.fullmatch(pattern):
            numbers = range(int(match["first"]), int(match["last"]) + 1)
            if numbers.stop - numbers.start > _MAX_RANGE:
                raise InputError(f"the range {pattern} is too long; the limit is {MAX_SLOTS:,} slots")
            digits = len(match["first"])  # s01..s12 keeps its zeros
            names += [match["prefix"] + str(number).zfill(digits) for number in numbers]
        elif not has_globs([pattern]):
            names.append(pattern)
    return names


def has_globs(patterns: Sequence[str]) -> bool:
    return any(_GLOB_CHARACTER.search(pattern) for pattern in patterns)
