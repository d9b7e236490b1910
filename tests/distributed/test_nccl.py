"""NCCL with a single rank, which is all that one GPU allows. It takes the calls and the types that a job uses."""

import pytest
import torch
import torch.distributed as dist

from psgpu.distributed.collectives import Group
from psgpu.distributed.cuda_device import CudaDevice
from psgpu.distributed.graphs import Recording
from psgpu.distributed.process_groups import join_groups
from psgpu.system.private_apis import nccl_error_reader
from psgpu.worker.dense.hooks import load_hook
from psgpu.worker.dense.reducer import Reducer
from tests.gpus import a_gpu
from tests.running import DEVICE

pytestmark = pytest.mark.gpu


@pytest.fixture
def device(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    with a_gpu():
        device = CudaDevice(torch.device("cuda:0"))
        with device.on("compute"):
            yield device


@pytest.fixture
def group(device):
    join_groups(dist.HashStore(), process=0, workers=1, stages=1, nccl=True, timeout=60)
    group = Group(dist.new_group([0]))
    assert "nccl" in dist.get_backend(group.process_group)
    group.size = 2  # a group of one would leave the collectives out
    yield group
    torch.cuda.synchronize()
    dist.destroy_process_group()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64, torch.int16, torch.bool], ids=str)
def test_a_models_buffers_are_summed_and_broadcast(device, group, dtype):
    values = torch.tensor([0, 1, -300]).to(dtype)
    tensor = values.to(device.torch)
    group.broadcast(group.sum(tensor))
    assert torch.equal(tensor.cpu(), values)


@pytest.mark.parametrize("hook", ["allreduce", "fp16", "bf16"])
def test_an_exchange_and_a_hook_run_between_the_graphs_of_a_step(device, group, hook):
    weight = torch.ones(3, device=device.torch, requires_grad=True)
    inputs = torch.ones(3, device=device.torch)
    bad = torch.zeros((), device=device.torch)
    reducer = Reducer([weight], load_hook(hook), group, device)

    def step():
        received = torch.empty_like(inputs)
        group.exchange(received, 2 * inputs, [3], [3])
        reducer.overlap_next_backward()
        (weight * received).sum().backward()
        (grad,) = reducer.finish(bad)
        return grad + 1

    assert step().tolist() == [3] * 3
    recording = Recording(step)
    inputs.fill_(4)
    assert recording.replay().tolist() == [9] * 3


@pytest.mark.skipif(DEVICE != "cuda", reason="the stand-in has no watchdog")
def test_the_state_of_the_watchdog_can_be_read(device, group):
    group.sum(torch.ones(1, device=device.torch))
    assert nccl_error_reader(group.process_group)() == "SUCCESS"
