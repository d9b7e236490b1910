"""Putting the life cycle's options into a descriptor, which is how they reach servers and checkpoints."""

from dataclasses import replace

from google.protobuf import text_format

from psgpu.config.life_cycle import Shrinking
from psgpu.config.options import flag
from psgpu.config.paddle.descriptor import Descriptor, parse_descriptor
from psgpu.config.paddle.table_parameter import VECTOR_ACCESSOR, score_field
from psgpu.errors import InputError
from psgpu.protos import fleet_pb2


def with_thresholds(descriptor: Descriptor, options: Shrinking) -> Descriptor:
    """Return it with the given thresholds in every table that has any."""
    thresholds = options.thresholds()
    if not thresholds:
        return descriptor
    root = text_format.Parse(descriptor.text, fleet_pb2.PSParameter())
    accessors = [table.accessor for table in root.server_param.downpour_server_param.downpour_table_param]
    scored = [accessor for accessor in accessors if accessor.accessor_class != VECTOR_ACCESSOR]
    if not scored:
        raise InputError(f"{flag(next(iter(thresholds)))} has no effect: a table of plain vectors has no thresholds")
    for accessor in scored:
        for name, value in thresholds.items():
            block = accessor if name == "embedx_threshold" else getattr(accessor, score_field(accessor.accessor_class))
            setattr(block, name, value)
    return replace(parse_descriptor(text_format.MessageToString(root), "the table"), warning=descriptor.warning)
