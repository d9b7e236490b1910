"""Exchanges over Unix sockets, among workers that are threads."""

import tempfile

import numpy as np
import pytest

from psgpu.errors import PeerError
from tests.threaded_workers import on_workers


@pytest.fixture
def prefix():
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:  # a socket's path must be short
        yield f"{directory}/links"


@pytest.mark.parametrize("same_launcher", [True, False])
def test_linked_workers_exchange_what_gloo_does(prefix, same_launcher):
    rng = np.random.default_rng(0)
    rounds = [rng.choice([0, 1, 5, 700_000], (3, 3)) for _ in range(4)]  # some are far more than a socket's buffer

    def exchanges(group):
        own_rng = np.random.default_rng(group.rank)
        sent = [own_rng.random((sizes[group.rank].sum(), 2)) for sizes in rounds]

        def exchange_all():
            return [
                group.exchange_array(own, sizes[:, group.rank], sizes[group.rank]).tobytes()
                for own, sizes in zip(sent, rounds, strict=True)
            ]

        by_gloo = exchange_all()
        group.link_locally(prefix if same_launcher else f"{prefix}{group.rank}", timeout=60)
        if same_launcher:
            group.process_group = None  # so that only the links can work
        return exchange_all() == by_gloo

    assert on_workers(3, exchanges) == [True] * 3


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize(
    ("is_gone", "message"), [(True, "worker 1 has closed"), (False, "worker 1 did not answer in 1 s")]
)
def test_a_peer_that_is_gone_or_silent_is_named(prefix, is_gone, message):
    def exchange_alone(group):
        group.link_locally(prefix, timeout=1)
        if group.rank == 1:
            return None if is_gone else group  # its sockets close with it
        with pytest.raises(PeerError, match=f"lost touch with another worker: {message}"):
            group.exchange_array(np.empty(0), receive_sizes=[0, 1], send_sizes=[0, 0])

    on_workers(2, exchange_alone)
