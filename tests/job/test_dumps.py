import numpy as np
import xxhash

from tests.making import write_log
from tests.running import MODELS, dump_lines, dumped, saved_scope, train


def test_submodules_parameters_and_sampling_by_id(fleet_desc, tmp_path):
    log, output = write_log(tmp_path, [200]), tmp_path / "out"
    dump = {"dump_fields": "x,out,hidden.1,3", "dump_param": "out.weight", "dump_interval": 3, "dump_file_num": 3}
    model = {"model": f"{MODELS}:Smooth", "sparse": "7,tags"}
    train(
        **log.options, **dump, **model, dump_name="day", fleet_desc=fleet_desc, eval=log.options["train"], output=output
    )
    assert sorted(path.name for path in (output / "dump/eval").iterdir()) == [f"part-day-0000{i}" for i in range(3)]
    fields, scope = dumped(output / "dump/eval"), saved_scope(output)
    assert fields.keys() == {f"id{i}" for i in range(200) if xxhash.xxh64_intdigest(b"id%d" % i) % 3 == 0}
    for name, values in fields.items():
        x, out, hidden = (np.array(values[field].split(","), float) for field in ("x", "out", "hidden.1"))
        assert x.tolist() == log.dense[int(name[2:])].tolist()
        assert values["3"] == str((log.bags[int(name[2:])][2] or [0])[0])
        np.testing.assert_allclose(out, scope["out.weight"] @ hidden + scope["out.bias"], atol=1e-5)
    parameters = dict(line.split(")") for line in dump_lines(output / "dump/train") if line.startswith("("))
    assert list(parameters) == [f"(0,{batch},out.weight" for batch in range(7)] and len(set(parameters.values())) == 7
    assert parameters["(0,6,out.weight"] == ",".join(f"{value:g}" for value in scope["out.weight"][0])


def test_ids_are_file_and_line_and_random_sampling_ignores_the_layout(fleet_desc, tmp_path):
    (tmp_path / "data/day").mkdir(parents=True)
    rows = ["\t".join([str(i % 2), str(i), *["1"] * 12, *["ab"] * 26]) if i % 10 else "" for i in range(1, 1001)]
    (tmp_path / "data/day/log.tsv").write_text("\n".join(rows))
    options = {"fleet_desc": fleet_desc, "train": tmp_path / "data", "hidden": 4, "dump_fields": "I1"}
    for workers in (1, 2):
        train(
            **options,
            dump_interval=2,
            dump_sampling="random",
            workers=workers,
            shards=1,
            output=tmp_path / str(workers),
        )
    fields = dumped(tmp_path / "2/dump/train")
    assert fields == dumped(tmp_path / "1/dump/train") and 380 < len(fields) < 520
    assert all(name == f"day/log.tsv:{round(np.expm1(float(values['I1'])))}" for name, values in fields.items())
