"""slot:value, feasign:slot and libsvm; bad lines; and shell filters."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from psgpu import InputError, JobError
from psgpu.data.first_samples import SAMPLED_ROWS
from psgpu.data.paths import find_files
from tests.data.fuzzing import damaged
from tests.data.reading import data_source, read
from tests.making import EDGE_KEYS


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("pairs")


sparse_pairs = st.lists(
    st.tuples(st.sampled_from(["2", "10", "3", "other"]), st.sampled_from([0, 1, 77, *EDGE_KEYS])), max_size=8
)
dense_values = st.lists(st.sampled_from([0.0, 0.25, 1.75]), min_size=2, max_size=2)


@pytest.mark.parametrize("name", ["slot-value", "feasign-slot"])
@settings(max_examples=30)
@given(written=st.lists(st.tuples(sparse_pairs, dense_values | st.just([])), max_size=10), data=st.data())
def test_tokens_in_any_order_come_back_by_slot(directory, name, written, data):
    written = [([("2", 5), ("3", 6), ("10", 7)], [0.5, 1.5]), *written]  # so that every slot occurs
    text = ""
    keys = []
    values = []
    for i, (sparse, dense) in enumerate(written):
        label = i % 2
        pairs = [*sparse, *(("x", value) for value in dense)]
        pairs.insert(data.draw(st.integers(0, len(pairs))), ("1", label))
        tokens = [f"{slot}:{value}" if name == "slot-value" else f"{value}:{slot}" for slot, value in pairs]
        separator, end = data.draw(st.sampled_from([(" ", "\n"), ("  ", " \r\n\n")]))
        text += f"id{i}\t{separator.join(tokens)}{end}"
        keys.append([key for wanted in ("2", "3", "10") for slot, key in sparse if slot == wanted and key != 0])
        values.append([label, 1, 1, *(dense or [0, 0])])
    found = read(directory, text, format=name, label="1", sparse="2..10", parse_ins_id=True)
    assert found.keys == keys
    assert found.samples.values.tolist() == values
    assert found.samples.ids.data.tobytes() == b"".join(b"id%d" % i for i in range(len(written)))
    assert found.parser.always_empty == set("456789")


def test_libsvm_has_keys_for_its_ones_and_numbers_for_the_rest(tmp_path):
    found = read(tmp_path, "+1 qid:3 0:1 7:0.5 9:1 # note\n\n-1 4:0 9:1.0\n0\n")
    assert found.format == "libsvm"
    assert found.keys == [[0, 9], [9], []]
    assert found.samples.values[:, [0, 3]].tolist() == [[1, 0.5], [0, 0], [0, 0]]


def test_detection_never_guesses(tmp_path):
    assert read(tmp_path, "click:1 a:5\n").format == "slot-value"
    assert read(tmp_path, "1:click 5:a\n").format == "feasign-slot"
    with pytest.raises(InputError, match="could be slot:value or feasign:slot"):
        read(tmp_path, "0:1 435:3\n")


@pytest.mark.parametrize(
    ("good", "line", "message"),
    [
        ("click:1 a:5 x:0.5", "click:1 a", "'a' is not slot:value"),
        ("click:1 a:5 x:0.5", "a:5", 'slot "click" has 0 values'),
        ("click:1 a:5 x:0.5", "click:1 x:1 x:2", 'slot "x" has 2 values, and must have 1'),
        ("click:1 a:5 x:0.5", "click:1 a:paris", "no 64-bit key"),
        ("click:1 a:5 x:0.5", "click:3", "holds 3"),
        ("1 3:1", "1 3:0.5", "Name that index in --dense"),
        ("1 3:1", "1 3:nan", "the value of '3:nan' is no finite float32"),
        ("1 3:1", "1 0:3:1", "give --format libffm"),
        ("1 0:3:1", "1 3:1", "give --format libsvm"),
        ("1 0:3:1", "1 0:4:0.5", 'slot "0" a value other than 0 or 1.* --dense'),
        ("1 0:3:0.5 1:3:1", "1 0:4:0.5", "'0:4:0.5' is not the one index, 3,"),
    ],
)
def test_bad_lines_are_refused_or_skipped_and_counted(tmp_path, good, line, message):
    text = f"{good}\n" * SAMPLED_ROWS + f"{line}\n\n{good}\n{line}\n"
    for most, place in ((0, 1), (1, 4)):
        with pytest.raises(InputError, match=f"f0:{SAMPLED_ROWS + place}: .*{message}"):
            read(tmp_path, text, max_bad_lines=most)
    found = read(tmp_path, text, max_bad_lines=2)
    assert [fault.line - SAMPLED_ROWS for fault in found.bad] == [1, 4]
    assert (found.samples.origin[-2:] - SAMPLED_ROWS).tolist() == [0, 3]


@pytest.mark.parametrize(
    "clean", ["click:1 a:15 x:1.5 a:7\n", "1 3:1 4:0.5 # c\n", "1 0:3:1 1:4:0.5\n", 'label,a,x\n1,"p,q",2.5\n']
)
@given(data=st.data())
def test_damaged_text_is_detected_and_parsed_or_refused(directory, clean, data):
    last_line = clean.splitlines(keepends=True)[-1]
    text = data.draw(damaged(st.just((clean + last_line * 2).encode())))
    try:
        samples = read(directory, text, max_bad_lines=1).samples
    except InputError:
        return
    assert samples.sizes.sum() == len(samples.keys.data) and np.isfinite(samples.values).all()


@pytest.mark.parametrize(
    ("line", "good", "others"),
    [
        ("{} 3:1", "1", ["?", "", "nan"]),
        ("{} 0:3:1", "1", ["?", ""]),
        ("{} a:3", "click:1", ["click:?", "", "click:", "click:1 click:0"]),
        ("3:a {}", "1:click", ["?:click", ":click"]),
        ("{}" + "\t3" * 39, "1", ["?", ""]),
        ("{} 1 3", "1 1", ["0", "1 ?"]),
    ],
    ids=["libsvm", "libffm", "slot-value", "feasign-slot", "criteo", "multislot"],
)
def test_a_bad_label_makes_a_bad_line_unless_labels_are_optional(tmp_path, line, good, others):
    slots = "".join(f'slots {{ name: "{name}" type: "uint64" is_used: true }} ' for name in ("click", "a"))
    (tmp_path / "feed").write_text(f"multi_slot_desc {{ {slots} }}")
    source = data_source(tmp_path, line.format(good), data_feed=tmp_path / "feed" if good == "1 1" else None)
    (tmp_path / "new").write_text("".join(line.format(label) + "\n" for label in [*others, good]))
    (file,) = find_files([str(tmp_path / "new")])

    strict = next(source.format.parser(source.columns, most_bad=9).read(file, 0, None))
    assert len(strict.bad) == len(others)
    lenient = next(source.format.parser(replace(source.columns, labels_are_optional=True)).read(file, 0, None))
    np.testing.assert_array_equal(lenient.samples.values[:, 0], [np.nan] * len(others) + [1])
    assert lenient.samples.keys.data.tolist() == strict.samples.keys.data.tolist() * (len(others) + 1)


def test_pipe_command_runs_only_when_allowed_and_logkeys_are_ids(tmp_path):
    def run(command, **options):
        slots = "".join(f'slots {{ name: "{name}" type: "uint64" is_used: true }} ' for name in ("click", "a"))
        (tmp_path / "feed").write_text(f'pipe_command: "{command}" multi_slot_desc {{ {slots} }}')
        return read(
            tmp_path,
            "1,id,1,00ff,1,1,1,42\n",
            data_feed=tmp_path / "feed",
            parse_ins_id=True,
            parse_logkey=True,
            **options,
        )

    with pytest.raises(InputError, match="must begin with a count"):
        run(f"touch {tmp_path}/ran")
    assert not (tmp_path / "ran").exists()
    found = run("tr , ' '", allow_pipe_command=True)
    assert (found.keys, found.samples.ids.data.tobytes()) == ([[42]], b"00ff")
    with pytest.raises(JobError, match="f0: .* exited with status 3: broken"):
        run("tr , ' '; echo broken >&2; exit 3", allow_pipe_command=True)
