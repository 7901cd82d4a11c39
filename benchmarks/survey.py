"""Time and peak memory of labelling ever larger LAZ files, made by repeating the given scans.

python benchmarks/survey.py SCANS
"""

from __future__ import annotations

import argparse
import copy
import math
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

_COMMAND = [sys.executable, "-m", "sparseengine", "classify", "--overwrite"]


def write_survey(path: Path, scans: list[Path], points: float) -> int:
    """Lay copies of the scans side by side, roughly in a square, and return the point count."""
    import numpy as np

    from sparseengine import io

    clouds = [io.read_points(scan) for scan in io.find_files(scans)]
    if not points:  # one point shows what starting the program costs
        clouds, points = [clouds[0][:1]], 1
    extent = np.ptp(np.concatenate([cloud.xyz for cloud in clouds]), axis=0).clip(1e-9)
    size = sum(map(len, clouds))
    copies = math.ceil(points / size)
    columns = max(1, round(math.sqrt(copies * extent[1] / extent[0])))

    def chunks() -> Iterator[io.PointCloud]:
        for index in range(copies):
            for cloud in map(copy.copy, clouds):
                cloud.xyz = cloud.xyz + extent * (index % columns, index // columns, 0)
                yield cloud

    io.write_points(path, chunks())
    return copies * size


def measure(arguments: list[str]) -> tuple[float, float]:
    """The seconds and peak resident bytes of one run of the command."""
    start = time.perf_counter()
    process = subprocess.Popen([*_COMMAND, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("the command failed")
    return time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to classify.")
    parser.add_argument(
        "scans", nargs="+", type=Path, help="adjoining LAS or LAZ files, or folders"
    )
    parser.add_argument("--millions", nargs="+", type=float, default=[2, 20], help="of points")
    options, passed_on = parser.parse_known_args()
    print("    points  seconds  us/point  less start-up  peak GB")
    with tempfile.TemporaryDirectory() as folder:
        path, start_up = Path(folder, "survey.laz"), None
        for millions in (0, *options.millions):
            # Elsewhere, since a child's peak memory starts at that of its parent.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                count = pool.submit(write_survey, path, options.scans, millions * 1e6).result()
            seconds, peak = measure([str(path), "--out", f"{folder}/out", *passed_on])
            start_up = start_up or seconds
            rates = [
                f"{s / count * 1e6:.2f}" if millions else "" for s in (seconds, seconds - start_up)
            ]
            print(f"{count:>10,}  {seconds:7.1f}  {rates[0]:>8}  {rates[1]:>13}  {peak / 1e9:7.2f}")


if __name__ == "__main__":
    main()
