import os
from pathlib import Path

import hypothesis
import pytest
from hypothesis.internal.conjecture import providers

from tests.making import table_text

pytest.register_assert_rewrite("tests.reference", "tests.running")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent.parent), os.getenv("PYTHONPATH")]))
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # the tests start hundreds of processes
os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # tests run side by side on few cores
if os.environ.get("PSGPU_TEST_DEVICE", "cpu") == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"

# Every run tries the same examples. There is no time limit on one, as the first may have to compile a kernel.
hypothesis.settings.register_profile(
    "psgpu", derandomize=True, database=None, deadline=None, suppress_health_check=[hypothesis.HealthCheck.too_slow]
)
hypothesis.settings.load_profile("psgpu")
# Hypothesis also draws constants from the source of the modules loaded so far, so earlier tests would change examples.
providers._get_local_constants = providers.Constants


@pytest.fixture(scope="session")
def shared():
    if "PSGPU_TEST_DATA" not in os.environ:
        pytest.skip("PSGPU_TEST_DATA does not name the folder of Paddle's files and public click logs")
    return Path(os.environ["PSGPU_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def fleet_desc(tmp_path_factory):
    path = tmp_path_factory.mktemp("descriptor") / "fleet.prototxt"
    path.write_text(table_text(threshold=1))
    return path
