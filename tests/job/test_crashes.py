import pytest

from tests.job.crashing import crash_and_resume, job_options, outputs
from tests.running import train

pytestmark = pytest.mark.xdist_group("crashes")


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    directory = tmp_path_factory.mktemp("reference")
    options = job_options(directory)
    train(**options, **outputs(directory))
    return options, directory


@pytest.mark.parametrize("seed", [1, 3, pytest.param(5, marks=pytest.mark.slow)])
def test_a_killed_job_resumes_to_the_same_bits(reference, tmp_path, seed):
    assert crash_and_resume(reference[0], tmp_path, reference[1], seed)[1]
