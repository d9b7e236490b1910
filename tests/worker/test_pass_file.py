import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from psgpu.embedding.numbering import HostNumbering
from psgpu.embedding.table_features import TableFeatures
from psgpu.native.pages import Arena
from psgpu.native.threads import ONE_THREAD
from psgpu.system.timers import StageTimers
from psgpu.worker.feed.reading.collector import Collector
from psgpu.worker.feed.reading.cutter import Piece, Skipped
from psgpu.worker.feed.reading.parsed import ParsedPass, Reading
from psgpu.worker.feed.reading.pass_file import DamagedError, read_pass, write_pass
from psgpu.worker.job_state import Position
from tests.worker.test_deal import numbered_samples

READING = Reading(
    token=2**61,
    size=9,
    ends_phase=False,
    next_position=Position(file=1, samples=4),
    fraction=0.1,
    bad_lines=1,
    skipped=(Skipped(number=0, file=1, line=3, reason="'\udcffä' is not a number"),),
    unknown_slots=frozenset({"9"}),
    empty_slots=frozenset(),
    notes={"price": "price holds \udcffä"},
)


def parsed_pass(count):
    samples = numbered_samples(count, ragged_from=3)
    collector = Collector(
        samples[:0],
        [HostNumbering(TableFeatures([0])), HostNumbering(TableFeatures([]))],
        [0],
        ONE_THREAD,
        StageTimers(),
    )
    return ParsedPass(collector.collect([Piece(0, samples)]), READING)


def write(path, parsed):
    with path.open("wb") as file:
        write_pass(file, parsed, "input", ONE_THREAD)


def read(path, identity="input"):
    with path.open("rb") as file:
        return read_pass(file, identity, Arena(np.uint8), ONE_THREAD)


def contents(parsed):
    arrays = parsed.share.arrays()
    return parsed.reading, {name: (array.dtype, array.shape, array.tobytes()) for name, array in arrays.items()}


@pytest.mark.parametrize("samples", [0, 3, 150_000])
def test_a_pass_comes_back_whole_and_only_for_its_input(tmp_path, samples):
    parsed = parsed_pass(samples)
    write(tmp_path / "pass", parsed)
    assert contents(read(tmp_path / "pass")) == contents(parsed)
    assert read(tmp_path / "pass", "other") is None


@settings(max_examples=300)
@given(place=st.floats(0, 1, exclude_max=True), removed=st.sampled_from([0, 1, 10**6]), added=st.binary(max_size=1))
def test_a_damaged_file_never_gives_other_samples(tmp_path_factory, place, removed, added):
    path = tmp_path_factory.getbasetemp() / "damaged-pass"
    parsed = parsed_pass(9)
    write(path, parsed)
    whole = path.read_bytes()
    start = int(place * len(whole))
    path.write_bytes(whole[:start] + added + whole[start + removed :])
    try:
        found = read(path)
    except DamagedError:
        return
    assert found is None or contents(found) == contents(parsed)
