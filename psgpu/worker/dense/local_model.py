"""What one process holds of the dense model: all of it or one stage, with its optimizer and its root scope."""

from collections.abc import Mapping

import safetensors.torch
import torch
from torch import Tensor

from psgpu.checkpoint.manifest import OPTIMIZER, ROOT_SCOPE
from psgpu.distributed.device import Device
from psgpu.distributed.process_groups import Groups
from psgpu.errors import warn
from psgpu.models.batch import Batch
from psgpu.models.loader import build_model, load_variables
from psgpu.worker.dense.capture import Capture
from psgpu.worker.dense.compiler import warm_up
from psgpu.worker.dense.dense_step import DenseStep, check_model
from psgpu.worker.dense.pass_state import PassState
from psgpu.worker.dense.pipeline import PipelinedStep
from psgpu.worker.dense.root_scope import RootScope
from psgpu.worker.dense.stages import Stage, split_model
from psgpu.worker.job_plan import JobPlan
from psgpu.worker.job_state import Phase, Place

_SEED_BASE = 1_000_003
_SEED_MODULUS = 2**61 - 1  # a prime


class LocalModel:
    def __init__(self, plan: JobPlan, device: Device, groups: Groups, stored: Mapping[str, Tensor] | None) -> None:
        """Build the model and raise if something is wrong with it. `stored` is the root scope to start from."""
        self._plan = plan
        self._device = device
        self._groups = groups
        torch.manual_seed(plan.seed)
        self._model = build_model(plan.model, plan.schema)
        self.capture = Capture(
            self._model,
            fields=plan.dump.fields,
            parameters=plan.dump.parameters,
            optional=plan.dump.optional,
            slots=[*(slot.name for slot in plan.data.format.slots), *plan.data.columns.keys],
            targets=[target.name for target in plan.schema.targets],
            keeps_parameters=groups.workers.rank == 0,
        )
        self._trained: dict[str, Tensor] = {}  # the parameters that this process updates
        self._own_variables: set[str] | None = None  # None for all
        self.step = self._whole_step() if groups.stages.size == 1 else self._pipelined_step()
        if plan.step.compile != "off" or plan.topology.device == "cuda":
            self._warm_up()
        self._load(stored)
        self._root_scope = RootScope(self._model, plan.model.stat_vars, groups.workers, self._own_variables)
        self.pass_state = PassState(
            self._model, plan.model.stat_vars, self._own_variables, groups.stages.rank, device.torch
        )

    @property
    def weights(self) -> int:
        """The number of weights that this process trains."""
        return sum(parameter.numel() for parameter in self._trained.values())

    def padding(self) -> Batch:
        """Return a worker's slice of a batch that holds no sample."""
        return Batch.padding(self._plan.schema, self._plan.local_size, self._device.torch)

    def warn_of_skipped_dumps(self) -> None:
        if skipped := self.capture.skipped:
            source = self._plan.dump.optional_source
            warn(f"{source}: not dumped, as the model and the data lack them: {', '.join(skipped)}")

    def begin_pass(self, place: Place) -> None:
        self._model.train(place.phase is Phase.TRAIN)
        # The random state follows from the place in the job, so a resumed job draws the same dropout.
        numbers = [self._plan.seed, self._groups.workers.rank, self._groups.stages.rank, place.epoch, place.number]
        seed = sum(number * _SEED_BASE**power for power, number in enumerate(numbers, 1)) % _SEED_MODULUS
        torch.default_generator.manual_seed(seed)
        if self._device.torch.type == "cuda":
            torch.cuda.manual_seed(seed)

    def end_pass(self, trained: bool) -> str | None:
        """Merge the root scope. Returns the name of a parameter that is not finite, if there is one."""
        if not trained:
            self._root_scope.zero_statistics()
            return None
        self._root_scope.merge()
        return self.not_finite_parameter()

    def not_finite_parameter(self) -> str | None:
        if not self._trained:
            return None
        # x - x is 0, or NaN if x is not finite
        zero_or_nan = torch.stack([(own.detach() - own.detach()).sum() for own in self._trained.values()]).tolist()
        return next((name for name, value in zip(self._trained, zero_or_nan, strict=True) if value != 0), None)

    def variables(self) -> dict[str, Tensor]:
        return on_host(self._root_scope.variables())

    def optimizer_state(self) -> dict[str, Tensor]:
        return on_host(self.step.optimizer.state())

    def split(self, count: int) -> list[Stage]:
        """Raise unless the model can be a pipeline of that many stages."""
        trial = self._check_on(torch.device("cpu"))  # the whole model may not fit on one device
        buffers = {name: buffer.clone() for name, buffer in self._model.named_buffers()}
        for tensor in (*trial.lookups(), trial.dense):
            tensor.uniform_()  # on zeros, wrong stages might agree with `forward`
        for sequence in trial.sequences.values():
            sequence.lengths.fill_(sequence.embeddings.shape[1])
        stages = split_model(self._model, count, trial, self.capture)
        for name, buffer in self._model.named_buffers():  # the trial may have changed them
            buffer.data = buffers[name]
        return stages

    def _check_on(self, device: torch.device) -> Batch:
        """Move the model there and try it on a micro-batch, which is returned."""
        size = self._plan.local_size // self._plan.step.micro_batches
        trial = Batch.padding(self._plan.schema, size, device)
        check_model(self._model.to(device), self._plan.schema.targets, trial)
        self.capture.check(size)
        self._trained = {name: own for name, own in self._model.named_parameters() if own.requires_grad}
        return trial

    def _whole_step(self) -> DenseStep:
        self._check_on(self._device.torch)
        return DenseStep(
            self._model,
            self._trained,
            self._plan.step,
            targets=self._plan.schema.targets,
            bf16=self._plan.model.bf16,
            capture=self.capture,
            group=self._groups.workers,
            device=self._device,
        )

    def _pipelined_step(self) -> DenseStep:
        model = self._model
        stages = self.split(self._groups.stages.size)
        stage = stages[self._groups.stages.rank]

        for name, parameter in model.named_parameters():
            if name in stage.variables:
                parameter.data = parameter.data.to(self._device.torch)
        for buffer in model.buffers():  # the loss, on the last stage, may use any buffer
            buffer.data = buffer.data.to(self._device.torch)
        self._trained = {name: own for name, own in self._trained.items() if name in stage.variables}
        self._own_variables = stage.variables
        self.capture.restrict_to(stage.dumped_modules, stage.variables)
        dumped_parameters = set(self._plan.dump.parameters)
        return PipelinedStep(
            model,
            self._trained,
            self._plan.step,
            schema=self._plan.schema,
            bf16=self._plan.model.bf16,
            capture=self.capture,
            groups=self._groups,
            device=self._device,
            stages=stages,
            later_stages_dump=any(later.dumped_modules or later.variables & dumped_parameters for later in stages[1:]),
        )

    def _warm_up(self) -> None:
        padding = self.padding()

        def step() -> None:
            self.step.train(padding, share=padding.weight.clone())  # one tensor given twice would be compiled as one

        self._model.train()
        warm_up(step, self.step.changed_tensors().all(), self._plan.step)
        self.capture.take_own()  # drops what those steps have captured

    def _load(self, stored: Mapping[str, Tensor] | None) -> None:
        start = self._plan.start
        if start.checkpoint and stored is not None:
            load_variables(self._model, stored, start.checkpoint.directory / ROOT_SCOPE)
        if checkpoint := start.source_of("optimizer"):
            state = safetensors.torch.load(checkpoint.read(OPTIMIZER))
            self.step.optimizer.load(state, checkpoint.directory / OPTIMIZER, with_rate=start.resumes)


def on_host(named: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return copies that safetensors can save."""
    return {name: value.detach().to("cpu", copy=True).contiguous() for name, value in named.items()}
