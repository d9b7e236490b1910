"""Cutting files into passes, on workers that are threads."""

import contextlib
import gzip
from typing import NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from psgpu import InputError
from psgpu.config.slot import Slot
from psgpu.data.columns import choose_columns
from psgpu.data.formats.lines.multislot import MultiSlot
from psgpu.data.paths import find_files
from psgpu.data.samples import LINE_BITS
from psgpu.schema import Feature, Schema, TableSchema, Target
from psgpu.system.timers import StageTimers
from psgpu.worker.feed.reading.cutter import Cutter
from psgpu.worker.job_plan import DataPlan, Selection
from psgpu.worker.job_state import Phase, Position
from tests.threaded_workers import on_workers

FORMAT = MultiSlot("multislot", (Slot("label", holds_keys=False, width=1), Slot("key", holds_keys=True)))
SCHEMA = Schema(
    features=(Feature(name="key", table=0, key_mode="raw"),),
    dense_features=(),
    targets=(Target(name="label"),),
    tables=(TableSchema(0, ("key",), width=1, embed_w=0),),
)
PADDING = " " * 1000  # so that a file of a few dozen lines is several units


class Sample(NamedTuple):
    file: int
    line: int
    key: int


class CutPass(NamedTuple):
    samples: list
    next_position: Position
    bad_lines: int


def write_files(directory, files):
    """A file is whether it is compressed, and a letter for each line: s(ample), b(ad) or e(mpty)."""
    expected = []
    for number, (compressed, kinds) in enumerate(files):
        lines = []
        for line, kind in enumerate(kinds, 1):
            key = 1000 * number + line
            lines.append({"s": f"1 0 1 {key}", "b": "1 0 2 7", "e": ""}[kind] + PADDING + "\n")
            if kind == "s":
                expected.append(Sample(number, line, key))
        text = "".join(lines).encode()
        (directory / f"part-{number}").write_bytes(gzip.compress(text) if compressed else text)
    return expected


def cut_on_worker(data, start, readers, group):
    """Return, for each pass, this worker's samples by their number in the pass, and where the pass ended."""
    cutter = Cutter(
        data,
        Phase.TRAIN,
        start,
        parser=FORMAT.parser(data.columns, data.max_bad_lines),
        group=group,
        readers=readers,
        most_readers=readers,
        timeout=60,
        timers=StageTimers(),
        report_skipped=lambda skipped: None,
    )
    passes = []
    with contextlib.closing(cutter):
        while not cutter.finished():
            own = []
            for piece in cutter.cut():
                origins = piece.samples.origin + piece.origin_before
                for i, (origin, key) in enumerate(zip(origins, piece.samples.keys.data, strict=True)):
                    own.append((piece.start + i, Sample(*divmod(int(origin), 1 << LINE_BITS), int(key))))
            cutter.finished()
            passes.append((own, cutter.size, cutter.position, cutter.bad_lines))
    return passes


def plan_of(directory, pass_size, max_bad_lines, selection=None):
    columns = choose_columns(SCHEMA, FORMAT.slots, ins_id=None)
    return DataPlan(
        format=FORMAT,
        columns=columns,
        eval_columns=columns,
        selections={Phase.TRAIN: selection} if selection else {},
        files={Phase.TRAIN: find_files([str(directory)])},
        batch_size=1,
        pass_size=pass_size,
        shuffle=False,
        max_bad_lines=max_bad_lines,
        feed_text="",
    )


def cut(data, workers, readers, start):
    passes = []
    for parts in zip(*on_workers(workers, lambda group: cut_on_worker(data, start, readers, group)), strict=True):
        ((size, position, bad_lines),) = {part[1:] for part in parts}  # all workers agree
        numbered = sorted(entry for part in parts for entry in part[0])
        assert [number for number, _ in numbered] == list(range(size))
        passes.append(CutPass([sample for _, sample in numbered], position, bad_lines))
    return passes


lines = st.lists(st.sampled_from(["s", "s" * 7, "s" * 30, "b", "e", "e" * 20]), max_size=6).map("".join)
files = st.lists(st.tuples(st.booleans(), lines), min_size=1, max_size=4)
layouts = st.tuples(st.integers(1, 3), st.integers(1, 3))


@settings(max_examples=40)
@given(files, st.integers(5, 70), layouts, layouts, st.data())
def test_passes_are_the_samples_in_order_and_any_layout_goes_on_from_any_of_them(
    tmp_path_factory, files, pass_size, layout, later_layout, draws
):
    directory = tmp_path_factory.mktemp("data")
    expected = write_files(directory, files)
    bad_lines = sum(kinds.count("b") for _, kinds in files)
    data = plan_of(directory, pass_size, max_bad_lines=bad_lines)

    passes = cut(data, *layout, start=Position())
    assert [own.samples for own in passes] == [
        expected[start : start + pass_size] for start in range(0, len(expected), pass_size)
    ]
    if passes:
        assert passes[-1].bad_lines == bad_lines
    if len(passes) > 1:
        done = draws.draw(st.integers(1, len(passes) - 1))
        resumed = cut(data, *later_layout, start=passes[done - 1].next_position)
        assert [own.samples for own in resumed] == [own.samples for own in passes[done:]]
        assert resumed[-1].bad_lines == bad_lines


@settings(max_examples=15)
@given(files, st.integers(5, 30), layouts, layouts)
def test_the_held_out_samples_are_those_that_training_lacks_on_any_layout_and_after_any_pass(
    tmp_path_factory, files, pass_size, layout, other_layout
):
    directory = tmp_path_factory.mktemp("data")
    expected = write_files(directory, files)
    training = plan_of(directory, pass_size, max_bad_lines=99, selection=Selection(eval_fraction=0.3))
    held_out = plan_of(directory, pass_size, 99, selection=Selection(eval_fraction=0.3, takes_held_out=True))
    passes = cut(training, *layout, start=Position())
    both = [*passes, *cut(held_out, *other_layout, start=Position())]
    assert sorted(sample for own in both for sample in own.samples) == expected
    assert all(len(own.samples) == pass_size for own in passes[:-1])
    if len(passes) > 1:
        resumed = cut(training, *other_layout, start=passes[0].next_position)
        assert [own.samples for own in resumed] == [own.samples for own in passes[1:]]


def test_equal_negatives_are_drawn_independently_and_by_the_seed(tmp_path):
    (tmp_path / "part").write_text("1 0 1 7\n1 1 1 8\n" * 4000)

    def negatives(seed):
        selection = Selection(eval_fraction=0.5, negative_rate=0.25, seed=seed)
        (only,) = cut(plan_of(tmp_path, 8000, 0, selection), 1, 1, start=Position())
        assert 1850 < sum(sample.key == 8 for sample in only.samples) < 2150
        return {sample.line for sample in only.samples if sample.key == 7}

    first, second = negatives(seed=0), negatives(seed=1)
    assert 420 < len(first) < 580
    assert 80 < len(first & second) < 170


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize(("allowed", "place"), [(0, "part-0:41: "), (1, "part-1:26: "), (2, "part-1:27: ")])
def test_every_worker_raises_the_first_bad_line_past_the_limit(tmp_path, workers, allowed, place):
    write_files(tmp_path, [(False, "s" * 40 + "b" + "s" * 9), (True, "s" * 25 + "bbs")])
    data = plan_of(tmp_path, pass_size=16, max_bad_lines=allowed)

    def message(group):
        with pytest.raises(InputError) as raised:
            cut_on_worker(data, Position(), 2, group)
        return str(raised.value)

    (text,) = set(on_workers(workers, message))
    assert text.startswith(f"{tmp_path}/{place}")
    assert (f"--max-bad-lines is {allowed}" in text) == (allowed > 0)
