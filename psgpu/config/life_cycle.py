"""The options that say which rows a table keeps and publishes. Each replaces the descriptor's setting of its name."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from psgpu.config.options import Inherit, Options, option

_LARGEST = 1e38  # within float32
_SETTING: dict[str, Any] = {"inherit": Inherit.WITHOUT_DESCRIPTOR}
_SCORE: dict[str, Any] = _SETTING | {"metavar": "SCORE", "minimum": -_LARGEST, "maximum": _LARGEST}
_DAYS: dict[str, Any] = _SETTING | {"metavar": "DAYS", "minimum": 0, "maximum": _LARGEST}


@dataclass(frozen=True, kw_only=True)
class Shrinking(Options):
    section = "shrinking"
    show_click_decay_rate: float | None = option(
        None,
        minimum=0,
        maximum=1,
        help="the end of a day multiplies each key's occurrences and clicks by this (default: 0.98)",
        **_SETTING,
    )
    delete_threshold: float | None = option(
        None,
        help="it then deletes a key whose score is below this (default: 0.8)",
        **_SCORE,
    )
    delete_after_unseen_days: float | None = option(
        None, help="it also deletes a key that has not been trained for longer (default: 30)", **_DAYS
    )

    def thresholds(self) -> dict[str, float]:
        """Those of the life cycle that were given, by name."""
        values = {field.name: getattr(self, field.name, None) for field in dataclasses.fields(LifeCycle)}
        return {name: value for name, value in values.items() if value is not None}


@dataclass(frozen=True, kw_only=True)
class LifeCycle(Shrinking):
    section = "life_cycle"
    embedx_threshold: int | None = option(
        None,
        minimum=0,
        maximum=2**32 - 1,
        help="a key has a single weight until it reaches this score, and then its embedding vector (default: 0)",
        **_SETTING,
    )
    base_threshold: float | None = option(None, help="a key is published from this score on (default: 1.5)", **_SCORE)
    delta_keep_days: float | None = option(
        None, help="a key that has not been trained for longer is not published (default: 16)", **_DAYS
    )
    delta_threshold: float | None = option(
        None,
        help="a delta has the keys that have gained this much score since they were published (default: 0.25)",
        **_SCORE,
    )
