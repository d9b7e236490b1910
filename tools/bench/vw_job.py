"""Vowpal Wabbit's logistic regression on W, with the keys and dense values that psgpu's `lr` gets."""

import json
import subprocess
import tempfile
import time
from pathlib import Path

from tools.bench.probe import WORK, Figures, probe_command, run_probe, timing_processes
from tools.bench.workloads import DENSE, W

# 4 million weights are enough for W's keys. One thread parses while another learns.
_SETTINGS = "--quiet --loss_function logistic --bit_precision 22 --hash all"
_RULES = {
    "adagrad": "--adaptive --learning_rate 0.05",  # psgpu's rule; VW's default adds to it, and is no faster
    "sgd": "--sgd --power_t 0 --learning_rate 0.02",  # VW's fastest: it keeps nothing beside a weight
}
_WORST_LOSS = 0.56  # predicting the mean gives over 0.6


def _vw_line(multislot_line: bytes) -> bytes:
    """All keys share one namespace, as they share one table in psgpu. That is also VW's fastest form."""
    words = multislot_line.split()
    label = b"1" if words[1] == b"1" else b"-1"
    dense = b" ".join(b"%d:%s" % numbered for numbered in enumerate(words[3 : 3 + DENSE]))
    keys = b" ".join(words[4 + DENSE :: 2])  # each follows its count, which is 1
    return b"%s |d %s |s %s\n" % (label, dense, keys)


def _text() -> Path:
    """Return W as one file in VW's format, which is written on first use."""
    path = WORK / "w.vw"
    if not path.exists():
        unfinished = path.with_suffix(".unfinished")
        with unfinished.open("wb") as target:
            for number in range(W.files):
                with (W.written() / f"data/part-{number}").open("rb") as source:
                    target.writelines(map(_vw_line, source))
        unfinished.rename(path)
    return path


def train(arguments: list[str]) -> Figures:
    """`rate` runs from the file on disk to trained weights in memory, without the import and without saving them."""
    import vowpalwabbit

    began = time.perf_counter()
    workspace = vowpalwabbit.Workspace(arg_list=[*_SETTINGS.split(), *arguments])  # given data, this trains
    seconds = time.perf_counter() - began
    samples = workspace.get_weighted_examples()
    loss = workspace.get_sum_loss() / samples
    workspace.finish()
    assert samples == W.files * W.lines
    assert loss < _WORST_LOSS, f"the model did not learn: its loss is {loss}"
    return {"rate": samples / seconds, "seconds": seconds, "logloss": loss}


def _train_in_new_process(arguments: list[str]) -> Figures:
    with timing_processes() as spent:
        printed = subprocess.check_output(probe_command("vw_job:train", {"arguments": arguments}))
    return json.loads(printed.splitlines()[-1]) | spent


def vw_job(rule: str = "adagrad", cached: bool = False) -> Figures:
    """With `cached`, measure a second job, which reads the cache that the first has written."""
    arguments = [*_RULES[rule].split(), "--data", str(_text())]
    if not cached:
        return _train_in_new_process(arguments)
    with tempfile.TemporaryDirectory(dir=WORK) as directory:
        arguments += ["--cache_file", f"{directory}/cache"]
        _train_in_new_process(arguments)
        return _train_in_new_process(arguments)


if __name__ == "__main__":
    run_probe(vw_job, train)
