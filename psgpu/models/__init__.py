"""The built-in models, and what any model is given."""

from psgpu.models.batch import Batch
from psgpu.models.bst import Bst
from psgpu.models.dcn_v2 import DcnV2
from psgpu.models.deepfm import DeepFm
from psgpu.models.din import Din
from psgpu.models.dlrm import Dlrm
from psgpu.models.dnn import Dnn
from psgpu.models.esmm import Esmm
from psgpu.models.lr import Lr
from psgpu.models.mmoe import Mmoe
from psgpu.models.model_schema import ModelSchema as Schema
from psgpu.models.ple import Ple
from psgpu.models.wide_deep import WideDeep

__all__ = ["Batch", "Bst", "DcnV2", "DeepFm", "Din", "Dlrm", "Dnn", "Esmm", "Lr", "Mmoe", "Ple", "Schema", "WideDeep"]
