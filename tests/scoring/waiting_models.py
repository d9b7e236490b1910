"""Models whose predictions a test can hold up or spoil."""

import math
from pathlib import Path

from tests.job.feature_models import Flat
from tests.user_models import wait_at

WAITING_PRICE = -777
FAILING_PRICE = -888
NAN_PRICE = -999


class Held(Flat):
    """A row with WAITING_PRICE waits at the file `gate`, one with FAILING_PRICE raises, and NAN_PRICE gives NaN."""

    def __init__(self, schema, gate):
        super().__init__(schema)
        self.gate = Path(gate)

    def forward(self, batch):
        if (batch.dense[:, 0] == WAITING_PRICE).any():
            wait_at(self.gate)
        if (batch.dense[:, 0] == FAILING_PRICE).any():
            raise KeyError("a bug of the user's")
        return super().forward(batch).masked_fill(batch.dense[:, 0] == NAN_PRICE, math.nan)
