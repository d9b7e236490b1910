"""What every probe shares. Peers import this, so it needs only the standard library."""

import ctypes
import json
import sys
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).parents[2]
WORK = ROOT / "build/bench"
Figures = dict[str, float]


def run_probe(*probes: Callable[..., Figures]) -> None:
    """The command line is a probe's name and its arguments as JSON."""
    mallopt = ctypes.CDLL(None).mallopt  # psgpu's allocator settings, for the peers too
    mallopt(-3, 32 << 20), mallopt(-1, 256 << 20)
    probe = next(probe for probe in probes if probe.__name__ == sys.argv[1])
    print("\n" + json.dumps(probe(**json.loads(sys.argv[2] if len(sys.argv) > 2 else "{}"))), flush=True)
