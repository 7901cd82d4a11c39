"""Bad input gives an error that names the cause, or a documented value, and never a crash."""

import math
import random

import pytest
import torch

from ops.samples import CALLS, Call, rotated, upright
from sparseengine import ops

NAN, INF = math.nan, math.inf
EXTREMES = [NAN, INF, -INF, 0, -1, 1e-40, 1e-20, 1e7, -1e7, 2**31, 3e38, -3e38, 1e200, -1.7e308]
SETTINGS = [
    None,
    "x",
    NAN,
    INF,
    -INF,
    -2,
    -1,
    0,
    1,
    2,
    3,
    7,
    0.5,
    1e-30,
    1e30,
    2**40,
    2**70,
    (),
    [1, 0],
]
DTYPES = [torch.float64, torch.float16, torch.int64, torch.uint8, torch.bool, torch.complex64]


def spoil_tensor(tensor, rng):
    axis = rng.randrange(tensor.ndim)
    kind = rng.randrange(12)
    if kind < 6:
        flat = tensor.double().flatten().clone() if rng.random() < 0.5 else tensor.flatten().clone()
        for _ in range(rng.choice([1, 3, 40])):
            flat[rng.randrange(len(flat))] = torch.tensor(rng.choice(EXTREMES), dtype=torch.float64)
        return flat.view(tensor.shape)
    return [
        lambda: tensor * rng.choice(EXTREMES),
        lambda: tensor.narrow(axis, 0, rng.choice([0, 1, tensor.shape[axis] - 1])),
        lambda: torch.cat([tensor, tensor], axis),
        lambda: rng.choice([tensor[None], tensor[0], tensor.flatten()[0], tensor.transpose(0, -1)]),
        lambda: tensor.to(rng.choice(DTYPES)),
        lambda: rng.choice([None, tensor.tolist(), tensor.to_sparse(), tensor.to("meta")]),
    ][kind - 6]()


def spoil(value, rng):
    if isinstance(value, torch.Tensor):
        return spoil_tensor(value.detach().cpu(), rng)
    if isinstance(value, list | tuple) and rng.random() < 0.7:
        return [rng.choice(SETTINGS) if rng.random() < 0.3 else entry for entry in value]
    return rng.choice(SETTINGS)


def spoiled_arguments(call, device, rng):
    arguments = call.prepared(device)
    for key in rng.sample(sorted(arguments), min(len(arguments), rng.choice([1, 1, 2]))):
        value = arguments[key] = spoil(arguments[key], rng)
        if isinstance(value, torch.Tensor) and not value.is_meta:
            arguments[key] = value.to(device).requires_grad_(value.is_floating_point())
    if rng.random() < 0.1:  # Empties an axis in every tensor that has it.
        extent = rng.choice([1, 2, 4, 5, 6, 7, 12])
        for key, value in call.prepared(device).items():
            if isinstance(value, torch.Tensor):
                arguments[key] = value[tuple(slice(0 if n == extent else n) for n in value.shape)]
    return arguments


@pytest.mark.parametrize("name", CALLS)
def test_fuzz(name, device):
    call, rng, outcomes = CALLS[name], random.Random(name), set()
    for _ in range(100):
        arguments = spoiled_arguments(call, device, rng)
        try:
            result = getattr(ops, call.op)(**arguments)
        except (ValueError, TypeError) as error:
            assert "incompatible function arguments" not in str(error)
            outcomes.add("refused")
            continue
        first = result[0] if isinstance(result, tuple) else result
        if first.requires_grad:
            first.sum().backward()
        outcomes.add("computed")
    assert outcomes == {"refused", "computed"}


def changed(name, device, key, place, value):
    arguments = Call(CALLS[name].op, CALLS[name].arguments).prepared(device)
    arguments[key][place] = value
    return getattr(ops, CALLS[name].op)(**arguments)


@pytest.mark.parametrize(
    ("name", "key", "place", "value", "message"),
    [
        ("nms", "scores", 7, NAN, "score of box 7 is NaN"),
        ("nms", "boxes", (3, 2), INF, "box 3 is not finite"),
        ("soft_nms", "scores", 2, NAN, "score of box 2 is NaN"),
        ("nms_rotated", "dets", (5, 4), NAN, "box 5 is not finite"),
        ("roi_align", "rois", (4, 0), 2, "roi 4 has batch index 2, but the input holds 2"),
        ("roi_align", "rois", (4, 0), -1, "roi 4 has batch index -1"),
        ("roi_align", "rois", (4, 0), 0.5, "roi 4 has batch index 0.5"),
        ("roi_align", "rois", (1, 3), -9, "roi 1 has a negative size"),
        ("roi_align", "rois", (1, 3), 1e9, "beyond 16777216 pixels"),
        ("roi_align_rotated", "rois", (6, 5), NAN, "roi 6 .* is not finite"),
        ("knn", "xyz", (1, 8, 0), NAN, "point 8 of batch item 1 is not finite"),
        ("furthest_point_sample", "points_xyz", (0, 2, 2), INF, "point 2 of batch item 0"),
        ("gather_points", "indices", (1, 1), 7, "index 7 is out of range for 7 points"),
        ("three_interpolate", "indices", (0, 0, 0), -1, "index -1 is out of range"),
        ("grouping_operation-stacked", "indices", (0, 0), 3, "index 3 is out of range for 3"),
        ("ball_query-stacked", "xyz_batch_cnt", 0, 99, "add up to 12"),
    ],
)
def test_bad_values_are_named(name, key, place, value, message, device):
    with pytest.raises(ValueError, match=message):
        changed(name, device, key, place, value)


def test_overlap_with_a_box_that_is_not_finite_is_nan(device):
    ious = changed("box_iou_rotated", device, "bboxes1", (3, 0), NAN)
    assert (
        ious.isnan().all(1).tolist() == ious.isnan().any(1).tolist() == [i == 3 for i in range(12)]
    )


def test_a_wrong_width_is_named():
    with pytest.raises(ValueError, match=r"bboxes2 must have shape \[N, 5\], got \[3, 4\]"):
        ops.box_iou_rotated(rotated(2), upright(3))
    with pytest.raises(ValueError, match=r"scores must have shape \[N=3\], got \[2\]"):
        ops.nms(upright(3), torch.ones(2), 0.5)


def test_sizes_past_the_limits_are_refused_before_allocating():
    boxes, points = torch.ones(1, 4), torch.ones(1, 1, 3)
    for call in (
        lambda: ops.nms(boxes.half().expand(2**31, 4), torch.ones(1).expand(2**31), 0.5),
        lambda: ops.bbox_overlaps(boxes.expand(2**19, 4), boxes.expand(2**19, 4)),
        lambda: ops.knn(2**30, points.expand(1, 100, 3)),
        lambda: ops.roi_align(torch.ones(1, 512, 1, 1), torch.zeros(1, 5), 2**14),
        lambda: ops.voxelization(torch.ones(1, 99), [1] * 3, [0, 0, 0, 2, 2, 2], 2**30),
    ):
        with pytest.raises(ValueError, match="past the limit"):
            call()
    with pytest.raises(ValueError, match="at most 2\\^62"):
        ops.voxelization(points[0], [1e-7] * 3, [0, 0, 0, 1, 1, 1])
