"""The built-in models, and what any model is given."""

from psgpu.models.batch import Batch
from psgpu.models.dcn_v2 import DcnV2
from psgpu.models.deepfm import DeepFm
from psgpu.models.dlrm import Dlrm
from psgpu.models.dnn import Dnn
from psgpu.models.lr import Lr
from psgpu.models.model_schema import ModelSchema as Schema
from psgpu.models.wide_deep import WideDeep

__all__ = ["Batch", "DcnV2", "DeepFm", "Dlrm", "Dnn", "Lr", "Schema", "WideDeep"]
