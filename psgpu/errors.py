"""The errors that psgpu raises on purpose. Any other exception is a bug, here or in a user's model."""

import difflib
import logging
from collections.abc import Iterable


class InputError(ValueError):
    """A wrong option, argument or file. Commands exit with 2."""


class JobError(RuntimeError):
    """A failure at run time. Commands exit with 1."""


class PeerError(JobError):
    """A collective failed, so the cause is probably in another worker."""


class ServiceError(JobError):
    """A server could not be reached, or refused a call."""


class LeaseError(ServiceError):
    """A write was refused because of the writer lease."""


def nearest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the known name closest to a mistyped one, or an empty text."""
    matches = difflib.get_close_matches(name, list(known), n=1)
    return f' Did you mean "{matches[0]}"?' if matches else ""


def listing(names: Iterable[str], most: int = 60) -> str:
    """Join names for a message. If there are more than `most`, the middle is left out."""
    shown = list(names)
    if len(shown) > most:
        shown = [*shown[: most - 5], "...", *shown[-4:]]
    return ", ".join(shown)


def counted(count: int, noun: str) -> str:
    """Return a text such as "1 file" or "2,000 files"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def warn(message: str | None) -> None:
    """Commands print warnings to standard error; so does Python's logging unless it is configured."""
    if message:
        logging.getLogger("psgpu").warning("warning: %s", message)
