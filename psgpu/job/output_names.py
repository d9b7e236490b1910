"""The results in a job's output directory."""

from psgpu.dump.output_directory import DUMP, HISTORY, PREDICTIONS, SUMMARY
from psgpu.worker.job_plan import JOURNAL

# A new job removes these in this order. The summary marks success, so it goes first.
# The first release left importance.json and dump-values to users, so there a job removes only what a job has written.
RESULTS = (SUMMARY, "checkpoint", DUMP, "profile", HISTORY, JOURNAL, PREDICTIONS, ".predictions")
