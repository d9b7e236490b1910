import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from psgpu.distributed.cuda_device import CudaDevice
from psgpu.distributed.graphs import Recording, between_graphs
from psgpu.distributed.pinned_ring import BUFFER_BYTES, BUFFERS
from psgpu.native.threads import ONE_THREAD, Pool
from tests.gpus import a_gpu

pytestmark = pytest.mark.gpu


@pytest.fixture
def device():
    with a_gpu():
        yield CudaDevice(torch.device("cuda:0"))


@pytest.mark.parametrize("threads", [1, 3])
def test_more_than_the_ring_holds_goes_up_and_comes_back(device, threads):
    per_buffer = BUFFER_BYTES // 8
    numbers = np.arange((BUFFERS + 3) * per_buffer + 5)
    cuts = [0, 3, 3, per_buffer, per_buffer + 1, 4 * per_buffer + 7, len(numbers)]
    pool = Pool(threads, "test")
    with device.on("feed"):
        uploaded = device.upload_joined(np.split(numbers, cuts), pool)
        assert torch.equal(uploaded, torch.arange(len(numbers), device=device.torch))
        np.testing.assert_array_equal(device.download(uploaded, pool), numbers)
    pool.close()


@pytest.mark.parametrize(
    "array",
    [np.array(1.5, np.float32), np.ones((0, 3), np.int32), np.ones((2, 0)), np.eye(3, dtype=bool), np.eye(4)[::2, 1:]],
    ids=["scalar", "no rows", "no columns", "bool", "strided"],
)
def test_any_shape_goes_up_and_comes_back(device, array):
    with device.on("feed"):
        tensor = device.upload(array)
        np.testing.assert_array_equal(device.download(tensor), array, strict=True)
        np.testing.assert_array_equal(device.download(tensor.t()), array.T, strict=True)


def test_a_tensor_passes_from_the_feed_through_the_steps_to_another_thread(device):
    def prepare():
        with device.on("feed"):
            return device.hand_over([("values", device.upload(np.arange(1 << 20)) * 2)])

    with ThreadPoolExecutor(1) as thread, device.on("compute"):
        ((_, doubled),) = thread.submit(prepare).result()()
        fetch = device.fetch([doubled + 1])
        del doubled
        (result,) = thread.submit(fetch, ONE_THREAD).result()
    np.testing.assert_array_equal(result, 2 * np.arange(1 << 20) + 1)


def test_a_recording_repeats_the_work_and_runs_the_actions_between_its_graphs(device):
    seen = []
    with device.on("compute"):
        count = torch.zeros((), device=device.torch)

        def step():
            count.add_(1)
            doubled = 2 * count
            between_graphs(lambda: seen.append(doubled.item()))
            return doubled + 1

        assert step().item() == 3
        recording = Recording(step)
        assert count.item() == 1 and seen == [2]
        assert [recording.replay().item() for _ in range(2)] == [5, 7]
    assert seen == [2, 4, 6]


def test_no_garbage_is_collected_while_recording_even_if_that_fails(device):
    collecting = []
    with device.on("compute"):
        count = torch.zeros((), device=device.torch)

        def step():
            count.add_(1)
            collecting.append(gc.isenabled())
            raise KeyError

        with pytest.raises(KeyError):
            Recording(step)
    assert collecting == [False]
    assert gc.isenabled()
