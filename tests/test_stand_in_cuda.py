"""The stand-in CUDA finds each kind of fault, and none in the correct form of the same code."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.adam import adam

from tools.stand_in_cuda import FaultKind, Settings, read_faults, stand_in_cuda

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
pytestmark = pytest.mark.skipif(not triton.knobs.runtime.interpret, reason="it needs Triton's interpreter")


@triton.jit
def scale(source, target, count, factor):
    numbers = tl.arange(0, 8)
    live = numbers < count
    tl.store(target + numbers, tl.load(source + numbers, live) * factor, live)


@pytest.fixture
def gpu():
    with stand_in_cuda(Settings(gpus=2)) as gpu:
        yield gpu


def found(gpu):
    torch.cuda.memory_allocated()  # frees are examined at the next call
    return {fault.kind for fault in gpu.faults.found}


def ones(size=4):
    return torch.ones(size, device="cuda")


def in_thread(function):
    with ThreadPoolExecutor(1, "other") as pool:
        return pool.submit(function).result()


def captured(function, pool=None):
    """Return a graph of the function, and its result."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            result = function()
        finally:
            graph.capture_end()
    return graph, result


def test_tensors_are_where_cuda_would_put_them(gpu):
    on_gpu = torch.arange(4.0).to("cuda:1")
    with torch.device("cuda:1"):
        by_default = torch.zeros(2)
    derived = [on_gpu.view(torch.int32)[1:], on_gpu.sort().indices, on_gpu.new_tensor([1]), on_gpu.double(), by_default]
    derived += [torch.zeros_like(torch.ones(2), device="cuda:1"), in_thread(lambda: on_gpu + 1), on_gpu[:0].clone()]
    assert {tensor.device for tensor in derived} == {torch.device("cuda:1")}
    assert on_gpu.cpu().is_cpu and torch.empty_like(on_gpu, device="cpu").is_cpu and torch.ones(2).is_cpu
    assert on_gpu.cpu().data_ptr() != on_gpu.data_ptr() and on_gpu.tolist() == [0, 1, 2, 3]


def test_torch_is_as_before_afterwards():
    before = (torch.cuda.Stream, torch.cuda.is_available(), torch.distributed.all_reduce, torch.Tensor.record_stream)
    with stand_in_cuda():
        tensor = ones()
    after = (torch.cuda.Stream, torch.cuda.is_available(), torch.distributed.all_reduce, torch.Tensor.record_stream)
    assert after == before
    assert in_thread(tensor.numpy).sum() == tensor.numpy().sum() == 4


@pytest.mark.parametrize(
    ("misuse", "kind"),
    [
        (lambda: ones().numpy(), FaultKind.NUMPY),
        (lambda: ones() + torch.ones(4), FaultKind.MIXED_DEVICES),
        (lambda: ones() + torch.ones(4, device="cuda:1"), FaultKind.MIXED_DEVICES),
        (lambda: ones().index_select(0, torch.tensor([0])), FaultKind.MIXED_DEVICES),
        (lambda: torch.ones(4)[ones().long()], FaultKind.MIXED_DEVICES),
        (lambda: scale[(1,)](torch.ones(4), ones(), 4, 2.0), FaultKind.HOST_POINTER),
        (lambda: scale[(1,)](ones().to("cuda:1"), ones(), 4, 2.0), FaultKind.MIXED_DEVICES),
        (lambda: scale[(1,)](ones(8), ones(4), 5, 2.0), FaultKind.OUT_OF_BOUNDS),
    ],
)
def test_memory_of_the_wrong_device_is_refused(gpu, misuse, kind):
    with pytest.raises(Exception, match=kind):
        misuse()
    assert found(gpu) == {kind}


ORDERINGS = {
    "wait_stream": lambda first, second: second.wait_stream(first),
    "wait_event": lambda first, second: second.wait_event(first.record_event()),
    "event sync": lambda first, second: first.record_event().synchronize(),
    "event query": lambda first, second: first.record_event().query(),
    "stream sync": lambda first, second: first.synchronize(),
    "device sync": lambda first, second: torch.cuda.synchronize(),
    "item": lambda first, second: ones(1).item(),
    "blocking copy": lambda first, second: ones().cpu(),
}
NO_ORDERINGS = {
    "nothing": lambda first, second: None,
    "the wrong way": lambda first, second: first.wait_stream(second),
    "an event never recorded": lambda first, second: torch.cuda.Event().wait(second),
    "the wrong stream's sync": lambda first, second: second.synchronize(),
}


@pytest.mark.parametrize("between", ORDERINGS | NO_ORDERINGS)
def test_another_thread_on_another_stream_races_unless_ordered(gpu, between):
    first = torch.cuda.Stream()
    second = torch.cuda.Stream()
    with torch.cuda.stream(first):
        tensor = ones()
        (ORDERINGS | NO_ORDERINGS)[between](first, second)

    def read():
        torch.cuda.set_stream(second)
        return tensor.sum()

    in_thread(read)
    assert found(gpu) == (set() if between in ORDERINGS else {FaultKind.RACE})


@pytest.mark.parametrize(("start", "faults"), [(4, set()), (3, {FaultKind.RACE})])
def test_only_overlapping_parts_of_a_buffer_race(gpu, start, faults):
    buffer = ones(8)
    torch.cuda.synchronize()
    buffer[:4].mul_(2)
    with torch.cuda.stream(torch.cuda.Stream()):
        buffer.view(torch.uint8)[4 * start :].zero_()
    assert found(gpu) == faults


def test_new_memory_may_still_be_in_use_on_its_stream(gpu):
    ones().mul_(2)
    fresh = torch.empty(4, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        fresh.zero_()
    assert found(gpu) == {FaultKind.RACE}


@pytest.mark.parametrize(("read", "faults"), [("source", set()), ("target", {FaultKind.RACE})])
def test_a_kernel_writes_only_what_it_stores_to(gpu, read, faults):
    tensors = {"source": ones(), "target": ones()}
    torch.cuda.synchronize()
    scale[(1,)](tensors["source"], tensors["target"], 4, 1.0)
    with torch.cuda.stream(torch.cuda.Stream()):
        tensors[read].sum()
    assert found(gpu) == faults


def test_a_backward_pass_and_its_hooks_run_on_the_device(gpu):
    weight = ones().requires_grad_()
    on_host = torch.ones(2, requires_grad=True)
    seen = []
    weight.register_post_accumulate_grad_hook(lambda own: seen.append(own.grad.device.type))
    loss = (weight[:2] * on_host.cuda()).sum()
    torch.cuda.synchronize()
    loss.backward()
    assert seen == ["cuda"] and on_host.grad.is_cpu and found(gpu) == set()

    weight.grad = None
    weight[:2].sum().backward()
    with torch.cuda.stream(torch.cuda.Stream()):
        weight.grad.sum()
    assert found(gpu) == {FaultKind.RACE}


@pytest.mark.parametrize("protection", ["record_stream", "wait_stream", "synchronize", None])
def test_memory_in_use_on_another_stream_must_not_be_freed(gpu, protection):
    tensor = ones()
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        tensor.sum()
    if protection == "record_stream":
        tensor[1:].record_stream(side)
    elif protection == "wait_stream":
        torch.cuda.current_stream().wait_stream(side)
    elif protection == "synchronize":
        side.synchronize()
    del tensor
    assert found(gpu) == (set() if protection else {FaultKind.RECORD_STREAM})


def test_the_strict_rule_takes_no_wait_for_record_stream():
    with stand_in_cuda(Settings(strict_record_stream=True)) as gpu:
        tensor = ones()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            tensor.tolist()
        del tensor
    assert [fault.kind for fault in gpu.faults.found] == [FaultKind.RECORD_STREAM]


@pytest.mark.parametrize("waits", [True, False])
def test_an_uploads_source_must_not_change_before_the_host_has_waited(gpu, waits):
    pinned = torch.zeros(32, dtype=torch.uint8, pin_memory=True)
    array = pinned.numpy()
    pinned[:16].view(torch.float32).to("cuda", non_blocking=True)
    array[16:] = 1
    if waits:
        torch.cuda.current_stream().record_event().synchronize()
    array[15] = 1
    torch.cuda.synchronize()
    assert found(gpu) == (set() if waits else {FaultKind.PINNED})


def test_a_download_arrives_when_the_host_waits(gpu):
    pinned = torch.zeros(4, pin_memory=True)
    array = pinned.numpy()
    too_early = torch.cuda.current_stream().record_event()
    pinned.copy_(ones(), non_blocking=True)
    too_early.synchronize()
    assert not (array == 1).any()
    torch.cuda.current_stream().synchronize()
    assert (array == 1).all() and found(gpu) == set()


@pytest.mark.parametrize("use", [torch.Tensor.numpy, torch.sum, lambda own: own.copy_(ones(), non_blocking=True)])
def test_a_downloads_target_must_not_be_used_before_the_host_has_waited(gpu, use):
    use(ones().to("cpu", non_blocking=True))
    assert found(gpu) == {FaultKind.PINNED}


def test_dropout_follows_the_devices_random_state_alone(gpu):
    torch.cuda.manual_seed(1)
    state = torch.cuda.get_rng_state()
    host_state = torch.get_rng_state()
    first, second = (nn.functional.dropout(ones(64)).tolist() for _ in range(2))
    assert torch.equal(host_state, torch.get_rng_state())
    torch.cuda.set_rng_state(state)
    assert nn.functional.dropout(ones(64)).tolist() == first != second


def test_autocast_computes_in_bfloat16(gpu):
    with torch.autocast("cuda", torch.bfloat16):
        out = nn.Linear(4, 2).cuda()(ones())
    assert out.dtype == torch.bfloat16 and out.is_cuda


class Training:
    """A step with dropout, batch norm, indices that it computes, a kernel and fused Adam."""

    def __init__(self):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1)).cuda()
        self.parameters = list(self.model.parameters())
        self.moments = [[torch.zeros_like(own) for own in self.parameters] for _ in range(2)]
        self.steps = [own.new_zeros(()) for own in self.parameters]
        self.rate = torch.tensor(0.1, device="cuda")
        self.inputs = torch.empty(8, 4, device="cuda")

    def step(self):
        order = self.inputs[:, 0].argsort()
        rows = order.repeat_interleave(torch.ones_like(order), output_size=8) // torch.ones_like(order)
        out = self.model(self.inputs.index_select(0, rows))
        grads = list(torch.autograd.grad(out.square().mean(), self.parameters))
        settings = {"beta1": 0.9, "beta2": 0.99, "eps": 1e-8, "weight_decay": 0, "amsgrad": False, "maximize": False}
        with torch.no_grad():
            adam(self.parameters, grads, *self.moments, [], self.steps, fused=True, lr=self.rate, **settings)
        doubled = torch.empty(8, device="cuda")
        scale[(1,)](out.detach(), doubled, 8, 2.0)
        return doubled

    def load(self, seed):
        self.inputs.copy_(torch.randn(8, 4, generator=torch.Generator().manual_seed(seed)))

    def state(self):
        return [own.tolist() for own in self.model.state_dict().values()], torch.cuda.get_rng_state().tolist()


def test_a_capture_changes_nothing_and_its_replays_equal_eager_steps(gpu):
    eager = Training()
    expected = []
    for seed in range(3):
        eager.load(seed)
        expected.append((eager.step().tolist(), eager.state()))

    training = Training()
    before = training.state()
    graph, out = captured(training.step)
    assert training.state() == before and out.isnan().all()
    for seed in range(3):
        training.load(seed)
        graph.replay()
        assert (out.tolist(), training.state()) == expected[seed]
    assert found(gpu) == set()


def test_a_graph_keeps_the_scalars_and_addresses_of_its_capture(gpu):
    first = ones()
    inputs = {"tensor": first, "factor": torch.tensor(2.0)}
    graph, out = captured(lambda: inputs["tensor"] * inputs["factor"])
    inputs["factor"].fill_(5)
    inputs["tensor"] = ones() * 7
    first.fill_(3)
    graph.replay()
    assert out.tolist() == [6] * 4

    del first
    with pytest.raises(RuntimeError, match="freed"):
        graph.replay()
    assert found(gpu) == {FaultKind.FREED_GRAPH_INPUT}


def test_tensors_flow_between_the_graphs_of_a_pool(gpu):
    pool = torch.cuda.graph_pool_handle()
    source = ones()
    first, middle = captured(lambda: source + 1, pool)
    second, out = captured(lambda: middle * 10, pool)
    first.replay()
    middle.add_(1)
    second.replay()
    assert out.tolist() == [30] * 4
    first.replay()
    assert out.isnan().all()  # it may lie where the first graph has its temporaries


def test_a_graph_copies_what_pinned_memory_holds_at_the_replay(gpu):
    source, target = (torch.zeros(4, pin_memory=True) for _ in range(2))
    graph, _ = captured(lambda: target.copy_(source.to("cuda", non_blocking=True) + 1, non_blocking=True))
    source.fill_(2)
    graph.replay()
    torch.cuda.synchronize()
    assert target.tolist() == [3] * 4 and found(gpu) == set()


SYNCS = {
    "item": lambda tensor: tensor[0].item(),
    "bool": lambda tensor: bool(tensor[0]),
    "tolist": lambda tensor: tensor.tolist(),
    "nonzero": lambda tensor: tensor.nonzero(),
    "unique": lambda tensor: tensor.unique(return_inverse=True),
    "bincount": lambda tensor: tensor.long().bincount(),
    "mask": lambda tensor: tensor[tensor > 0],
    "list of indices": lambda tensor: tensor[[0, 1]],
    "one element set": lambda tensor: tensor.__setitem__(0, 1),
    "repeat_interleave": lambda tensor: tensor.repeat_interleave(tensor.long()),
    "download": lambda tensor: tensor.cpu(),
    "from data": lambda tensor: torch.tensor([1], device="cuda"),
    "pageable upload": lambda tensor: tensor.copy_(torch.ones(4), non_blocking=True),
    "stream": lambda tensor: torch.cuda.current_stream().synchronize(),
    "event": lambda tensor: torch.cuda.current_stream().record_event().synchronize(),
}


@pytest.mark.parametrize("name", SYNCS)
def test_a_host_sync_is_counted_and_fails_a_capture(gpu, name):
    tensor = ones()
    SYNCS[name](tensor)
    (sync,) = gpu.counters.host_syncs.elements()
    assert sync.place == f"tests/test_stand_in_cuda.py:{SYNCS[name].__code__.co_firstlineno}"
    with pytest.raises(RuntimeError, match="during capture") as failure:
        captured(lambda: SYNCS[name](tensor))
    assert "not permitted when stream is capturing" in str(failure.value.__context__)


def test_operators_of_static_shape_do_not_sync(gpu):
    keys = torch.arange(8, device="cuda").flip(0)
    ordered, order = keys.sort(stable=True)
    places = torch.searchsorted(ordered, keys)
    out = torch.zeros_like(keys).scatter_(0, order, places.cumsum(0)).index_copy_(0, order, keys[places])
    out[:1] = 1
    out[out > 3] = 0
    torch._foreach_add_([out, keys], 1)
    assert not gpu.counters.host_syncs
    assert out.tolist() == [2, 1, 1, 1, 4, 3, 2, 1]


def test_other_threads_work_during_a_capture(gpu):
    tensor = ones()
    results = []
    captured(lambda: results.append(in_thread(lambda: tensor.add_(1).tolist())))
    assert results == [[2] * 4]
    with pytest.raises(RuntimeError, match="during capture"):
        captured(lambda: in_thread(torch.cuda.synchronize))


def test_a_stream_that_joins_a_capture_must_be_waited_for(gpu):
    tensor = ones()
    side = torch.cuda.Stream()

    def fork(joins):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            tensor.add_(1)
        if joins:
            torch.cuda.current_stream().wait_stream(side)

    graph, _ = captured(lambda: fork(joins=True))
    graph.replay()
    assert tensor.tolist() == [2] * 4
    with pytest.raises(RuntimeError, match="has not been waited for"):
        captured(lambda: fork(joins=False))
    with pytest.raises(RuntimeError, match="during capture"):
        captured(lambda: torch.cuda.current_stream().wait_stream(side))


def test_a_replay_races_like_the_work_in_it(gpu):
    tensor = ones()
    graph, _ = captured(lambda: tensor + 1)
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.replay()
    assert found(gpu) == {FaultKind.RACE}


@pytest.fixture
def nccl(gpu, tmp_path, monkeypatch):
    """A group of one process."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group(
        "cpu:gloo,cuda:nccl", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1
    )
    yield dist.new_subgroups_by_enumeration([[0]])[0]
    dist.destroy_process_group()


def test_a_backend_refuses_what_the_real_one_does(gpu, nccl):
    gloo = dist.new_group(backend="gloo")
    assert (dist.get_backend(nccl), dist.get_backend(gloo)) == ("cpu:gloo,cuda:nccl", "gloo")
    received = torch.empty(4, device="cuda")
    dist.all_to_all_single(received, ones(), group=nccl)
    assert not gpu.counters.host_syncs and received.tolist() == [1] * 4
    with pytest.raises(TypeError, match="not supported for NCCL"):
        dist.all_reduce(ones().short(), group=nccl)
    with pytest.raises(RuntimeError, match="only host memory"):
        dist.send(ones(), group=gloo, group_dst=0)
    with pytest.raises(RuntimeError, match="during capture"):
        captured(lambda: dist.all_reduce(received, group=nccl))


@pytest.mark.parametrize("waits", [True, False])
def test_an_asynchronous_collective_races_until_it_is_waited_for(gpu, nccl, waits):
    tensor = ones()
    work = dist.all_reduce(tensor, group=nccl, async_op=True)
    if waits:
        work.wait()
    tensor.sum()
    work.wait()
    assert found(gpu) == (set() if waits else {FaultKind.RACE})


def test_traces_differ_by_shapes_scalars_and_addresses_but_not_by_temporaries(gpu):
    first = ones()
    second = ones()

    def trace(function):
        with gpu.tracing() as traced:
            function()
            in_thread(ones)
        return traced.launches

    graph, _ = captured(lambda: (first * 2).sum())
    steps = [
        lambda: (first[:2] * 2).sum(),
        lambda: (first[:2] * 3).sum(),
        lambda: (first[:3] * 2).sum(),
        lambda: (first[2:] * 2).sum(),
        lambda: (second[:2] * 2).sum(),
        lambda: scale[(1,)](first, second, 4, 2.0),
        lambda: scale[(1,)](first, second, 3, 2.0),
        graph.replay,
    ]
    assert len({trace(step) for step in steps + steps}) == len(steps)
    assert [name for name, _ in trace(graph.replay)] == ["aten.mul.Tensor", "aten.sum.default"]


def test_bytes_launches_and_memory_are_counted(gpu):
    tensor = torch.ones(100).cuda()
    graph, _ = captured(lambda: tensor.add_(1).mul_(2))
    in_thread(lambda: (graph.replay(), tensor[:10].cpu()))
    assert (gpu.counters.bytes_to_device, gpu.counters.bytes_to_host) == (400, 40)
    assert gpu.counters.launches == {"MainThread": 1, "other_0": 2}
    ones(50)
    assert (torch.cuda.memory_reserved(), torch.cuda.max_memory_allocated()) == (400, 600)


@pytest.mark.parametrize(("device", "least", "most"), [("cuda", 0.8, 1), ("cpu", 0, 0.2)])
def test_the_devices_seconds_are_told_from_the_hosts(gpu, device, least, most):
    began = time.thread_time()
    torch.rand(500_000, device=device).sort()
    assert least <= gpu.counters.seconds["MainThread"] / (time.thread_time() - began) <= most


def test_skipped_kernels_leave_zeros():
    with stand_in_cuda(Settings(run_kernels=False)):
        out = torch.empty(4, device="cuda")
        scale[(1,)](ones(), out, 4, 2.0)
        assert out.tolist() == [0] * 4


def test_a_launcher_on_the_stand_in_does_not_import_torch():
    code = """
import sys
from tools.stand_in_cuda.__main__ import Settings, launching_on_stand_in
with launching_on_stand_in(Settings()):
    sys.exit("torch" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_faults_reach_the_file_as_they_occur(tmp_path):
    with stand_in_cuda(Settings(fault_file=str(tmp_path / "faults"))) as gpu:
        with pytest.raises(TypeError):
            ones().numpy()
        assert read_faults(tmp_path / "faults") == gpu.faults.found != []
