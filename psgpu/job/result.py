"""What `psgpu.train` returns."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

from psgpu.errors import InputError
from psgpu.job.report.summary_tables import history_columns, summary_html, summary_text

if TYPE_CHECKING:
    import numpy as np
    import pyarrow as pa
    from numpy.typing import NDArray

    from psgpu.job.stored_job import StoredJob


@dataclass(frozen=True, init=False, repr=False)
class JobResult:
    root_scope: "dict[str, NDArray[Any]]"  # the model's variables and the training statistics, by name
    metrics: dict[str, Any]  # what summary.json holds
    _stored = cast("StoredJob | None", None)  # for a result that an earlier release has pickled

    def __init__(
        self, root_scope: "dict[str, NDArray[Any]]", metrics: dict[str, Any], stored: "StoredJob | None" = None
    ) -> None:
        """`stored` is no field, so programs that go through the fields find just the two."""
        object.__setattr__(self, "root_scope", root_scope)  # the class is frozen
        object.__setattr__(self, "metrics", metrics)
        object.__setattr__(self, "_stored", stored)

    @property
    def output(self) -> str | None:
        """The job's output directory. A temporary one lasts as long as this result."""
        return self._stored.output if self._stored else None

    @property
    def history(self) -> "pa.Table":
        """The metrics, with a row for each epoch, phase and label."""
        import pyarrow as pa

        return pa.table(history_columns(self.metrics))

    def predict(self, table: Any) -> "NDArray[np.float32]":
        """Predict as `psgpu.load(self.output).predict` does. The first call loads the model into this process."""
        if self._stored is None:
            raise InputError("this result has no model. It is of a dry run or of a later rank, or was made by hand.")
        return self._stored.predictor().predict(table)

    def __repr__(self) -> str:
        return summary_text(self.metrics, self.output)

    def _repr_html_(self) -> str:
        """Jupyter shows this."""
        return summary_html(self.metrics, self.output)
