"""The virtual environments of the systems that psgpu is compared with."""

import subprocess
import sys
from pathlib import Path

from tools.bench.probe import ROOT

# The arguments of each `pip install`.
_INSTALLS = {
    "paddle": ["paddlepaddle==2.6.2 numpy<2 protobuf==4.25.8 setuptools"],
    "torchrec": [
        "torch==2.13.0 fbgemm-gpu-cpu==1.8.0 tensordict torchmetrics==1.0.3 tqdm pyre-extensions protobuf numpy",
        "--no-deps torchrec==1.8.0",
    ],
}


def python_of(peer: str | None) -> Path:
    """Return a peer's interpreter, which is set up on first use. None stands for psgpu itself."""
    if peer is None:
        return Path(sys.executable)
    home = ROOT / "build/peers" / peer
    if not (home / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        for packages in _INSTALLS[peer]:
            subprocess.run([home / "bin/pip", "install", "--quiet", *packages.split()], check=True, cwd=home)
        (home / "ready").touch()
    return home / "bin/python"
