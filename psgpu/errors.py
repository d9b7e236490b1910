"""The errors that psgpu raises on purpose. Any other exception is a bug, here or in a user's model."""

import difflib
import logging
from collections.abc import Iterable


class InputError(ValueError):
    """A wrong option, argument or file. Commands exit with 2."""


class JobError(RuntimeError):
    """A failure at run time. Commands exit with 1."""


class ServiceError(JobError):
    """A server could not be reached, or refused a call."""


class LeaseError(ServiceError):
    """A write was refused because of the writer lease."""


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests the known name closest to a mistyped one, or nothing."""
    matches = difflib.get_close_matches(name, list(known), n=1)
    return f' Did you mean "{matches[0]}"?' if matches else ""


def listing(names: Iterable[str], most: int = 60) -> str:
    names = list(names)
    return ", ".join(names if len(names) <= most else [*names[: most - 5], "...", *names[-4:]])


def warn(message: str | None) -> None:
    """Commands print warnings to standard error; so does Python's logging unless it is configured."""
    if message:
        logging.getLogger("psgpu").warning("warning: %s", message)
