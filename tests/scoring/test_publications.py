"""Scoring from a base and its deltas, loaded once or followed."""

import multiprocessing
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pyarrow as pa
import pytest
import safetensors.numpy
from grpc_health.v1 import health_pb2, health_pb2_grpc

import psgpu
from psgpu import InputError
from psgpu.checkpoint.contents import seeds_of, write_checkpoint
from psgpu.checkpoint.manifest import ROOT_SCOPE, Metadata, open_checkpoint
from psgpu.server import follower
from psgpu.system.storage import locate
from tests.running import serving, wait_until
from tests.scoring.shop import arrays_of, batch_predictions, clicks, json_of, scoring_here, trained

pytestmark = pytest.mark.xdist_group("scored publications")

INFER = "/v2/models/psgpu/infer"
LATER = clicks(30, seed=1, values=40)
EVERY_KEY = {"base_threshold": 0, "delta_threshold": 0, "pass_size": 100, "publish_every": 1}
ENDING_PROGRAM = """
import time, pathlib, psgpu
model = psgpu.load("models", follow=True)
for delta in sorted(pathlib.Path("waiting").iterdir()):
    delta.rename(pathlib.Path("models", delta.name))
while model.version < 3:
    time.sleep(0.001)
"""
MARKING_MODEL = """
from pathlib import Path
from psgpu.models import Dnn as Net
Path(__file__).with_suffix(".ran").touch()
"""


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(follower, "POLL_SECONDS", 0.02)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    directory = tmp_path_factory.mktemp("job")
    return trained(directory, hidden=[8], publish=directory / "models", **EVERY_KEY)


@pytest.fixture(scope="module")
def publications(job):
    found = sorted((job.parent / "models").glob("0*"))
    assert [open_checkpoint(path).manifest.kind for path in found[:4]] == ["base", "delta", "delta", "delta"]
    return found


@pytest.fixture(scope="module")
def scores(publications):
    """By the publication's number. The first delta is of the same pass as the base, and changes nothing."""
    return {int(path.name): psgpu.load(path).predict(LATER) for path in publications}


def publish(source, root, name=None, damage=None):
    """Copy a publication so that it appears whole. `damage` names a file that loses its last byte."""
    shutil.copytree(source, root / "hidden")
    if damage:
        (root / "hidden" / damage).write_bytes((source / damage).read_bytes()[:-1])
    (root / "hidden").rename(root / (name or source.name))


def served(server):
    """Return the version and its scores."""
    status, reply = server.curl(INFER, json_of(LATER))
    assert status == 200, reply
    return int(reply["model_version"]), reply["outputs"][0]["data"]


def assert_comes_to_serve(server, number, expected):
    wait_until(lambda: server.metrics()["psgpu_publication"] == number)
    version, found = served(server)
    assert version == number
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_a_base_and_all_deltas_give_the_checkpoints_predictions(job, publications, scores, tmp_path):
    newest = psgpu.load(job.parent / "models")
    assert newest.version == len(publications)
    expected = batch_predictions(job, LATER, tmp_path / "batch")["prediction"]
    np.testing.assert_allclose(newest.predict(LATER), expected, atol=1e-6)
    assert all(np.abs(scores[number] - scores[number + 1]).max() > 1e-4 for number in (2, 3))


def test_a_delta_without_its_past_is_refused(job, publications, tmp_path):
    for path in (publications[0], publications[2]):
        publish(path, tmp_path)
    with pytest.raises(InputError, match="000003 is a delta, and the publication before it, .*000002, is missing"):
        psgpu.load(tmp_path)
    publish(publications[3], tmp_path, name="000002")
    with pytest.raises(InputError, match="000003 follows another publication than .*000002"):
        psgpu.load(tmp_path)
    with pytest.raises(InputError, match="no base has been published there"):
        psgpu.load(tmp_path / "later", follow=True)
    for path, found in (
        (job, "a job's output"),
        (publications[0], "one checkpoint or publication"),
        (job / "summary.json", "a file"),
    ):
        with pytest.raises(InputError, match=f"is {found}. Give the directory that --publish names"):
            psgpu.load(path, follow=True)


def _predict_in_child(predictor, errors):
    try:
        predictor.predict(LATER)
    except InputError as error:
        errors.put(str(error))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_predictor_follows_until_it_is_closed(publications, scores, tmp_path):
    def followers():
        return {thread for thread in threading.enumerate() if thread.name == "follower"}

    publish(publications[0], tmp_path)
    others = followers()
    with psgpu.load(tmp_path, follow=True) as predictor:
        for path in publications[1:3]:
            publish(path, tmp_path)
            wait_until(lambda: predictor.version == int(path.name))  # noqa: B023
            assert predictor.predict(LATER).tolist() == scores[predictor.version].tolist()
        forking = multiprocessing.get_context("fork")
        errors = forking.Queue()
        child = forking.Process(target=_predict_in_child, args=(predictor, errors))
        child.start()
        assert "cannot cross a fork" in errors.get(timeout=60)
        child.join()
    psgpu.load(tmp_path, follow=True)  # this one ends as nothing refers to it
    wait_until(lambda: followers() <= others)
    assert predictor.predict(LATER).tolist() == scores[3].tolist()


def test_the_server_waits_for_a_base_and_outlives_bad_publications(publications, scores, tmp_path, caplog):
    root = tmp_path / "models"
    with scoring_here(follow=root) as server, grpc.insecure_channel(server.grpc) as channel:
        health = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest(), timeout=120)
        assert next(health).status == health_pb2.HealthCheckResponse.NOT_SERVING
        assert server.curl("/v2/health/live")[0] == 200
        for path, body in (("/v2/health/ready", None), ("/v2/models/psgpu/ready", None), (INFER, json_of(LATER))):
            status, reply = server.curl(path, body)
            assert status == 503 and "not ready" in reply["error"]

        root.mkdir()
        publish(publications[0], root)
        assert next(health).status == health_pb2.HealthCheckResponse.SERVING
        health.cancel()
        assert_comes_to_serve(server, 1, scores[1])

        for damaged_file in (ROOT_SCOPE, "table-0-shard-0.arrow"):
            publish(publications[1], root, damage=damaged_file)
            wait_until(lambda: damaged_file in caplog.text and server.metrics()["psgpu_follow_failing"])  # noqa: B023
            assert_comes_to_serve(server, 1, scores[1])
            (root / "000002").rename(tmp_path / damaged_file)
        publish(publications[1], root)
        publish(publications[2], root)
        assert_comes_to_serve(server, 3, scores[3])
        reply = server.infer("grpc", arrays_of(LATER)).get_response()
        assert reply.parameters["publication_id"].string_param == open_checkpoint(publications[2]).manifest.id


def test_a_start_beside_a_bad_newest_base_serves_what_came_before(publications, scores, tmp_path):
    for path in publications[:3]:
        publish(path, tmp_path)
    publish(publications[0], tmp_path, name="000004", damage=ROOT_SCOPE)
    with scoring_here(follow=tmp_path) as server:
        assert_comes_to_serve(server, 3, scores[3])
        assert server.metrics()["psgpu_follow_failing"] == 1


def test_each_reply_has_the_dense_weights_of_the_publication_that_it_names(publications, tmp_path):
    """Its keys are unknown to all of them, so only the dense weights count."""
    unknown = {"user": ["nobody"], "item": [-1], "history": [[]], "tags": [[]], "price": [3.0], "vector": [[1.0, 2.0]]}
    table = pa.table(unknown)
    expected = {int(path.name): psgpu.load(path).predict(unknown)[0] for path in publications[:4]}
    assert np.diff(sorted(expected[number] for number in (2, 3, 4))).min() > 1e-5
    publish(publications[0], tmp_path)
    seen = set()

    def ask_until_the_last():
        version = 0
        while version < 4:
            result = server.infer("grpc", arrays_of(table))
            version = int(result.get_response().model_version)
            assert result.as_numpy("prediction")[0] == pytest.approx(expected[version], abs=1e-6)
            seen.add(version)

    with scoring_here(follow=tmp_path) as server, ThreadPoolExecutor(2) as threads:
        clients = [threads.submit(ask_until_the_last) for _ in range(2)]
        for path in publications[1:4]:
            wait_until(lambda: int(path.name) - 1 in seen or any(client.done() for client in clients))  # noqa: B023
            publish(path, tmp_path)
        for client in clients:
            client.result()
    assert seen == {1, 2, 3, 4}


def test_rows_on_a_replica_that_follows_too(publications, scores, tmp_path):
    publish(publications[0], tmp_path)
    with serving(follow=tmp_path) as replica, scoring_here(follow=tmp_path, servers=replica) as server:
        assert_comes_to_serve(server, 1, scores[1])
        publish(publications[1], tmp_path)
        publish(publications[2], tmp_path)
        wait_until(lambda: np.allclose(served(server)[1], scores[3], rtol=0, atol=1e-6))


def test_a_later_base_may_change_the_model_but_brings_no_code(publications, scores, tmp_path, caplog):
    code = tmp_path / "net.py"
    code.write_text(MARKING_MODEL)
    days = {"end_of_day": True, "base_threshold": 0}
    trained(tmp_path / "own", model=f"{code}:Net", publish=tmp_path / "own/models", **days)
    wider = {"model": "deepfm", "hidden": [4], "embedding_dim": 5, "sparse": "item,history"}
    trained(tmp_path / "wider", **wider, publish=tmp_path / "wider/models", **days)
    code.with_suffix(".ran").unlink()

    root = tmp_path / "models"
    root.mkdir()
    publish(publications[0], root)
    with psgpu.load(root, follow=True) as predictor:
        publish(tmp_path / "own/models/000001", root, name="000002")
        wait_until(lambda: "A later publication's code is never run" in caplog.text)
        assert predictor.predict(LATER).tolist() == scores[1].tolist()
        publish(tmp_path / "wider/models/000001", root, name="000003")
        wait_until(lambda: predictor.version == 3)
        assert predictor.schema.sparse == ("item", "history")
        expected = batch_predictions(root / "000003", LATER, tmp_path / "batch")["prediction"]
        np.testing.assert_allclose(predictor.predict(LATER), expected, atol=1e-6)
    assert not code.with_suffix(".ran").exists()


def test_int8_publications_give_nearly_the_same_scores(scores, tmp_path):
    trained(tmp_path, hidden=[8], publish=tmp_path / "models", publish_precision="int8", **EVERY_KEY)
    with psgpu.load(tmp_path / "models", follow=True) as predictor:
        change = np.abs(predictor.predict(LATER) - scores[predictor.version]).max()
    assert 0 < change < 1e-3


@pytest.mark.parametrize("wrong", [np.nan, np.inf])
def test_dense_weights_that_are_not_finite_are_refused(publications, tmp_path, caplog, wrong):
    base = open_checkpoint(publications[0])
    variables = safetensors.numpy.load(base.read(ROOT_SCOPE))
    variables["layers.0.linear.bias"] = np.full_like(variables["layers.0.linear.bias"], wrong)
    descriptor = base.descriptor()
    publish(publications[0], tmp_path)
    with psgpu.load(tmp_path, follow=True) as predictor:
        write_checkpoint(
            locate(tmp_path / "000002"),
            descriptor,
            seeds_of(base),
            rows={0: []},
            extra_files={ROOT_SCOPE: safetensors.numpy.save(variables)},
            metadata=Metadata(kind="base", model=base.manifest.model),
        )
        wait_until(lambda: "holds NaN or Inf" in caplog.text)
        assert predictor.version == 1
    with pytest.raises(InputError, match='000002: the dense weight "layers.0.linear.bias" holds NaN or Inf'):
        psgpu.load(tmp_path)


def test_a_program_may_end_while_publications_are_applied(tmp_path):
    trained(tmp_path, hidden=[400, 400], publish=tmp_path / "models", **EVERY_KEY | {"pass_size": 50, "epochs": 5})
    (tmp_path / "waiting").mkdir()
    for delta in sorted((tmp_path / "models").glob("0*"))[1:]:
        delta.rename(tmp_path / "waiting" / delta.name)
    done = subprocess.run([sys.executable, "-c", ENDING_PROGRAM], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
