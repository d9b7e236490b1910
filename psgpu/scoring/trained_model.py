"""The dense model of a checkpoint or a publication, ready to predict."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace

import safetensors.torch
import torch
from torch import Tensor, nn

from psgpu.checkpoint.manifest import ROOT_SCOPE, Checkpoint
from psgpu.checkpoint.model_record import stored_options, stored_schema
from psgpu.config.model_settings import ModelSettings
from psgpu.distributed.collectives import Group
from psgpu.errors import InputError
from psgpu.models.batch import Batch
from psgpu.models.data_norm import DataNorm
from psgpu.models.loader import BUILT_IN, build_model, load_variables, name_of
from psgpu.models.model_schema import ModelSchema
from psgpu.scoring.scorer import predictions_of

CPU = torch.device("cpu")


class TrainedModel:
    """Its weights never change. Safe from any thread, if the module's own forward is."""

    def __init__(
        self,
        stored: Checkpoint,
        model: str | type | None = None,
        device: torch.device = CPU,
        earlier: "TrainedModel | None" = None,
    ) -> None:
        """`model` is the class or says where it is, in place of what is stored.

        After an `earlier` model no file is imported: whoever can publish must not be able to run code here.
        """
        record = stored.manifest.model
        if not record:
            raise InputError(f"{stored.directory} has tables only, and no model to predict with")
        self.settings = ModelSettings.from_options(stored_options(record))
        if model and isinstance(model, str):
            self.settings = replace(self.settings, name=model)
        elif model:
            self.settings = replace(self.settings, name=name_of(model), given_class=model)
        self.schema = stored_schema(record)
        self.device = device
        variables = safetensors.torch.load(stored.read(ROOT_SCOPE))

        # The caller's random state stays as it is. Restoring it from a follower's thread would repeat numbers.
        with torch.random.fork_rng([], enabled=earlier is None), torch.no_grad():
            self.module = self._new_module(stored, earlier).eval()
            self.module(Batch.padding(self.schema, 2, CPU))  # this gives lazy modules their parameters
        load_variables(self.module, variables, stored.directory / ROOT_SCOPE)
        _check_finite(self.module, variables, stored)
        self.module.requires_grad_(False).to(device)
        self.norm = None
        if self.settings.data_norm:
            self.norm = DataNorm(self.schema, device, Group())
            self.norm.load(variables)

    def predictions(self, batch: Batch) -> Tensor:
        """Return float32 [batch] for one target, and [batch, targets] for several. The batch has its embeddings."""
        with torch.no_grad():
            if self.norm:
                batch = self.norm.forward(batch)
            with self._precision():
                logits = self.module(batch)
            return predictions_of(logits.float(), self.schema.targets)

    def _new_module(self, stored: Checkpoint, earlier: "TrainedModel | None") -> nn.Module:
        name = self.settings.name
        if earlier is None or name in BUILT_IN:
            return build_model(self.settings, self.schema)
        if name != earlier.settings.name:
            raise InputError(
                f"{stored.directory} has the model {name}, and {earlier.settings.name} is loaded. "
                "A later publication's code is never run: start again, or say with --model which class to use."
            )
        return type(earlier.module)(ModelSchema.of(self.schema), **self.settings.arguments)

    def _precision(self) -> contextlib.AbstractContextManager[object]:
        """That of training, whatever the caller has set. Entering autocast is slow, so it is left out if it can be."""
        if self.settings.bf16 or torch.is_autocast_enabled(self.device.type):
            precision: contextlib.AbstractContextManager[object] = torch.autocast(
                self.device.type, torch.bfloat16, enabled=self.settings.bf16
            )
            return precision
        return contextlib.nullcontext()


def _check_finite(module: nn.Module, variables: Mapping[str, Tensor], stored: Checkpoint) -> None:
    """Only what is learned counts, as a mask may hold infinity on purpose."""
    learned = {name for name, parameter in module.named_parameters() if parameter.requires_grad}
    for name, value in variables.items():
        if (name in learned or name.startswith("data_norm/")) and not value.isfinite().all():
            raise InputError(f'{stored.directory}: the dense weight "{name}" holds NaN or Inf')
