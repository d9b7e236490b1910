"""libffm, and libsvm with a slot for each position."""

import numpy as np
import pyarrow.parquet
import pytest

import psgpu
from psgpu import InputError
from psgpu.config.predict_options import PredictConfig
from psgpu.data.first_samples import SAMPLED_ROWS
from psgpu.job.launch import predict
from tests.data.plain_reading import hashed_key
from tests.data.reading import read
from tests.running import train_here


def test_each_field_of_libffm_is_a_slot_with_keys_of_its_own(tmp_path):
    text = "# day one\n+1 qid:4 0:1:1 1:1:1 2:7:0.5 1:0:1 # note\n-1 10:1:1.0 1:5:0\n0\n"
    found = read(tmp_path, text, dense_transform="none")
    assert (found.format, found.schema.sparse, found.schema.dense) == ("libffm", ("0", "1", "10"), ("2",))
    first = [hashed_key("0", b"1"), hashed_key("1", b"1"), hashed_key("1", b"0")]
    assert found.keys == [first, [hashed_key("10", b"1")], []]
    assert found.samples.values[:, [0, 3]].tolist() == [[1, 0.5], [0, 0], [0, 0]]
    assert read(tmp_path, text, raw_keys="*").keys == [[1, 1, 0], [1], []]


def test_a_field_with_several_indexes_and_other_values_is_dense_only_if_named(tmp_path):
    text = "1 0:1:1 1:4:0.5\n0 0:2:1 1:5:0.25\n"
    with pytest.raises(InputError, match="f0:1: '1:4:0.5' .* --dense"):
        read(tmp_path, text)
    assert read(tmp_path, text, dense="1", dense_transform="none").samples.values[:, 3].tolist() == [0.5, 0.25]


def test_a_field_that_is_named_as_dense_may_change_its_index_late(tmp_path):
    text = "1 0:1:1 2:41:0.5\n" * SAMPLED_ROWS + "0 0:1:1 2:42:0.25\n"
    assert read(tmp_path, text, dense="2", dense_transform="none").samples.values[-1, 3] == 0.25


@pytest.mark.parametrize("sparse", ["0,2", "*"])
def test_a_field_that_is_named_as_sparse_takes_any_value_with_one_warning(tmp_path, caplog, sparse):
    text = "1 0:9:0.36 2:41:0.9 2:42:0.3 2:43:0\n0 0:8:0.5\n"
    with pytest.raises(InputError, match="Name the slot in --sparse"):
        read(tmp_path, text)
    found = read(tmp_path, text, sparse=sparse, raw_keys="*")
    assert found.keys == [[9, 41, 42], [8]] and not found.parser.notes
    (warning,) = caplog.messages
    assert "are not used" in warning and warning.endswith(": 0, 2")


def test_a_field_that_appears_late_is_noted(tmp_path):
    found = read(tmp_path, "1 0:1:1\n" * (SAMPLED_ROWS - 1), "0 1:1:1\n0 2:1:1\n")
    assert (found.schema.sparse, found.parser.unknown) == (("0", "1"), {"2"})


def test_lines_must_have_as_many_positions_as_most_have(tmp_path):
    text = "1 1:1\n1 qid:3 1:1 1:1 9:0.5\n0 2:1 0:0 9:2\n0 2:1 6:1 9:1 10:1\n"
    options = {"format": "libsvm-positions", "dense_transform": "none"}
    with pytest.raises(InputError, match="f0:1: the line has 1 positions and must have 3"):
        read(tmp_path, text, **options)
    found = read(tmp_path, text, max_bad_lines=2, **options)
    assert [fault.line for fault in found.bad] == [1, 4]
    assert found.keys == [[hashed_key("1", b"1"), hashed_key("2", b"1")], [hashed_key("1", b"2")]]
    assert found.samples.values[:, 3].tolist() == [0.5, 2]


@pytest.mark.parametrize(
    ("format", "line"), [("libffm", "1:{}:1 2:{}:1 3:0:{}\n"), ("libsvm-positions", "{}:1 {}:1 0:{}\n")]
)
def test_a_model_scores_unlabelled_lines_and_a_dict_of_its_slots_alike(tmp_path, caplog, format, line):
    rows = [(i % 3, i % 5, i % 2 + i // 30 / 2) for i in range(60)]
    (tmp_path / "train").write_text("".join(f"{int(row[0] == 1)} {line.format(*row)}" for row in rows))
    (tmp_path / "new").write_text("".join(line.format(*row) for row in rows[:3]))  # field 3 has only 0 and 1 here
    train_here(train=tmp_path / "train", format=format, model="lr", batch_size=8, output=tmp_path / "model")

    def scores():
        paths = {"checkpoint": tmp_path / "model", "data": tmp_path / "new", "output": tmp_path / "scores"}
        predict(PredictConfig(workers=0, device="cpu", overwrite=True, **paths))
        return pyarrow.parquet.read_table(tmp_path / "scores/predictions.parquet")["prediction"].to_pylist()

    expected = psgpu.load(tmp_path / "model").predict(dict(zip("123", zip(*rows[:3], strict=True), strict=True)))
    assert len(set(expected.tolist())) == 3
    np.testing.assert_allclose(scores(), expected, atol=1e-5)

    extra = " 4:1:1" if format == "libffm" else " 1:1"
    (tmp_path / "new").write_text(f"1 {line.format(*rows[0]).strip()}{extra}")
    scores()
    assert "not read" not in caplog.text
    train_here(train=tmp_path / "new", init_from=tmp_path / "model", output=tmp_path / "next")
    assert "1 in the data and not read (4)" in caplog.text
