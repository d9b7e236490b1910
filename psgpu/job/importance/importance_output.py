"""The output of `psgpu-predict --importance`, which is not complete without importance.json."""

from typing import Any

from psgpu.analysis.importance_file import IMPORTANCE, write_importance
from psgpu.dump.output_directory import PREDICTIONS
from psgpu.errors import InputError, JobError, listing
from psgpu.job.output import Output
from psgpu.worker.job_plan import JobPlan
from psgpu.worker.messages import Start


class OutputWithImportance(Output):
    """Only the leader prepares and finishes an output, so under torchrun the importance is measured once."""

    def prepare(self, plan: JobPlan, start: Start) -> None:
        """Refuse data without labels, before anything is removed or predicted."""
        if not plan.data.columns.labelled:
            labels = listing(f'"{target.name}"' for target in plan.schema.targets)
            raise InputError(
                f"--importance compares predictions with labels, and the data has no values for {labels}. "
                "Give data with labels, or leave --importance out."
            )
        self._plan = plan
        super().prepare(plan, start)

    def finish(self, summary: dict[str, Any]) -> None:
        from psgpu.job.importance.importance_run import measure_importance  # it loads torch

        assert self._request.importance
        try:
            importance = measure_importance(self._plan, self._request.importance, self._options.threads_per_worker)
        except (InputError, JobError) as error:
            predictions = self.path / PREDICTIONS
            raise type(error)(f"{str(error).rstrip('.')}. The predictions are complete, in {predictions}") from None
        self._locks[0].confirm()
        write_importance(self.path / IMPORTANCE, importance)
        super().finish(summary)
