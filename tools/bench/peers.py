"""Installing the systems that psgpu is compared with."""

import subprocess
import sys
from pathlib import Path

from tools.bench.probe import ROOT

RELEASE = "ae14e70"  # psgpu's first release, which is a peer too
BEFORE_SEGMENTS = "efa9945"  # the last commit whose data directory was a log and snapshots
_COMMITS = {
    RELEASE: "ae14e709a76c5c91205654e46e8d2d7ab8338712",
    BEFORE_SEGMENTS: "efa994583007cb5e5a9ece6c3ecd8a2b40383458",
}
_PEERS = ROOT / "build/peers"

# The arguments of each `pip install`.
_INSTALLS = {
    "paddle": ["paddlepaddle==2.6.2 numpy<2 protobuf==4.25.8 setuptools"],
    "torchrec": [
        "torch==2.13.0 fbgemm-gpu-cpu==1.8.0 tensordict torchmetrics==1.0.3 tqdm pyre-extensions protobuf numpy",
        "--no-deps torchrec==1.8.0",
    ],
    "rechub": ["torch==2.13.0 numpy pandas scikit-learn tqdm", "--no-deps torch-rechub==0.9.0"],
    "rocksdb": ["rocksdict==0.3.29 numpy"],
    "triton": ["nvidia-pytriton==0.7.0 onnxruntime"],
    "vw": ["vowpalwabbit==9.11.9 numpy"],
}


def python_of(peer: str | None) -> Path:
    """Return a peer's interpreter, which is set up on first use. None stands for psgpu itself."""
    if peer is None:
        return Path(sys.executable)
    home = _PEERS / peer
    if not (home / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        for packages in _INSTALLS[peer]:
            subprocess.run([home / "bin/pip", "install", "--quiet", *packages.split()], check=True, cwd=home)
        (home / "ready").touch()
    return home / "bin/python"


def earlier_code(commit: str) -> Path:
    """Return the PYTHONPATH of an earlier psgpu, which is installed from this repository's history on first use.

    It has no environment of its own. On the same libraries as today's code, only psgpu differs: a package that is
    merely installed, such as triton, can already change torch's memory and the time of its import.
    """
    home = _PEERS / commit
    if not (home / "ready").exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade", "--target", home]
        subprocess.run([*pip, f"git+{ROOT.as_uri()}@{_COMMITS[commit]}"], check=True)
        (home / "ready").touch()
    return home
