"""Which publications are removed."""

import os
import tempfile
import time

from hypothesis import given, settings
from hypothesis import strategies as st

from psgpu.checkpoint import manifest
from psgpu.checkpoint.old_publications import OldPublications
from psgpu.checkpoint.records import Manifest
from psgpu.system.storage import locate

GRACE = 1000


def publish(root, number, kind, age):
    directory = manifest.numbered(root, number)
    manifest.begin(directory)
    manifest.commit(directory, Manifest(tables=(), files=(), kind=kind, created=time.time() - age))


@settings(max_examples=40)
@given(st.lists(st.sampled_from(["base", "delta"]), max_size=8), st.integers(1, 3), st.integers(0, 8))
def test_only_what_an_old_enough_base_has_replaced_is_removed(kinds, kept, old_ones):
    with tempfile.TemporaryDirectory() as directory:
        root = locate(directory)
        for number, kind in enumerate(kinds, 1):
            publish(root, number, kind, age=2 * GRACE if number <= old_ones else 0)
        OldPublications(root, kept, GRACE).remove()
        bases = [number for number, kind in enumerate(kinds, 1) if kind == "base"]
        for number in range(1, len(kinds) + 1):
            later = [base for base in bases if base > number]
            is_replaced = len(later) >= kept and later[0] <= old_ones
            assert (number not in manifest.complete_numbers(root)) == is_replaced


def test_a_damaged_base_replaces_nothing_and_the_rest_of_a_removal_goes(tmp_path):
    root = locate(tmp_path)
    for number, kind in enumerate(["base", "base", "delta", "base"], 1):
        publish(root, number, kind, age=2 * GRACE)
    (tmp_path / "000001/manifest.json").unlink()
    (tmp_path / "000004/manifest.json").write_text("{")
    (tmp_path / "notes").write_text("a user's")
    OldPublications(root, 1, GRACE).remove()
    assert sorted(os.listdir(tmp_path)) == ["000002", "000003", "000004", "notes"]
