"""The words in which a job says what it is going to do."""

import pytest

from tests.running import ROOT, train_here


@pytest.fixture
def dry_run(tmp_path, capsys):
    def printed(**options):
        (tmp_path / "log.csv").write_text("label,city\n" + "0,a\n1,b\n" * 20)
        train_here(train=tmp_path / "log.csv", output=tmp_path / "out", dry_run=True, **options)
        return capsys.readouterr().out

    return printed


def test_a_plain_job_is_described_without_paddles_words(dry_run):
    printed = dry_run(batch_size=512)
    assert "sparse features 1, " in printed and "; batch 512; " in printed
    assert "table 0: embeddings of 8 and one linear weight, adagrad at 0.05; features city\n" in printed


def test_a_descriptor_is_described_in_its_own_words(dry_run):
    printed = dry_run(fleet_desc=ROOT / "examples/adagrad.prototxt")
    assert "table 0: CtrCommonAccessor, embedx_dim " in printed and "; slots city\n" in printed
