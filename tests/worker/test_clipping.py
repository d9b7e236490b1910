"""Clipping the dense gradient, against torch's function."""

import pytest
import torch

from psgpu.worker.dense.clipping import GradientClip
from tests.threaded_workers import on_workers

# Which of four parameters each stage has. The last parameter gets no gradient.
STAGES = [[[0, 1, 2, 3]], [[0, 3], [1, 2]], [[0, 1], [3], [2]]]


@pytest.mark.parametrize("private_apis", ["1", "0"])
@pytest.mark.parametrize("largest_norm", [0.5, 100.0])
@pytest.mark.parametrize("stages", STAGES, ids=str)
def test_stages_together_clip_as_torch_clips_the_whole_model(stages, largest_norm, private_apis, monkeypatch):
    monkeypatch.setenv("PSGPU_PRIVATE_APIS", private_apis)
    torch.manual_seed(0)
    grads = [torch.randn(3, 4), torch.randn(4), torch.randn(()), None]
    parameters = [torch.zeros(3, 4), torch.zeros(4), torch.zeros(()), torch.zeros(2)]
    for parameter, grad in zip(parameters, grads, strict=True):
        parameter.grad = None if grad is None else grad.clone()
    torch.nn.utils.clip_grad_norm_(parameters, largest_norm)

    def clip(group):
        return GradientClip(largest_norm, group, torch.device("cpu")).clipped([grads[i] for i in stages[group.rank]])

    expected = [[parameters[i].grad for i in own] for own in stages]
    torch.testing.assert_close(on_workers(len(stages), clip), expected)
