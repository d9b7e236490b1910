"""The dense optimizers, against torch's classes."""

import pytest
import torch

from psgpu.worker.dense.optimizer import Optimizer

CLASSES = {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad, "adam": torch.optim.Adam}


@pytest.mark.parametrize("private_apis", ["1", "0"])
@pytest.mark.parametrize("name", CLASSES)
def test_steps_are_those_of_torchs_optimizer_with_a_decaying_rate(name, private_apis, monkeypatch):
    monkeypatch.setenv("PSGPU_PRIVATE_APIS", private_apis)
    torch.manual_seed(0)
    ours = {"weight": torch.randn(3, 4), "bias": torch.randn(4)}
    theirs = [tensor.clone() for tensor in ours.values()]
    optimizer = Optimizer(name, rate=0.1, decay=0.9, parameters=ours, device=torch.device("cpu"))
    reference = CLASSES[name](theirs, lr=0.1)
    for step in range(6):
        grads = [torch.randn(3, 4), None if step == 2 else torch.randn(4)]
        optimizer.step(grads)
        optimizer.decay()
        for tensor, grad in zip(theirs, grads, strict=True):
            tensor.grad = grad
        reference.step()
        reference.param_groups[0]["lr"] *= 0.9
    torch.testing.assert_close(list(ours.values()), theirs)
