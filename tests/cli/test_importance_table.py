"""The table of psgpu-predict --importance, for results of any size."""

from psgpu.analysis.importance_file import Estimate, FeatureImportance, Importance, LabelImportance, write_importance
from psgpu.cli.importance_table import print_importance
from psgpu.system.storage import locate


def printed(directory, capsys, base_loss, rises, repeats=1):
    """`rises` has each feature's value and interval, by its name."""
    features = tuple(
        FeatureImportance(name=name, loss_rise=Estimate(value=value, interval=interval), auc_fall=None)
        for name, (value, interval) in rises.items()
    )
    label = LabelImportance(name="y", loss="squared", samples=9, base_loss=base_loss, base_auc=None, features=features)
    importance = Importance(samples=9, samples_in_data=9, repeats=repeats, labels=(label,))
    write_importance(locate(directory / "importance.json"), importance)
    print_importance(locate(directory))
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


def test_a_small_loss_gets_more_decimals_and_a_name_cannot_steer_the_terminal(tmp_path, capsys):
    rises = {"a\x1b[2J": (3e-6, (2e-6, 4e-6)), "b": (1e-6, None), "c": (-2e-6, (-3e-6, -1e-6))}
    assert printed(tmp_path, capsys, 0.002, rises)[3:6] == [
        r"a\x1b[2J 0.0000030 0.0000020 to 0.0000040 yes",
        "b 0.0000010 none unclear",
        "c -0.0000020 -0.0000030 to -0.0000010 no",
    ]


def test_features_beyond_the_first_50_are_counted(tmp_path, capsys):
    lines = printed(tmp_path, capsys, 5e6, {f"f{number}": (12.3, (-1.0, 25.6)) for number in range(53)})
    assert lines[52:54] == ["f49 12 -1 to 26 unclear", "and 3 more, in the file"]


def test_a_missing_interval_names_its_causes(tmp_path, capsys):
    assert "An interval needs more samples." in printed(tmp_path, capsys, 1, {"a": (1, None)})
    advice = "An interval needs more samples, or fewer --importance-repeats than 8."
    assert advice in printed(tmp_path, capsys, 1, {"a": (1, None)}, repeats=8)
    assert advice not in printed(tmp_path, capsys, 1, {"a": (1, (0, 2))}, repeats=8)
