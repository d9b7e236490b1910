"""What a job dumps, and of which samples."""

import numpy as np
import pytest
import xxhash

from psgpu.system.machine import cpu_allowance
from tests.making import write_log
from tests.running import MODELS, dump_lines, dumped, dumped_parameters, saved_scope, train, train_here


def floats(text):
    return np.array(text.split(","), float)


def test_submodules_parameters_and_sampling_by_id(fleet_desc, tmp_path):
    log = write_log(tmp_path, [200])
    output = tmp_path / "out"
    files = log.options | {"fleet_desc": fleet_desc, "eval": log.options["train"], "output": output}
    model = {"model": f"{MODELS}:Smooth", "sparse": "7,tags"}
    dump = {"dump_fields": "x,out,hidden.1,3", "dump_param": "out.weight", "dump_interval": 3}
    train(**files, **model, **dump, dump_file_num=3, dump_name="day")
    assert sorted(path.name for path in (output / "dump/eval").iterdir()) == [f"part-day-0000{i}" for i in range(3)]

    samples = dumped(output / "dump/eval")
    scope = saved_scope(output)
    assert samples.keys() == {f"id{i}" for i in range(200) if xxhash.xxh64_intdigest(b"id%d" % i) % 3 == 0}
    for ins_id, fields in samples.items():
        number = int(ins_id.removeprefix("id"))
        assert floats(fields["x"]).tolist() == log.dense[number].tolist()
        (key,) = log.bags[number][2] or [0]  # slot 3 is dumped although the model does not get it
        assert fields["3"] == str(key)
        expected = scope["out.weight"] @ floats(fields["hidden.1"]) + scope["out.bias"]
        np.testing.assert_allclose(floats(fields["out"]), expected, atol=1e-5)

    parameters = dumped_parameters(output / "dump/train")
    assert list(parameters) == [f"0,{batch},out.weight" for batch in range(7)]
    assert len(set(parameters.values())) == 7
    assert parameters["0,6,out.weight"] == ",".join(f"{value:g}" for value in scope["out.weight"][0])


def criteo_line(number):
    """Its first dense value is its line number. Every tenth line is blank."""
    if number % 10 == 0:
        return ""
    return "\t".join([str(number % 2), str(number), *["1"] * 12, *["ab"] * 26])


def test_ids_are_file_and_line_and_random_sampling_ignores_the_layout(fleet_desc, tmp_path):
    (tmp_path / "data/day").mkdir(parents=True)
    (tmp_path / "data/day/log.tsv").write_text("\n".join(map(criteo_line, range(1, 1001))))
    options = {"fleet_desc": fleet_desc, "train": tmp_path / "data", "hidden": 4, "shards": 1}
    dump = {"dump_fields": "I1", "dump_interval": 2, "dump_sampling": "random"}
    train(**options, **dump, workers=1, output=tmp_path / "one")
    train(**options, **dump, workers=2, output=tmp_path / "two")
    samples = dumped(tmp_path / "two/dump/train")
    assert samples == dumped(tmp_path / "one/dump/train")
    assert 380 < len(samples) < 520  # about half of 900
    for ins_id, fields in samples.items():
        line_number = round(np.expm1(float(fields["I1"])))  # the job took log1p of it
        assert ins_id == f"day/log.tsv:{line_number}"


@pytest.mark.parametrize("dump_format", ["text", "values"])
def test_a_dump_that_the_compute_threads_format_has_the_same_bytes(tmp_path, fleet_desc, dump_format):
    if cpu_allowance() < 2:
        pytest.skip("one CPU has no second compute thread")
    job = write_log(tmp_path, [301]).options | {"fleet_desc": fleet_desc, "model": "lr", "batch_size": 8}
    job |= {"dump_fields": "label,prediction,tags", "dump_param": "bias", "dump_format": dump_format}
    train_here(**job, threads_per_worker=1, output=tmp_path / "one")
    train_here(**job, threads_per_worker=cpu_allowance(), output=tmp_path / "all")
    lines = dump_lines(tmp_path / "one/dump/train")
    assert dump_lines(tmp_path / "all/dump/train") == lines and len(lines) == 301 + 38
