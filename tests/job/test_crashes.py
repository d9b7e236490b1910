"""One crash at each moment of a job. `python -m tools.crash_check` has every victim at every moment."""

import pytest

from tests.job.crashing import crash_and_resume, job_options, outputs
from tests.running import train

pytestmark = pytest.mark.xdist_group("crashes")


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    return job_options(tmp_path_factory.mktemp("inputs"))


@pytest.fixture(scope="module")
def reference(options, tmp_path_factory):
    directory = tmp_path_factory.mktemp("reference")
    train(**options, **outputs(directory))
    return directory


@pytest.mark.parametrize(
    ("moment", "victim"),
    [
        ("saving", "worker"),
        ("end of the day", "launcher"),
        pytest.param("write-back", "server", marks=pytest.mark.slow),
        pytest.param("publishing", "worker", marks=pytest.mark.slow),
        pytest.param("any", "server", marks=pytest.mark.slow),
    ],
)
def test_a_killed_job_resumes_to_the_same_bits(options, reference, tmp_path, moment, victim):
    interrupted = crash_and_resume(options, tmp_path, reference, moment=moment, victim=victim, seed=3)
    assert interrupted, "the job had finished before it was killed"
