"""What a sparse table stores and how it learns, whichever dialect described it."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

RuleName = Literal[
    "naive", "adagrad", "std_adagrad", "adagrad_v2", "adam", "shared_adam", "ftrl", "torch_adagrad", "torch_sparse_adam"
]
RULES: tuple[str, ...] = get_args(RuleName)
RowPrecision = Literal["fp32", "fp16", "int8"]  # of embedx, in a publication and in its replicas
MAX_EMBEDX_DIM = 4096
DEFAULT_BOUNDS = (-10.0, 10.0)  # of a weight


@dataclass(frozen=True)
class Rule:
    """The optimizer of one part of a row: embed_w or embedx."""

    name: str
    learning_rate: float
    initial_range: float
    bounds: tuple[float, float] = DEFAULT_BOUNDS
    initial_g2sum: float = 3.0
    beta1_decay_rate: float = 0.9
    beta2_decay_rate: float = 0.999
    ada_epsilon: float = 1e-8
    # Of ftrl, whose alpha is the learning rate.
    beta: float = 1.0
    l1: float = 0.0
    l2: float = 0.0


@dataclass(frozen=True)
class TableConfig:
    """One sparse table. The settings have the names that they have in Paddle's descriptor."""

    id: int
    accessor: str
    embedx_dim: int
    embed: Rule | None  # None: the row is embedx alone, which exists from the start
    embedx: Rule
    embedx_threshold: float = 0.0
    nonclk_coeff: float = 0.1
    click_coeff: float = 1.0
    show_scale: bool = True
    zero_init: bool = True
    slots: tuple[str, ...] = ()  # those that the descriptor routes here
    shard_num: int = 1000  # files in Paddle's saved table
    # With these defaults a table without a score keeps every key, and publishes every change.
    show_click_decay_rate: float = 1.0
    delete_threshold: float = -math.inf
    delete_after_unseen_days: float = math.inf
    base_threshold: float = -math.inf
    delta_threshold: float = 1e-30
    delta_keep_days: float = math.inf
    # --sparse-l2. No descriptor has it: a training worker sets it for its own kernels alone.
    l2_penalty: float = 0.0

    @property
    def width(self) -> int:
        """The number of weights in a row."""
        return self.embedx_dim if self.embed is None else 1 + self.embedx_dim

    @property
    def double_counts(self) -> bool:
        """Whether show and click are float64."""
        return "Double" in self.accessor

    def layout_difference(self, other: "TableConfig") -> str | None:
        """The first setting that makes the two tables' rows differ, as `NAME is OURS, not THEIRS`."""
        theirs = other._layout()
        for name, ours in self._layout().items():
            if ours != theirs[name]:
                return f"{name} is {ours}, not {theirs[name]}"
        return None

    def _layout(self) -> dict[str, object]:
        counts = "float64" if self.double_counts else "float32"
        return {
            "the row of accessor_class": f"one {'with' if self.embed else 'without'} embed_w and {counts} counts",
            "embedx_dim": self.embedx_dim,
            "embed_sgd_param.name": self.embed.name if self.embed else None,
            "embedx_sgd_param.name": self.embedx.name,
        }
