"""Times the detection ops on the CPU, beside mmcv's where it has a CPU kernel.

    python benchmarks/detection.py [--mmcv-python PATH] [-k WORD]

mmcv is tied to one build of torch, so it runs in an interpreter of its own, on the same inputs:

    micromamba create -p mmcv-env -c conda-forge "mmcv=2.2.0=cpu*"
    mmcv-env/bin/python -m pip install --no-deps opencv-python-headless
    python benchmarks/detection.py --mmcv-python mmcv-env/bin/python
"""

from __future__ import annotations

import argparse
import importlib
import json
import statistics
import subprocess
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


class Case(NamedTuple):
    name: str
    run: Callable[[Any], Tensor]  # Takes the module of ops; its result is compared between the two.
    in_mmcv: bool = True


def backward(output: Tensor, *inputs: Tensor) -> Tensor:
    return torch.autograd.grad(output, inputs, output.detach())[0]


def make_cases() -> list[Case]:
    generator = np.random.default_rng(0)

    def uniform(low: Any, high: Any, *shape: int) -> Tensor:
        return torch.from_numpy(generator.uniform(low, high, shape)).float()

    def upright(count: int, field: float, least: float, most: float) -> Tensor:
        corner = uniform(0, field, count, 2)
        return torch.cat([corner, corner + uniform(least, most, count, 2)], 1)

    boxes, scores = upright(10_000, 1000, 10, 100), uniform(0, 1, 10_000)
    rotated = uniform([0, 0, 2, 2, -np.pi], [100, 100, 10, 10, np.pi], 2000, 5)
    image = uniform(0, 1, 1, 256, 100, 100).requires_grad_()
    rois = torch.cat([torch.zeros(512, 1), upright(512, 60, 4, 40)], 1)
    turned = uniform([0, 20, 20, 4, 4, -np.pi], [0, 80, 80, 40, 40, np.pi], 512, 6)
    bounds = [0, -40, -3, 70.4, 40, 1]
    sweep = uniform([*bounds[:3], 0], [*bounds[3:], 1], 120_000, 4)
    cloud = uniform([0, 0, 0], [70, 80, 4], 2, 16_384, 3)
    solids = uniform([0, -40, -3, 3, 1, 1, -3], [70, 40, -1, 5, 2, 2, 3], 1, 100, 7)
    small = uniform(0, 1, 1, 256, 50, 50).requires_grad_()
    masks = uniform(0, 1, 1, 25, 100, 100).requires_grad_()
    shifts = uniform(-1, 1, 1, 18, 50, 50).requires_grad_()
    scope = uniform(-1, 1, 256, 1, 4, 4).requires_grad_()
    return [
        Case("nms, 10,000 boxes", lambda ops: ops.nms(boxes, scores, 0.5)[1]),
        Case("nms, 10 boxes", lambda ops: ops.nms(boxes[:10], scores[:10], 0.5)[1]),
        Case("soft_nms, 10,000 boxes", lambda ops: ops.soft_nms(boxes, scores)[0][:, 4]),
        Case(
            "nms_rotated, 2,000 boxes", lambda ops: ops.nms_rotated(rotated, scores[:2000], 0.5)[1]
        ),
        Case("bbox_overlaps, 1000 x 1000", lambda ops: ops.bbox_overlaps(*boxes[:2000].chunk(2))),
        Case("box_iou_rotated, 1000 x 1000", lambda ops: ops.box_iou_rotated(*rotated.chunk(2))),
        Case(
            "roi_align, 512 rois of 1x256x100x100 to 7x7, with backward",
            lambda ops: backward(ops.roi_align(image, rois, 7), image),
        ),
        Case(
            "roi_align_rotated, the same",
            lambda ops: backward(ops.roi_align_rotated(image, turned, 7, 1.0), image),
        ),
        Case(
            "voxelization, 120,000 points at 0.05 m",
            lambda ops: ops.voxelization(sweep, [0.05] * 3, bounds, 35, 20_000)[1],
        ),
        Case(
            "points_in_boxes_cpu, 120,000 x 100",
            lambda ops: ops.points_in_boxes_cpu(sweep[None, :, :3].contiguous(), solids),
        ),
        Case(
            "furthest_point_sample, 4,096 of 2 x 16,384",
            lambda ops: ops.furthest_point_sample(cloud, 4096),
            False,
        ),
        Case("knn, k = 16, 2 x 16,384", lambda ops: ops.knn(16, cloud), False),
        Case(
            "ball_query, 32 points, 2 x 16,384",
            lambda ops: ops.ball_query(0, 2, 32, cloud, cloud),
            False,
        ),
        Case(
            "carafe, 1x256x50x50, k = 5, s = 2, with backward",
            lambda ops: backward(ops.carafe(small, masks, 5, 1, 2), small, masks),
            False,
        ),
        Case(
            "deform_sample_depthwise, 1x256x50x50, with backward",
            lambda ops: backward(ops.deform_sample_depthwise(small, shifts, shifts, scope), small),
            False,
        ),
    ]


def measure(case: Case, ops: Any, seconds: float) -> tuple[float, float]:
    """The median time of a call, and a checksum of its result."""
    checksum = case.run(ops).double().abs().sum().item()
    times: list[float] = []
    while sum(times) < seconds:
        start = time.perf_counter()
        case.run(ops)
        times.append(time.perf_counter() - start)
    return statistics.median(times), checksum


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--mmcv-python", help="the interpreter of an environment with mmcv")
    parser.add_argument("-k", default="", help="run the cases whose name holds this")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=0.4, help="least time spent on a case")
    parser.add_argument("--as-mmcv", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    cases = [case for case in make_cases() if args.k in case.name]
    ops = importlib.import_module("mmcv.ops" if args.as_mmcv else "sparseengine.ops")
    if args.as_mmcv:
        print(json.dumps({c.name: measure(c, ops, args.seconds) for c in cases if c.in_mmcv}))
        return

    peer = {}
    if args.mmcv_python:
        options = ["-k", args.k, f"--threads={args.threads}", f"--seconds={args.seconds}"]
        output = subprocess.check_output([args.mmcv_python, __file__, "--as-mmcv", *options])
        peer = json.loads(output.splitlines()[-1])
    print("| Op | sparseengine, ms | mmcv, ms | Ratio |\n|---|---:|---:|---:|")
    for case in cases:
        ours, checksum = measure(case, ops, args.seconds)
        columns = " | "
        if case.name in peer:
            theirs, expected = peer[case.name]
            note = "" if abs(checksum - expected) <= 1e-4 * expected else " (results differ)"
            columns = f"{theirs * 1e3:.4g} | {theirs / ours:.1f}x{note}"
        print(f"| {case.name} | {ours * 1e3:.3g} | {columns} |", flush=True)


if __name__ == "__main__":
    main()
