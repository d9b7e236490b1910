"""The options of a job that trains on files as they arrive, and never ends by itself."""

import datetime
from dataclasses import dataclass

from psgpu.config.options import Options, option
from psgpu.errors import InputError

DAY_SECONDS = 86_400
_MOST_SECONDS = 10**7


@dataclass(frozen=True, kw_only=True)
class Watching(Options):
    section = "watching"
    watch: bool = option(False, help="train on each file that is completed under --train, until SIGTERM")
    settle_seconds: float = option(
        2.0,
        metavar="SECONDS",
        minimum=0,
        maximum=_MOST_SECONDS,
        help="a file is complete once it has not changed for this long; 0 suits writers that rename",
    )
    checkpoint_interval: float = option(
        300.0,
        metavar="SECONDS",
        minimum=0,
        maximum=_MOST_SECONDS,
        help="time between checkpoints, while there is new data",
    )
    publish_interval: float | None = option(
        None,
        metavar="SECONDS",
        minimum=0,
        maximum=_MOST_SECONDS,
        help="least time between publications, while there is new data",
    )
    base_every: int = option(1000, minimum=1, help="a publication whose number is a multiple of this is a base")
    keep_bases: int | None = option(
        None, minimum=1, help="remove the publications before this many newest bases (default: remove none)"
    )
    end_of_day_at: str | None = option(
        None, metavar="TIME", help="end a day at this time, such as 04:00 (UTC) or 04:00+08"
    )
    metrics_window: int = option(
        1_000_000, metavar="SAMPLES", minimum=1, maximum=10**8, help="newest samples that the rolling metrics cover"
    )


def day_offset(time_of_day: str | None) -> float | None:
    """Return the seconds from midnight in UTC to the time of `--end-of-day-at`."""
    if time_of_day is None:
        return None
    try:
        time = datetime.time.fromisoformat(time_of_day)
    except ValueError:
        raise InputError(
            f'--end-of-day-at is "{time_of_day}"; write a time such as 04:00, which is in UTC, or 04:00+08:00'
        ) from None
    moment = datetime.datetime.combine(datetime.date(1970, 1, 1), time, time.tzinfo or datetime.UTC)
    return moment.timestamp() % DAY_SECONDS
