"""One checkpoint's or publication's way from raw columns to predictions."""

from psgpu.checkpoint.manifest import Checkpoint
from psgpu.schema import Schema
from psgpu.scoring.inputs.frames import FrameParser
from psgpu.scoring.inputs.request_parser import RequestParser
from psgpu.scoring.pooling import Pull
from psgpu.scoring.sample_scorer import SampleScorer
from psgpu.scoring.trained_model import TrainedModel
from psgpu.scoring.unknown_slots import UnknownSlots


class Reading:
    """How callers' columns are read. The versions with one schema share it, and so give each warning once."""

    def __init__(self, schema: Schema, most_rows: int) -> None:
        """A request may have `most_rows`."""
        self.frames = FrameParser(schema)
        self.requests = RequestParser(schema, most_rows)
        self.columns = self.requests.columns
        self.unknown_slots = UnknownSlots(self.columns)


class ModelVersion(SampleScorer):
    """Its dense model never changes, though a later delta changes the rows that it pulls. Safe from any thread."""

    def __init__(self, stored: Checkpoint, model: TrainedModel, reading: Reading, pull: Pull) -> None:
        super().__init__(model, reading.columns, pull)
        self.id = stored.manifest.id
        self.number = number_of(stored)
        self.reading = reading


def number_of(stored: Checkpoint) -> int:
    """That in its directory's name, which its manifest lacks if it was written by psgpu-table."""
    name = stored.directory.name
    return int(name) if name.isdecimal() else stored.manifest.sequence
