"""The rules torch_adagrad and torch_sparse_adam in jobs, and above all the second's count of steps."""

import pytest

from psgpu.checkpoint.manifest import open_checkpoint
from psgpu.config.table_config import Rule
from tests.gpus import train_on_gpus
from tests.job.test_stopping import options_for, stop
from tests.making import table_text, write_log
from tests.running import SMOOTH_SGD, assert_same_model, published, saved_lines, train_here

pytestmark = pytest.mark.xdist_group("torch rules")

STEPS = 6  # in an epoch


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    files = write_log(tmp_path_factory.mktemp("log"), [32 * STEPS]).options
    return files | SMOOTH_SGD | {"batch_size": 32, "pass_size": 64, "shuffle": False}


@pytest.fixture(scope="module")
def options(data):
    return data | {"sparse_optimizer": "torch_sparse_adam"}


@pytest.fixture(scope="module")
def two_epochs(options, tmp_path_factory):
    output = tmp_path_factory.mktemp("job")
    train_here(**options, epochs=2, output=output)
    return output


def test_each_row_has_the_number_of_its_last_step(two_epochs):
    embed_w_step = 6  # after slot, show, click, embed_w and its two moments
    assert {line[embed_w_step] for line in saved_lines(two_epochs).values()} == set(range(STEPS + 1, 2 * STEPS + 1))


def test_a_later_job_goes_on_counting_on_other_shards(data, options, two_epochs, tmp_path):
    train_here(**options, output=tmp_path / "first")
    train_here(**data, init_from=tmp_path / "first", shards=2, output=tmp_path / "second")
    assert_same_model(tmp_path / "second", two_epochs, tolerance=1e-7)


def test_two_workers_count_alike(options, two_epochs, tmp_path):
    train_here(**options, epochs=2, workers=2, output=tmp_path)
    assert_same_model(tmp_path, two_epochs)


@pytest.mark.gpu
def test_replayed_steps_count_themselves(options, two_epochs, tmp_path):
    train_on_gpus(**options, epochs=2, cuda_graph=True, output=tmp_path)
    assert_same_model(tmp_path, two_epochs)


def test_a_job_that_stops_within_a_pass_resumes_to_the_same_bits(tmp_path):
    (tmp_path / "fleet").write_text(table_text("torch_sparse_adam"))
    options = options_for(tmp_path, tmp_path / "fleet", "Stopping", samples=512, batch_size=4)
    options |= {"eval": (), "dump_fields": ()}
    train_here(**options, output=tmp_path / "whole")
    stop(**options, output=tmp_path / "out")
    train_here(**options, output=tmp_path / "out")
    assert_same_model(tmp_path / "out", tmp_path / "whole", tolerance=0)


@pytest.mark.parametrize(
    "rule",
    [Rule("torch_adagrad", 0.01, 0.01, initial_g2sum=0, ada_epsilon=1e-10), Rule("torch_sparse_adam", 0.001, 0.01)],
    ids=lambda rule: rule.name,
)
def test_the_option_gives_torchs_defaults_and_a_publication_has_the_weights(data, tmp_path, rule):
    job = {"sparse_optimizer": rule.name, "end_of_day": True, "publish": tmp_path / "published"}
    train_here(**data, **job, output=tmp_path / "out")
    (table,) = open_checkpoint(tmp_path / "out").descriptor().tables
    assert table.embed == table.embedx == rule
    embedx = 5 if rule.name == "torch_adagrad" else 7  # its place in a line, after embed_w's state
    weights = {key: [line[3], *line[embedx : embedx + 8]] for key, line in saved_lines(tmp_path / "out").items()}
    rows = published(tmp_path / "published")
    assert rows and all(row[2:] == weights[key] for key, row in rows.items())
