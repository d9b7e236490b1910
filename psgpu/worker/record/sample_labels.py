"""The samples' labels on the host, for the records that go sample by sample."""

import numpy as np
from numpy.typing import NDArray

from psgpu.data.columns import SHOW, Columns
from psgpu.data.samples import Samples


def labels_of(columns: Columns, samples: Samples, number: int) -> NDArray[np.float32]:
    """Return that target's labels as `Batch.labels` has them, but with NaN where one is missing."""
    target = columns.schema.targets[number]
    missing = np.float32(np.nan)
    if target.name not in columns.values:
        return np.full(len(samples), missing)
    labels = samples.values[:, columns.values[target.name].start]
    if not columns.schema.click_counts:
        return labels
    shows = samples.values[:, SHOW]
    if target.loss == "binary":
        return np.divide(labels, shows, out=np.full(len(samples), missing), where=shows > 0)
    return np.where(shows > 0, labels, missing)
