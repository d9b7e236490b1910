import time

import pytest

from psgpu import LeaseError
from psgpu.server.shard.writer_lease import WriterLease


def can_write(lease, job, generation):
    try:
        with lease.held_by(job, generation):
            return True
    except LeaseError:
        return False


def test_the_same_job_takes_over_at_once_and_others_wait():
    lease = WriterLease(30)
    lease.acquire("a", 1, "first", {})
    with pytest.raises(LeaseError, match="trained by first"):
        lease.acquire("b", 2, "rival", {})
    with pytest.raises(LeaseError, match="trained by first"), lease.while_unleased():
        pass
    lease.acquire("a", 2, "second", {})
    lease.release("a", 1)
    assert not can_write(lease, "a", 1)
    assert can_write(lease, "a", 2)
    with pytest.raises(LeaseError, match="not above 2"):
        lease.acquire("a", 2, "twin", {})


def test_a_lapsed_lease_is_good_until_somebody_else_writes():
    lease = WriterLease(0.01)
    lease.acquire("a", 1, "first", {})
    time.sleep(0.02)
    assert can_write(lease, "a", 1)
    time.sleep(0.02)
    with lease.while_unleased():
        pass
    assert not can_write(lease, "a", 1)
