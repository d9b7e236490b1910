"""Entire-space multi-task model: p(click and conversion) = p(click) · p(conversion | click), with a tower for each.

The first label is the click. The second is 1 where a click was followed by a conversion, and 0 in all other samples,
those without a click too. So both towers learn from every sample. The second prediction is that of click and
conversion; divided by the first, it is the conversion rate of a click.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from psgpu.errors import InputError
from psgpu.models.arguments import check_layer_options, checked_sizes
from psgpu.models.dnn import HIDDEN
from psgpu.models.model_schema import ModelSchema
from psgpu.models.multi_task import Logits, MultiTask, tower_levels


class Esmm(MultiTask):
    def __init__(
        self,
        schema: ModelSchema,
        hidden: Sequence[int] = HIDDEN,
        dropout: float = 0,
        batch_norm: bool = False,
        dense_norm: bool = False,
    ) -> None:
        if [target.loss for target in schema.targets] != ["binary", "binary"]:
            found = ", ".join(f'"{target.name}" ({target.loss})' for target in schema.targets)
            raise InputError(
                f"--model esmm needs two binary labels, and the job has {found}. Give --label CLICK,CONVERSION, "
                "where CONVERSION is 1 after a click that converted, and 0 in all other samples."
            )
        super().__init__(schema, dense_norm)
        check_layer_options(dropout, batch_norm)
        widths = [self.input_dim, *checked_sizes("hidden", hidden)]
        self.levels.extend(tower_levels(2, widths, dropout, batch_norm))
        self.levels.append(JointLogits(2, widths[-1]))


class JointLogits(Logits):
    def forward(self, weight: Tensor, *inputs: Tensor) -> tuple[Tensor]:
        (logits,) = super().forward(weight, *inputs)
        click, conversion = logits.float().unbind(1)
        # The odds against sigmoid(a) · sigmoid(b) are exp(-a) + exp(-b) + exp(-a - b). No probability is rounded to 1.
        both = -torch.stack([-click, -conversion, -click - conversion], 1).logsumexp(1)
        return (torch.stack([click, both], 1),)
