"""What `psgpu.train` returns."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy.typing import NDArray


@dataclass(frozen=True)
class JobResult:
    root_scope: "dict[str, NDArray[Any]]"  # the model's variables and the training statistics, by name
    metrics: dict[str, Any]  # what summary.json holds
