"""The limits on a server's memory and on the size of a call."""

import numpy as np
import pytest

import psgpu
from psgpu import Client, ServiceError


def test_past_max_memory_new_keys_are_refused_and_the_rest_goes_on():
    with (
        psgpu.serve(width=4, rule="naive", rate=1, initial_range=0, max_memory="100K") as address,
        Client(address) as client,
    ):
        client.push(np.arange(1000), np.ones((1000, 4)))
        with pytest.raises(ServiceError, match="--max-memory is 102,400"):
            client.push(np.arange(3000), np.ones((3000, 4)))
        client.push(np.arange(1000), 20 * np.ones((1000, 4)))
        assert client.pull([999, 1000]).tolist() == [[-21] * 4, [0] * 4]


def test_ten_million_keys_in_one_call():
    keys = np.arange(10_000_000) * 7
    with psgpu.serve(width=4, rule="naive", rate=1, initial_range=0) as address, Client(address) as client:
        client.push(keys, np.float32(keys % 1000)[:, None] * np.float32([-1] * 4))
        assert (client.pull(keys)[:, 0] == keys % 1000).all()
