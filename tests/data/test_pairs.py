"""slot:value, feasign:slot and libsvm; bad lines; and shell filters."""

import random

import numpy as np
import pytest

from psgpu import InputError, JobError
from tests.data.reading import read
from tests.making import EDGE_KEYS


@pytest.mark.parametrize("name", ["slot-value", "feasign-slot"])
def test_tokens_in_any_order_come_back_by_slot(tmp_path, name):
    rng, lines, keys, values = random.Random(1), [], [], []
    for i in range(300):
        tokens = [
            (rng.choice(["2", "10", "3", "other"]), rng.choice([0, *EDGE_KEYS, i + 1])) for _ in range(rng.randrange(9))
        ]
        dense = [("x", rng.randrange(8) / 4) for _ in range(2 * (i % 3 > 0))]
        tokens.insert(rng.randint(0, len(tokens)), ("1", i % 2))
        words = (":".join(map(str, token[:: 1 if name == "slot-value" else -1])) for token in tokens + dense)
        lines.append(f"id{i}\t" + rng.choice([" ", "  "]).join(words) + rng.choice(["\n", " \r\n\n"]))
        keys.append([key for slot in ("2", "3", "10") for own, key in tokens if own == slot and key])
        values.append([i % 2, 1, 1, *([value for _, value in dense] or [0, 0])])
    found = read(tmp_path, "".join(lines), format=name, label="1", sparse="2..10", parse_ins_id=True)
    assert (found.keys, found.samples.values.tolist()) == (keys, values)
    assert found.samples.ids[299:].data.tobytes() == b"id299" and found.parser.always_empty == set("456789")


def test_libsvm_has_keys_for_its_ones_and_numbers_for_the_rest(tmp_path):
    found = read(tmp_path, "+1 qid:3 0:1 7:0.5 9:1 # note\n\n-1 4:0 9:1.0\n0\n")
    assert (found.format, found.keys, found.samples.values[:, [0, 3]].tolist()) == (
        "libsvm",
        [[0, 9], [9], []],
        [[1, 0.5], [0, 0], [0, 0]],
    )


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
    ],
)
def test_bad_lines_are_refused_or_skipped_and_counted(tmp_path, good, line, message):
    text = f"{good}\n" * 1001 + f"{line}\n\n{good}\n{line}\n"
    for most, place in ((0, 1002), (1, 1005)):
        with pytest.raises(InputError, match=f"f0:{place}: .*{message}"):
            read(tmp_path, text, max_bad_lines=most)
    found = read(tmp_path, text, max_bad_lines=2)
    assert [fault.line for fault in found.bad] == [1002, 1005] and found.samples.origin[-2:].tolist() == [1001, 1004]


@pytest.mark.parametrize("clean", ["click:1 a:15 x:1.5 a:7\n", "1 3:1 4:0.5 # c\n", 'label,a,x\n1,"p,q",2.5\n'])
def test_damaged_text_parses_or_is_refused_but_never_crashes(tmp_path, clean):
    rng, refused = random.Random(0), 0
    for _ in range(150):
        data = bytearray((clean + clean.splitlines(True)[-1] * 2).encode())
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] = rng.choice(b'\0\n\r\t :,"#019-.e\xff')
        try:
            samples = read(tmp_path, bytes(data), max_bad_lines=1).samples
        except InputError:
            refused += 1
        else:
            assert samples.sizes.sum() == len(samples.keys.data) and np.isfinite(samples.values).all()
    assert 10 < refused < 150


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
