"""OpenPCDet's operations on boxes, against shapely and plain loops."""

import itertools
import math

import numpy as np
import pytest
import torch
from shapely import affinity, box

from sparseengine.compat.pcdet import iou3d_nms_cuda as iou3d
from sparseengine.compat.pcdet import roiaware_pool3d_cuda as roiaware
from sparseengine.compat.pcdet import roipoint_pool3d_cuda as roipoint
from sparseengine.compat.pcdet.rotate_iou import rotate_iou_gpu_eval


def random_boxes(count):
    """The last is the zeros that pad OpenPCDet's batches."""
    boxes = torch.cat(
        [torch.randn(count, 3), torch.rand(count, 3) * 2 + 1, torch.randn(count, 1)], 1
    )
    boxes[-1:] = 0
    return boxes


def ints(*shape, device=None):
    return torch.zeros(shape, dtype=torch.int32, device=device)


def shared_areas(a, b):
    def outline(x, y, z, dx, dy, dz, heading):
        upright = box(x - dx / 2, y - dy / 2, x + dx / 2, y + dy / 2)
        return affinity.rotate(upright, heading, (x, y), use_radians=True)

    first, second = ([outline(*row) for row in boxes.tolist()] for boxes in (a, b))
    return torch.tensor([[p.intersection(q).area for q in second] for p in first])


def areas(boxes):
    return boxes[:, 3] * boxes[:, 4]


def ious(a, b):
    shared = shared_areas(a, b)
    return shared / (areas(a)[:, None] + areas(b) - shared).clamp(min=1e-8)


def shares_inside(roi, point):
    """Where a point lies along each of the box's sides, from 0 to 1; None if it is outside."""
    x, y, z = (p - c for p, c in zip(point.tolist(), roi[:3].tolist(), strict=True))
    turned = complex(x, y) * complex(math.cos(roi[6]), -math.sin(roi[6]))
    pairs = list(zip((turned.real, turned.imag, z), roi[3:6].tolist(), strict=True))
    if all(abs(along) < side / 2 for along, side in pairs):
        return [along / side + 0.5 for along, side in pairs]


@pytest.mark.parametrize(
    ("name", "truth", "shape"),
    [
        ("boxes_overlap_bev_gpu", shared_areas, (9, 7)),
        ("boxes_iou_bev_gpu", ious, (9, 7)),
        ("boxes_iou_bev_cpu", ious, (9, 7)),
        ("boxes_aligned_overlap_bev_gpu", shared_areas, (9, 1)),
        ("paired_boxes_overlap_bev_gpu", shared_areas, (9,)),
        ("boxes_aligned_iou_bev_cpu", ious, (9, 1)),
    ],
)
def test_overlaps(device, name, truth, shape):
    aligned = shape != (9, 7)
    a, b, out = random_boxes(9), random_boxes(9 if aligned else 7), torch.ones(shape).to(device)
    assert getattr(iou3d, name)(a.to(device, copy=True).requires_grad_(), b.to(device), out) == 1
    want = truth(a, b).diagonal().reshape(shape) if aligned else truth(a, b)
    assert want.count_nonzero() > 3 and not out.requires_grad
    torch.testing.assert_close(out.cpu(), want)


@pytest.mark.parametrize("name", ["nms_gpu", "nms_normal_gpu"])
def test_suppression_goes_by_row_and_fills_a_host_tensor(device, name):
    boxes, keep = random_boxes(40), torch.full((40,), -7)
    count = getattr(iou3d, name)(boxes.to(device), keep, 0.2)
    if name == "nms_normal_gpu":
        boxes[:, 6] = 0
    overlaps, want = ious(boxes, boxes), []
    for row in range(40):
        if not (overlaps[row, want] > 0.2).any():
            want.append(row)
    assert count == len(want) and keep.tolist() == want + [-7] * (40 - count)


def test_a_box_that_has_overflowed_overlaps_nothing():
    boxes, keep, out = torch.ones(4, 7), ints(4), torch.ones(4, 4)
    boxes[0, 3], boxes[2, 0] = math.inf, math.nan
    assert keep[: iou3d.nms_gpu(boxes, keep, 0.5)].tolist() == [0, 1, 2]
    iou3d.boxes_iou_bev_gpu(boxes, boxes, out)
    assert out[1].tolist() == pytest.approx([0, 1, 0, 1])


@pytest.mark.parametrize("criterion", [-1, 0, 1, 2])
def test_the_evaluations_overlap(criterion):
    a, b = random_boxes(7)[:-1], random_boxes(5)[:-1]
    shared = shared_areas(a, b)
    want = {-1: ious(a, b), 0: shared / areas(b), 1: shared / areas(a)[:, None], 2: shared}
    a, b = (x[:, [0, 1, 3, 4, 6]].numpy() * [1, 1, 1, 1, -1] for x in (a, b))
    torch.testing.assert_close(
        torch.from_numpy(rotate_iou_gpu_eval(a, b, criterion)), want[criterion]
    )
    assert rotate_iou_gpu_eval(np.zeros(0), b, criterion).shape == (0, 4)


def test_points_in_boxes(device):
    boxes, points = random_boxes(10).view(2, 5, 7), torch.randn(2, 50, 3)
    first = ints(2, 50, device=device)
    roiaware.points_in_boxes_gpu(boxes.to(device), points.to(device), first)
    for own, cloud, found in zip(boxes, points, first.tolist(), strict=True):
        holders = [[k for k, roi in enumerate(own) if shares_inside(roi, p)] for p in cloud]
        assert found == [min(rows, default=-1) for rows in holders]


def test_side_faces_have_a_margin_and_the_top_has_none():
    cube = torch.tensor([[0.0, 0, 0, 2, 2, 2, 0]])
    points = torch.tensor(
        [[1, 0, 0], [0, -1.009, 0], [1.011, 0, 0], [0, 0, 1], [0, 0, -1], [0, 0, 1.001]]
    )
    roiaware.points_in_boxes_cpu(cube, points, mask := ints(1, 6))
    roiaware.points_in_boxes_gpu(cube[None], points[None], first := ints(1, 6))
    assert mask.tolist() == [[1, 1, 0, 1, 1, 0]] and first.tolist() == [[0, -1, -1, 0, 0, -1]]
    assert cube[0, 3] == 2


@pytest.mark.parametrize("method", [0, 1])
@pytest.mark.parametrize(("boxes", "count"), [(4, 200), (0, 9), (2, 0)])
def test_roiaware_pooling_and_its_gradient(device, method, boxes, count):
    rois, points, grid = random_boxes(boxes), torch.randn(count, 3), (boxes, 2, 3, 1)
    features = torch.randn(count, 2).round().requires_grad_()  # With ties.
    want, want_lists, want_argmax = torch.zeros(*grid, 2), ints(*grid, 4), ints(*grid, 2) - 1
    members = {}
    for k, p in itertools.product(range(boxes), range(count)):
        if shares := shares_inside(rois[k], points[p]):
            members.setdefault((k, int(shares[0] * 2), int(shares[1] * 3), 0), []).append(p)
    for cell, rows in members.items():
        rows = torch.tensor(rows[:3])
        want_lists[cell][0], want_lists[cell][1 : 1 + len(rows)] = len(rows), rows
        want_argmax[cell] = rows[features[rows].argmax(0)]
        want[cell] = features[rows].mean(0) if method else features[rows].max(0).values

    argmax, lists = ints(*grid, 2, device=device), ints(*grid, 4, device=device)
    out, grad = torch.zeros(*grid, 2, device=device), torch.zeros(count, 2, device=device)
    roiaware.forward(*(x.to(device) for x in (rois, points, features)), argmax, lists, out, method)
    torch.testing.assert_close(out.cpu(), want)
    assert torch.equal(lists.cpu(), want_lists)
    assert method or torch.equal(argmax.cpu(), want_argmax)

    upstream = torch.randn_like(want)
    roiaware.backward(lists, argmax, upstream.to(device), grad, method)
    (want_grad,) = torch.autograd.grad((want * upstream).sum() + 0 * features.sum(), features)
    torch.testing.assert_close(grad.cpu(), want_grad)


def test_roipoint_pooling_goes_round_the_points_of_a_box(device):
    boxes, points = random_boxes(12).view(2, 6, 7), torch.randn(2, 40, 3)
    features = torch.randn(2, 40, 2)
    out, empty = torch.zeros(2, 6, 5, 5, device=device), ints(2, 6, device=device)
    roipoint.forward(points.to(device), boxes.to(device), features.to(device), out, empty)
    counts = set()
    for b, k in itertools.product(range(2), range(6)):
        rows = [p for p in range(40) if shares_inside(boxes[b, k], points[b, p])]
        want = torch.cat([points[b], features[b]], 1)[(rows * 5)[:5]] if rows else torch.zeros(5, 5)
        assert torch.equal(out.cpu()[b, k], want) and empty.cpu()[b, k] == (not rows)
        counts.add(len(rows))
    assert 0 in counts and counts & {2, 3, 4} and max(counts) > 5


def test_no_boxes():
    none, some = torch.zeros(0, 7), torch.ones(2, 7)
    assert iou3d.nms_gpu(none, ints(0), 0.5) == 0
    assert iou3d.boxes_overlap_bev_gpu(some, none, torch.zeros(2, 0)) == 1
    assert roiaware.points_in_boxes_cpu(none, torch.ones(2, 3), ints(0, 2)) == 1
    roiaware.points_in_boxes_gpu(none[None], torch.ones(1, 2, 3), first := ints(1, 2))
    assert first.tolist() == [[-1, -1]]
    cloud = torch.ones(1, 2, 3)
    assert roipoint.forward(cloud, none[None], cloud, torch.zeros(1, 0, 4, 6), ints(1, 0)) == 1


def test_bad_input():
    boxes = torch.ones(2, 7)
    with pytest.raises(ValueError, match=r"boxes must be .*\[any, 7\]"):
        iou3d.nms_gpu(torch.ones(2, 9), ints(2), 0.5)
    with pytest.raises(TypeError, match="keep must be int32 or int64"):
        iou3d.nms_gpu(boxes, torch.zeros(2), 0.5)
    with pytest.raises(ValueError, match=r"the result must be .*\[2, 1\]"):
        iou3d.boxes_iou_bev_gpu(boxes, boxes[:1], torch.zeros(2, 2))
    with pytest.raises(TypeError, match="floating-point"):
        iou3d.boxes_iou_bev_gpu(boxes, boxes, ints(2, 2))
    with pytest.raises(TypeError, match="boxes_a must be a tensor"):
        iou3d.boxes_iou_bev_cpu(boxes.numpy(), boxes, torch.zeros(2, 2))
    cells = ints(2, 1, 1, 1, 3)
    with pytest.raises(ValueError, match="pool_method"):
        roiaware.forward(boxes, boxes[:, :3], boxes[:, :3], cells, cells, cells.float(), 2)
