"""The built-in models, and what any model is given."""

from psgpu.models.batch import Batch
from psgpu.models.dnn import Dnn
from psgpu.models.wide_deep import WideDeep

__all__ = ["Batch", "Dnn", "WideDeep"]
