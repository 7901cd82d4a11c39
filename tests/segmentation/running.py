"""Ways to run the command, and scans to run it on."""

import functools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from sparseengine import io, segmentation
from sparseengine._cli import main

for _extra in ("laspy", "lazrs", "pyproj", "matplotlib", "scipy"):
    pytest.importorskip(_extra)

# Written at format version 1, from synthetic scenes. Never regenerate them.
VERSION_1 = Path(__file__).with_name("segment-v1.pt")
LABELLED_BY_VERSION_1 = Path(__file__).with_name("labelled-by-v1.laz")
UNFINISHED_VERSION_1 = Path(__file__).with_name("unfinished-v1.pt")  # on that scan; step 2 of 4

SMALL = ["--widths", 8, 8, 8, "--crop-size", 24, "--batch-size", 2]
CLASSES = ["--classes", "other=1", "ground=2", "vegetation=5,4,3", "building=6"]


def run(*arguments):
    main([str(argument) for argument in arguments])


def torchrun(*arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += ["-m", "sparseengine", *map(str, arguments)]
    return subprocess.run(command, timeout=300, capture_output=True, text=True)


def labels(path):
    return io.read_points(path)["classification"]


@functools.cache
def _scene(seed, side):
    return segmentation.make_scene(seed, side)


def scene(seed=102, side=30):
    """A copy that a test may change."""
    cloud = _scene(seed, side)
    return cloud[np.arange(len(cloud))]


def blank(cloud):
    return cloud.with_attributes(classification=np.zeros(len(cloud), np.uint8))
