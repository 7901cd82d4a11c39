"""Times one piece of work on one engine, in a process of its own so that peak memory is its own."""

from __future__ import annotations

import json
import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from .engines import ENGINES
from .scans import as_sites
from .timing import best_seconds
from .workloads import prepare


class Result(NamedTuple):
    seconds: float
    peak_mb: float
    start_mb: float  # Before the first run: imports, weights and inputs.


def peak_mb() -> float:
    status = Path("/proc/self/status")
    if status.exists():  # On Linux, ru_maxrss starts from the parent's.
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def forget_peak() -> None:
    """Preparing a model can take more memory than running it."""
    if sys.platform == "linux":
        Path("/proc/self/clear_refs").write_text("5")


def in_process(
    module: str, arguments: Sequence[str], voxels: np.ndarray, rounds: int = 1, **environment: str
) -> Result:
    """Runs a module that takes the voxels' file last, and ends in `print_result`."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "voxels.npy")
        np.save(path, voxels)
        results = []
        for _ in range(rounds):
            done = subprocess.run(
                [sys.executable, "-m", module, *arguments, str(path)],
                capture_output=True,
                text=True,
                cwd=Path(__file__).parents[1],
                env=os.environ | environment,
            )
            if done.returncode:
                raise RuntimeError(f"{module} {' '.join(arguments)} failed:\n{done.stderr[-2000:]}")
            results.append(Result(*json.loads(done.stdout.splitlines()[-1])))
    return min(results)


def measure(
    engine: str, work: str, voxels: np.ndarray, rounds: int = 1, **environment: str
) -> Result:
    return in_process(__name__, [engine, work], voxels, rounds, **environment)


def print_result(run: Callable[[], object]) -> None:
    forget_peak()
    start = peak_mb()
    print(json.dumps([best_seconds(run), peak_mb(), start]))


if __name__ == "__main__":
    torch.manual_seed(0)
    print_result(prepare(ENGINES[sys.argv[1]](), sys.argv[2], as_sites(np.load(sys.argv[3]))))
