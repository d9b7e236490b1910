"""A machine that remembers absent names, as an NFS client does."""

import pytest

from psgpu.system.shared_storage import catch_up, wait_until_seen
from psgpu.system.storage import locate
from tests.job.namespaces import remembering_absence
from tests.running import isolated


@pytest.mark.parametrize("wait", [catch_up, wait_until_seen])
def test_a_file_in_a_directory_that_was_absent_is_waited_for(tmp_path, wait):
    with remembering_absence(isolated("mount"), tmp_path, seconds=0.7) as (_, view):
        path = locate(view / "out/job.id")
        assert not path.kind
        (tmp_path / "out").mkdir()
        (tmp_path / "out/job.id").write_text("new")
        wait(path)
        assert path.read() == b"new"


def test_waiting_ends_if_the_file_or_its_content_never_comes(tmp_path):
    path = locate(tmp_path / "job.id")
    catch_up(path / "below", seconds=1e9)  # no directory lists it, so there is nothing to wait for
    assert not wait_until_seen(path, seconds=0.1)
    path.replace(b"old")
    assert not wait_until_seen(path, b"new", seconds=0.1)
    assert wait_until_seen(path, b"old")
