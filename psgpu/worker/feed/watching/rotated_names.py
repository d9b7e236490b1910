"""The names that a log gets when it is rotated or compressed: app.log.1, app.log-20260131, app.log.2.gz."""

import re

_ADDITIONS = re.compile(r"(?P<log>.+?)(\.(?P<age>[0-9]{1,3})|[.-][0-9][0-9-]{7,})?(\.gz|\.zst)?", re.DOTALL)


def log_of(path: str) -> str:
    """Return the path without such additions."""
    return _parts(path)["log"]


def age_of(path: str) -> int:
    """Return the number of rotations that the name tells of, or 0."""
    return int(_parts(path)["age"] or 0)


def _parts(path: str) -> re.Match[str]:
    parts = _ADDITIONS.fullmatch(path)
    assert parts
    return parts
