"""A wheel beside the clone's own build, on the same Python and torch.

The machine's speed drifts by more than two builds differ. So their processes stay alive and take
short turns, and a second process of the clone's build shows what noise is left.
"""

from __future__ import annotations

import contextlib
import itertools
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from sparseengine import _C

from .engines import Sparseengine
from .scans import as_sites
from .timing import best_seconds, print_header, print_row
from .workloads import prepare

_CLONE = Path(__file__).resolve().parents[1]
_TURN_SECONDS = 0.1


@contextlib.contextmanager
def _worker(root: Path, work: str, voxels: Path) -> Iterator[Callable[[], float]]:
    """Gives a function that takes one turn on the package in `root`, and returns its seconds."""
    command = [sys.executable, "-m", __name__, work, str(voxels)]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, cwd=root, stdin=pipe, stdout=pipe, text=True) as process:

        def take_turn() -> float:
            assert process.stdin and process.stdout
            print(file=process.stdin, flush=True)
            if not (answer := process.stdout.readline()):
                raise RuntimeError(
                    f"{work} failed on {'the clone' if root == _CLONE else 'the wheel'}"
                )
            return float(answer)

        take_turn()  # A warm-up.
        yield take_turn


def _times(roots: Sequence[Path], work: str, voxels: Path) -> np.ndarray:
    """[turns, roots]: one turn in every order, so that no side gains by its place."""
    orders = list(itertools.permutations(range(len(roots))))
    times = np.empty((len(orders), len(roots)))
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(_worker(root, work, voxels)) for root in roots]
        for row, order in zip(times, orders, strict=True):
            for side in order:
                row[side] = workers[side]()
    return times


def report(voxels: np.ndarray, wheel: Path, works: Sequence[str], rounds: int) -> None:
    widths = print_header(["work", "local ms", "wheel / local", "local / local"], 15)
    with tempfile.TemporaryDirectory() as folder:
        shutil.unpack_archive(wheel, folder, "zip")
        shutil.copytree(_CLONE / __package__, Path(folder, __package__))
        np.save(path := Path(folder, "voxels.npy"), voxels)
        for work in works:
            roots = _CLONE, Path(folder), _CLONE
            times = np.concatenate([_times(roots, work, path) for _ in range(rounds)])
            ratios = np.median(times[:, 1:] / times[:, :1], axis=0)
            local = f"{np.median(times[:, 0]) * 1e3:,.1f}"
            print_row([work, local, *(f"{ratio:.3f}" for ratio in ratios)], widths)


if __name__ == "__main__":
    # An editable install would supply the native module that a wheel for another system lacks.
    if Path(found := _C.__file__).resolve().parents[1] != Path.cwd().resolve():
        sys.exit(f"the wheel has no native module for this system and Python; {found} was imported")
    torch.manual_seed(0)
    run = prepare(Sparseengine(), sys.argv[1], as_sites(np.load(sys.argv[2])))
    for _ in sys.stdin:
        print(best_seconds(run, _TURN_SECONDS, warm_up=False), flush=True)
