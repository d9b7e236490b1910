"""The rule ftrl in jobs, on servers and in psgpu-table."""

import json

import numpy as np
import pytest

import psgpu
from psgpu import InputError
from psgpu.checkpoint.manifest import open_checkpoint
from psgpu.config.table_config import Rule
from tests.making import write_log
from tests.running import SMOOTH_SGD, assert_same_model, published, run, saved_lines, train_here

pytestmark = pytest.mark.xdist_group("ftrl")

L1 = 0.5
# Places in a line of a table whose embedx has two weights.
EMBED_W, LINEAR_SUM = 3, 4
EMBEDX = slice(6, 8)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_log(tmp_path_factory.mktemp("log"), [200]).options | SMOOTH_SGD | {"batch_size": 32, "shuffle": False}


@pytest.fixture(scope="module")
def options(data):
    return data | {"sparse_optimizer": "ftrl", "sparse_lr": 0.25, "sparse_l1": L1, "embedding_dim": 2}


@pytest.fixture(scope="module")
def output(options, tmp_path_factory):
    output = tmp_path_factory.mktemp("job")
    train_here(**options, output=output)
    return output


def test_the_options_reach_both_parts_and_l1_holds_weights_at_zero(output):
    (table,) = open_checkpoint(output).descriptor().tables
    assert table.embed == table.embedx == Rule("ftrl", 0.25, 0.01, l1=L1)
    lines = saved_lines(output).values()
    is_zero = [line[EMBED_W] == 0 for line in lines]
    assert any(is_zero) and not all(is_zero)
    assert is_zero == [abs(line[LINEAR_SUM]) <= 0.25 * L1 for line in lines]


def test_a_later_job_goes_on_with_the_rule_and_its_state(data, options, output, tmp_path):
    train_here(**options, epochs=2, output=tmp_path / "both")
    train_here(**data, init_from=output, output=tmp_path / "second")
    assert_same_model(tmp_path / "second", tmp_path / "both", tolerance=1e-7)


def test_a_publication_and_psgpu_table_have_the_weights(options, tmp_path):
    train_here(**options, end_of_day=True, publish=tmp_path / "published", output=tmp_path / "out")
    weights = {key: [line[EMBED_W], *line[EMBEDX]] for key, line in saved_lines(tmp_path / "out").items()}
    rows = published(tmp_path / "published")
    assert rows and all(row[2:] == weights[key] for key, row in rows.items())
    key = max(rows, key=lambda key: abs(weights[key][0]))
    shown = json.loads(run("table", "inspect", tmp_path / "out", key=key).stdout)["tables"]["0"][str(key)]
    assert [shown["embed_w"], *shown["embedx"]] == weights[key]


def test_l1_is_refused_with_another_rule(data, tmp_path):
    with pytest.raises(
        InputError, match="--sparse-l1 is a setting of --sparse-optimizer ftrl, and the rule is adagrad"
    ):
        train_here(**data, sparse_l1=1, output=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_server_applies_the_rule():
    with psgpu.serve(width=2, rule="ftrl", rate=0.5, initial_range=0) as address, psgpu.Client(address) as client:
        client.push([7], np.float32([[3, 0]]))
        client.push([7], np.float32([[4, -1]]))
        # Without penalties a step is the rate times g / (1 + the root of all squares so far).
        np.testing.assert_allclose(client.pull([7]), [[-0.5 * (3 / 4 + 4 / 6), 0.5 / 2]], rtol=1e-6)
