"""Jobs whose servers or whose directory of publications are away for a while."""

import shutil
import signal

import numpy as np
import pytest

from psgpu.checkpoint.manifest import ROOT_SCOPE, open_checkpoint
from tests.making import write_log
from tests.running import (
    MODELS,
    address_of,
    assert_same_model,
    free_ports,
    pausing_config,
    published,
    saved_lines,
    serving,
    started,
    train,
    wait_for_pause,
)
from tools.soak.proxy import Proxy


@pytest.fixture
def options(fleet_desc, tmp_path):
    job = {"fleet_desc": fleet_desc, "model": f"{MODELS}:Smooth", "device": "cpu", "threads_per_worker": 1}
    sizes = {"workers": 2, "batch_size": 100, "pass_size": 200}
    return write_log(tmp_path, [1500, 300]).options | job | sizes


@pytest.mark.slow
def test_a_job_rides_out_a_reset_and_a_killed_durable_server_to_the_same_bits(options, fleet_desc, tmp_path):
    options |= {"checkpoint_every": 2, "publish_every": 1, "end_of_day": True}
    with serving(fleet_desc=fleet_desc) as address:
        train(**options, servers=address, output=tmp_path / "calm", publish=tmp_path / "calm-published")

    gate = tmp_path / "gate"
    durable = {"fleet_desc": fleet_desc, "data_dir": tmp_path / "rows", "listen": f"127.0.0.1:{free_ports(1)[0]}"}
    with started("serve", **durable) as server, Proxy(address_of(server)) as proxy:
        places = {"servers": proxy.address, "output": tmp_path / "out", "publish": tmp_path / "published"}
        with started("train", config=pausing_config(gate, step=5), **options | places) as job:
            wait_for_pause(job, gate, workers=2)
            server.send_signal(signal.SIGKILL)
            server.wait()
            gate.unlink()
            with started("serve", **durable) as again:
                address_of(again)
                proxy.reset()
                _, errors = job.communicate(timeout=200)
    assert job.returncode == 0, errors
    assert_same_model(tmp_path / "out", tmp_path / "calm", tolerance=0)
    assert published(tmp_path / "published") == published(tmp_path / "calm-published")


def test_failed_publications_cost_no_training_and_a_resume_makes_up_for_them(options, tmp_path):
    gate = tmp_path / "gate"
    directory = tmp_path / "published"
    options |= {"output": tmp_path / "out", "publish": directory, "publish_every": 1, "base_threshold": 0}
    with started("train", config=pausing_config(gate, step=5), **options) as job:
        wait_for_pause(job, gate, workers=2)
        directory.rename(tmp_path / "away")
        directory.write_text("in the way")
        gate.unlink()
        _, errors = job.communicate(timeout=200)
    assert job.returncode == 1 and "--resume publishes it" in errors.splitlines()[-1], errors
    assert "a publication has failed, and the job goes on" in errors
    assert open_checkpoint(tmp_path / "out").manifest.progress.passes == 9

    directory.unlink()
    shutil.move(tmp_path / "away", directory)
    train(config=gate.with_suffix(".toml"), **options, resume=True)
    assert open_checkpoint(directory).read(ROOT_SCOPE) == open_checkpoint(tmp_path / "out").read(ROOT_SCOPE)
    rows = published(directory)
    lines = saved_lines(tmp_path / "out")
    assert rows.keys() == lines.keys()
    assert np.sum([row[0] for row in rows.values()]) > 1800
