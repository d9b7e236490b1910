"""A replica whose directory is cleared, filled again or out of reach."""

import contextlib
import os
import shutil
import socket

import numpy as np
import pytest

from psgpu import Client, InputError, Tables, serve
from psgpu.checkpoint.manifest import open_checkpoint
from psgpu.config.paddle.descriptor import plain_descriptor
from psgpu.config.server_options import ServerConfig
from psgpu.server import follower as following
from psgpu.server.server import Server
from psgpu.server.shard.shard_replica import ShardReplica
from psgpu.server.shard.shard_state import ShardState
from psgpu.system.storage import locate
from tests.running import address_of, refusal, started, wait_until

VECTORS = plain_descriptor(4, "naive", rate=1, vector=True, spread=0)


@pytest.fixture(scope="module")
def histories(tmp_path_factory):
    """Two directories of a base and five deltas each. Publication N of "old" has N keys, and of "new" 10 N."""
    root = tmp_path_factory.mktemp("histories")
    for name, step in (("old", 1), ("new", 10)):
        server = Server(ServerConfig(), VECTORS)
        with Client(server.address) as client:
            for number in range(1, 7):
                client.push(np.arange(step * number), np.ones((step * number, 4)), show=100)
                with Tables(server.address) as tables:
                    publish = tables.publish_base if number == 1 else tables.publish_delta
                    publish(root / name)
        server.stop()
    return root


class Replica:
    """It follows a link, so that a test can change the whole directory between two polls."""

    def __init__(self, histories, directory):
        self._histories = histories
        self._directory = directory
        self.link = directory / "link"
        self.show("old", 1, 2, 3)
        self._state = ShardState(VECTORS, (0, 1))
        base = open_checkpoint(self.link / "000001")
        self._state.load(base)
        self.follower = following.Follower(locate(self.link), ShardReplica(self._state), base)
        self.follower.start()
        assert self.keys == 3

    @property
    def keys(self):
        return len(self._state.tables[0])

    def show(self, history, *numbers):
        target = self._directory / "-".join(map(str, [history, *numbers]))
        target.mkdir(exist_ok=True)
        for name in (f"{number:06d}" for number in numbers):
            shutil.copytree(self._histories / history / name, target / name, dirs_exist_ok=True)
        self.point_at(target)

    def point_at(self, target):
        (self._directory / "next").symlink_to(target)
        (self._directory / "next").replace(self.link)


@pytest.fixture
def replica(histories, tmp_path, monkeypatch):
    monkeypatch.setattr(following, "POLL_SECONDS", 0.02)
    replica = Replica(histories, tmp_path)
    yield replica
    replica.follower.stop()


@pytest.mark.parametrize("newest", [1, 2, 3, 4, 6])
def test_a_directory_that_began_again_is_followed_from_its_new_base(replica, newest, caplog):
    replica.show("new", *range(1, newest + 1))
    follower = replica.follower
    wait_until(lambda: replica.keys == 10 * newest and follower.served == newest and not follower.error, 30)
    wait_until(lambda: follower.lag_seconds == 0, 30)
    assert follower.newest == newest
    assert "has begun again; now serving its base 1" in caplog.text


def test_a_new_beginning_with_a_gap_is_followed_up_to_the_gap(replica):
    replica.show("new", 1, 2, 5)
    wait_until(lambda: "000003 is missing, and 5 exists" in replica.follower.error, 30)
    assert replica.keys == 20


@pytest.mark.parametrize(
    "left", [("old",), ("old", 1, 2), ("new", 3), ("new", 4)], ids=["empty", "half cleared", "same", "next"]
)
def test_without_a_newer_base_it_keeps_its_rows_and_reports_failure(replica, left, caplog):
    replica.show(*left)
    wait_until(lambda: "no longer has it" in replica.follower.error, 30)
    assert "still serving publication 3" in caplog.text
    assert replica.keys == 3 and replica.follower.lag_seconds > 0
    replica.show("old", 4)  # what follows the served one is enough
    wait_until(lambda: replica.keys == 4 and not replica.follower.error, 30)


def test_it_goes_on_after_errors_of_the_storage(replica, tmp_path):
    replica.point_at(replica.link)
    wait_until(lambda: "Too many levels of symbolic links" in replica.follower.error, 30)
    (tmp_path / "odd").mkdir()
    (tmp_path / "odd/000004").symlink_to("x" * 300)
    replica.point_at(tmp_path / "odd")
    wait_until(lambda: "File name too long" in replica.follower.error, 30)
    replica.show("old", 1, 2, 3, 4)
    wait_until(lambda: replica.keys == 4 and not replica.follower.error, 30)


def test_a_directory_that_does_not_answer_counts_as_failing(replica, tmp_path, monkeypatch):
    monkeypatch.setattr(following, "_SILENCE_SECONDS", 0.1)
    pipe = tmp_path / "silent/000003/manifest.json"
    pipe.parent.mkdir(parents=True)
    os.mkfifo(pipe)
    with contextlib.closing(open(pipe, "r+b", buffering=0)):  # reading it waits until this is closed
        replica.point_at(tmp_path / "silent")
        wait_until(lambda: "does not answer" in replica.follower.error, 30)
        replica.show("old", 1, 2, 3, 4)
    wait_until(lambda: replica.keys == 4 and not replica.follower.error, 30)


def test_the_command_waits_for_its_first_base(histories, tmp_path):
    link = tmp_path / "models"
    with started("serve", follow=link) as server:
        assert "models has no base yet" in server.stderr.readline()
        link.symlink_to(histories / "old")
        with Client(address_of(server)) as client:
            pulled = client.pull(np.arange(7))
    np.testing.assert_array_equal(pulled[:, 0], [-6, -5, -4, -3, -2, -1, 0])  # each push of a key has taken 1 from it


def test_no_server_waits_where_no_base_can_come_or_its_caller_would_hang(histories, tmp_path):
    assert "is one checkpoint or publication" in refusal("serve", follow=histories / "old/000001")
    with pytest.raises(InputError, match="no base has been published there"), serve(follow=tmp_path):
        pass
    shutil.copytree(histories / "old/000002", tmp_path / "000002")
    assert "no base has been published there" in refusal("serve", follow=tmp_path)


def test_wrong_options_are_refused_before_the_wait_for_a_base(tmp_path, monkeypatch):
    monkeypatch.setattr(following, "wait_for_first_publication", lambda root: pytest.fail("it waits"))
    (tmp_path / "text").write_text("no certificate")
    Server(ServerConfig(data_dir=str(tmp_path / "used")), VECTORS).stop()
    with socket.create_server(("127.0.0.1", 0)) as other:
        taken = f"127.0.0.1:{other.getsockname()[1]}"
        mistakes = {
            "none.prototxt": {"fleet_desc": str(tmp_path / "none.prototxt")},
            "cannot listen": {"listen": taken},
            "--metrics-listen": {"metrics_listen": taken},
            "text": {"tls_cert": str(tmp_path / "text"), "tls_key": str(tmp_path / "text")},
            "holds a server's tables": {"data_dir": str(tmp_path / "used"), "cache_memory": "1M"},
        }
        for message, options in mistakes.items():
            with pytest.raises(InputError, match=message):
                Server(ServerConfig(follow=str(tmp_path / "nowhere"), **options))


def test_the_wait_outlasts_a_failed_listing_and_ends_at_a_jobs_output(histories, tmp_path):
    link = tmp_path / "models"
    (tmp_path / "out").mkdir()
    shutil.copytree(histories / "old", tmp_path / "out/checkpoint")
    with started("serve", follow=link) as server:
        assert "has no base yet" in server.stderr.readline()
        link.symlink_to(link)
        assert "still waiting for a base" in server.stderr.readline()
        link.unlink()
        link.symlink_to(tmp_path / "out")
        assert server.wait(30) == 2
        assert "models is a job's output" in server.stderr.read()
