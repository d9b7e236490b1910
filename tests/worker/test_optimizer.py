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


@pytest.mark.parametrize("private_apis", ["1", "0"])
@pytest.mark.parametrize("name", CLASSES)
def test_weight_decay_is_adamws_and_follows_the_decaying_rate(name, private_apis, monkeypatch):
    monkeypatch.setenv("PSGPU_PRIVATE_APIS", private_apis)
    torch.manual_seed(0)
    ours = {"weight": torch.randn(3, 4), "bias": torch.randn(4)}
    theirs = [tensor.clone() for tensor in ours.values()]
    optimizer = Optimizer(name, rate=0.1, decay=0.9, parameters=ours, device=torch.device("cpu"), weight_decay=0.5)
    if name == "adagrad":  # torch's own decay for it is not decoupled; an AdamW that gets zeros does nothing but decay
        shrinking = torch.optim.AdamW(theirs, lr=0.1, weight_decay=0.5)
        reference = torch.optim.Adagrad(theirs, lr=0.1)
    else:
        shrinking = None
        reference = {"sgd": torch.optim.SGD, "adam": torch.optim.AdamW}[name](theirs, lr=0.1, weight_decay=0.5)
    for step in range(6):
        grads = [torch.randn(3, 4), None if step == 2 else torch.randn(4)]
        optimizer.step(grads)
        optimizer.decay()
        if shrinking:
            zeros = [None if grad is None else torch.zeros_like(grad) for grad in grads]
            take_step(shrinking, theirs, zeros)
        take_step(reference, theirs, grads)
    torch.testing.assert_close(list(ours.values()), theirs)


def take_step(optimizer, parameters, grads):
    for parameter, grad in zip(parameters, grads, strict=True):
        parameter.grad = grad
    optimizer.step()
    optimizer.param_groups[0]["lr"] *= 0.9


@pytest.mark.parametrize("rate", [0.1, 0.0])
def test_compiled_adam_is_eager_adam_also_for_a_weight_whose_gradient_is_zero(rate):
    results = []
    for compiles in (False, True):
        weight = torch.ones(3)
        optimizer = Optimizer("adam", rate, decay=0.5, parameters={"weight": weight}, device=torch.device("cpu"))
        step = torch.compile(optimizer.step, backend="aot_eager", fullgraph=True) if compiles else optimizer.step
        for _ in range(3):
            step([torch.tensor([0.5, 0.0, -2.0])])
            optimizer.decay()
        results.append(weight)
    torch.testing.assert_close(results[1], results[0])
