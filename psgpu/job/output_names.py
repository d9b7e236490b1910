"""The names in a job's output directory."""

from psgpu.analysis.importance_file import IMPORTANCE
from psgpu.worker.job_plan import JOURNAL

SUMMARY = "summary.json"
JOB_ID = "job.id"
JOB_OPTIONS = "job.toml"
# A new job removes these in this order. The summary marks success, so it goes first.
RESULTS = (
    SUMMARY,
    "checkpoint",
    "dump",
    "profile",
    "metrics.jsonl",
    JOURNAL,
    "predictions.parquet",
    ".predictions",
    IMPORTANCE,
)
