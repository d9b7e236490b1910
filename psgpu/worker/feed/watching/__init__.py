"""The feed of a job with `--watch`: which file comes next, and its passes."""
