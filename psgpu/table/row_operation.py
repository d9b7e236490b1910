"""An operation on every row of a table. Checkpoints and segments store it field by field."""

from dataclasses import dataclass
from typing import Literal, Self

from psgpu.config.paddle.table_parameter import FLOAT32_MAX
from psgpu.config.table_config import TableConfig


@dataclass(frozen=True, kw_only=True)
class RowOperation:
    """Its result depends on nothing but the row. So a row on disk need not be rewritten: it gets it when it is read."""

    kind: Literal["decay", "age", "publish"]
    rate: float = 1.0  # "decay" multiplies show and click by this
    # "publish" zeroes the delta_score of a row that is within all three bounds.
    nonclk_coeff: float = 0.0
    click_coeff: float = 0.0
    least_score: float = 0.0
    most_unseen_days: float = 0.0
    least_delta_score: float = 0.0

    @classmethod
    def publishing(cls, table: TableConfig, is_delta: bool) -> Self:
        """What follows a delta or a base. Its bounds are finite, as JSON has no other numbers."""
        return cls(
            kind="publish",
            nonclk_coeff=table.nonclk_coeff,
            click_coeff=table.click_coeff,
            least_score=max(table.base_threshold, -FLOAT32_MAX),
            most_unseen_days=min(table.delta_keep_days, FLOAT32_MAX),
            least_delta_score=table.delta_threshold if is_delta else 0.0,
        )

    def repeats(self, earlier: "RowOperation") -> bool:
        """Whether it changes nothing in a row that has had the earlier one last."""
        return self.kind == "publish" and self == earlier
