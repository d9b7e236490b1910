"""importance.json is read back as it was written, and any other file gets one error."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from psgpu.analysis.importance_file import (
    Estimate,
    FeatureImportance,
    Importance,
    LabelImportance,
    Model,
    read_importance,
    write_importance,
)
from psgpu.errors import InputError
from psgpu.system.storage import locate

VERSION_1 = """{"format": "psgpu-importance", "version": 1, "samples": 90, "samples_in_data": 900, "repeats": 3,
 "model": {"checkpoint": "/out/checkpoint/000001", "weights": "0123456789abcdef"},
 "labels": [{"name": "clicked", "loss": "binary", "samples": 90, "base_loss": 0.5, "base_auc": 0.75, "features": [
  {"name": "città", "loss_rise": {"value": 0.25, "interval": [0.125, 0.375]},
   "auc_fall": {"value": 0, "interval": null}, "derived": ["città*ad"]}]}]}"""

CITY = FeatureImportance(
    name="città",
    loss_rise=Estimate(value=0.25, interval=(0.125, 0.375)),
    auc_fall=Estimate(value=0.0, interval=None),
    derived=("città*ad",),
)
CLICKED = LabelImportance(name="clicked", loss="binary", samples=90, base_loss=0.5, base_auc=0.75, features=(CITY,))
MODEL = Model(checkpoint="/out/checkpoint/000001", weights="0123456789abcdef")
IMPORTANCE = Importance(samples=90, samples_in_data=900, repeats=3, labels=(CLICKED,), model=MODEL)


def test_version_1_is_read_and_written(tmp_path):
    path = tmp_path / "importance.json"
    path.write_text(VERSION_1, encoding="utf-8")
    assert read_importance(locate(path)) == IMPORTANCE
    write_importance(locate(path), IMPORTANCE)
    assert json.loads(path.read_text()) == json.loads(VERSION_1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "damaged"),
        (VERSION_1[:100], "damaged"),
        ("[" * 100_000, "damaged"),
        ("[]", "not written by psgpu-predict --importance"),
        ('{"version": 1}', "not written by psgpu-predict --importance"),
        (VERSION_1.replace('"version": 1', '"version": 2'), "format version 2; .* Upgrade it"),
        (VERSION_1.replace("0.25", '"much"'), r"damaged: .*labels\[0\].features\[0\].loss_rise.value"),
        (VERSION_1.replace("0.25", "NaN"), "damaged"),
        (VERSION_1.replace("0.25", "1e999"), "damaged"),
        (VERSION_1.replace("città", "\\ud800"), "damaged"),
    ],
    ids=range(10),
)
def test_another_file_is_refused_by_name(tmp_path, text, message):
    path = tmp_path / "importance.json"
    path.write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=f"importance.json: {message}"):
        read_importance(locate(path))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"importance\.json: No such file"):
        read_importance(locate(tmp_path / "importance.json"))


@given(place=st.integers(0, len(VERSION_1) - 1), byte=st.integers(0, 255))
def test_a_changed_byte_gives_a_result_or_an_input_error(tmp_path_factory, place, byte):
    path = tmp_path_factory.getbasetemp() / "changed-importance.json"
    changed = bytearray(VERSION_1.encode())
    changed[place] = byte
    path.write_bytes(changed)
    try:
        result = read_importance(locate(path))
    except InputError as error:
        assert str(error).startswith(str(path))
    else:
        assert len(result.labels) == 1
