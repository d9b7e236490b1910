"""What a comparison of two runs takes for a change. `psgpu-dump --help` imports this, so it imports nothing."""

CHANGED_METRICS = ("auc", "gauc", "logloss", "mse", "mae")  # in the order in which they are shown
TOLERANCE = 1e-6  # the largest difference of two values that is none, unless the user gives another
