import math
import sysconfig

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from ops.samples import integers, quadri, rotated, solid, uniform, upright
from sparseengine import ops


def footprint_iou(boxes, _, yaw=1):
    flat = boxes[:, [0, 1, 3, 4, 6]] * torch.tensor([1, 1, 1, 1, yaw])
    return ops.box_iou_rotated(flat, flat)


HARD = {
    "nms": (upright, ops.bbox_overlaps),
    "nms_rotated": (rotated, ops.box_iou_rotated),
    "nms_quadri": (quadri, ops.box_iou_quadri),
    "nms3d": (solid, footprint_iou),
    "nms3d_normal": (solid, lambda a, b: footprint_iou(a, b, yaw=0)),
}


def uneven(boxes):
    """With padding, duplicates, huge and far boxes, and whole numbers that hit thresholds."""
    boxes[::3] = boxes[::3].round()
    boxes[:20], boxes[20:60] = 0, boxes[60:64].repeat(10, 1)
    boxes[70:75, 2:4] *= 1e4
    boxes[80:83, :2] = 1e17  # There, rounding leaves nothing of a rotated box's bounds.
    return boxes


def greedy(ious, scores, threshold):
    keep, alive, clashes = [], np.ones(len(scores), bool), (ious > threshold).numpy()
    for i in np.argsort(-scores.numpy(), kind="stable"):
        if alive[i]:
            keep.append(i)
            alive &= ~clashes[i]
    return keep


def decay(ious, scores, labels, method, threshold, sigma, min_score):
    left, emitted = dict(enumerate(scores.tolist())), {}
    ious, labels = ious.tolist(), labels.tolist()
    while left:
        best = max(left, key=left.get)
        emitted[best] = left.pop(best)
        for i in [i for i in left if labels[i] == labels[best]]:
            m = ious[best][i]
            if method == "gaussian":
                left[i] *= math.exp(-m * m / sigma)
            elif m > 0 and m >= threshold:
                left[i] *= 1 - m if method == "linear" else 0
            if left[i] < min_score:
                del left[i]
    return emitted


@pytest.mark.parametrize("name", HARD)
@pytest.mark.parametrize(
    ("count", "extent", "threshold", "classes"),
    [(1, 5, 0.5, 1), (64, 5, 0.5, 1), (129, 30, 0.0, 3), (1100, 70, 0.2, 2)],
)
def test_hard_suppression_matches_the_greedy_rule(name, count, extent, threshold, classes, device):
    make, overlap = HARD[name]
    boxes, labels = make(count, extent), integers(classes, count, seed=1) * 2**40 - 5
    scores = integers(50, count, seed=2).double() - 20  # With ties and negative values.
    expected = greedy(overlap(boxes, boxes) * (labels[:, None] == labels), scores, threshold)
    for cap in (-1, 7):
        inputs = boxes.to(device), scores.to(device), threshold
        keep = getattr(ops, name)(
            *inputs, labels=labels.to(device) if classes > 1 else None, max_num=cap
        )
        if isinstance(keep, tuple):
            dets, keep = keep
            assert torch.equal(dets.cpu(), torch.cat([boxes, scores[:, None]], 1)[keep.cpu()])
        assert keep.tolist() == (expected if cap < 0 else expected[:cap])


@pytest.mark.parametrize("name", ["nms", "nms_rotated", "nms_quadri"])
@pytest.mark.parametrize("threshold", [0, 1e-9, 0.25, 0.5, 1])
def test_hard_suppression_of_uneven_boxes(name, threshold, device):
    make, overlap = HARD[name]
    boxes, scores = uneven(make(800, 150)), uniform(0, 1, 800, seed=1)
    keep = getattr(ops, name)(boxes.to(device), scores.to(device), threshold)[1]
    assert keep.tolist() == greedy(overlap(boxes, boxes), scores, threshold)


def test_boxes_of_wildly_different_sizes_and_places(device):
    corner = uniform(-1, 1, 400, 2) * 10 ** uniform(0, 7, 400, 1, seed=1)
    boxes = torch.cat([corner, corner + 10 ** uniform(-2, 7, 400, 2, seed=2)], 1)
    boxes[:20] = boxes[:20].roll(2, 1)  # Inside out, so empty.
    scores = uniform(0, 1, 400, seed=3)
    keep = ops.nms(boxes.to(device), scores.to(device), 0.001)[1]
    assert keep.tolist() == greedy(ops.bbox_overlaps(boxes, boxes), scores, 0.001)


@pytest.mark.parametrize("name", ["soft_nms", "soft_nms_rotated"])
@pytest.mark.parametrize("method", ["naive", "linear", "gaussian"])
@pytest.mark.parametrize("classes", [1, 40])
def test_soft_suppression_matches_the_rule(name, method, classes, device):
    make, overlap = HARD[name.removeprefix("soft_")]
    boxes, labels = make(200, 30), integers(classes, 200, seed=1) - 2
    scores = integers(60, 200, seed=2).double() / 60
    expected = decay(overlap(boxes, boxes), scores, labels, method, 0.2, 0.3, 0.11)
    inputs = boxes.to(device), scores.to(device), 0.2, 0.3, 0.11, method
    dets, keep = getattr(ops, name)(*inputs, labels=labels.to(device))
    assert keep.tolist() == list(expected)
    assert dets[:, -1].tolist() == pytest.approx(list(expected.values()))
    assert torch.equal(
        getattr(ops, name)(*inputs, labels=labels.to(device), max_num=9)[1], keep[:9]
    )


@pytest.mark.parametrize("name", ["soft_nms", "soft_nms_rotated"])
@pytest.mark.parametrize("method", ["naive", "linear", "gaussian"])
@pytest.mark.parametrize("min_score", [-0.2, 0, 0.3])
def test_soft_suppression_of_uneven_boxes_with_scores_of_both_signs(name, method, min_score):
    make, overlap = HARD[name.removeprefix("soft_")]
    boxes, labels = uneven(make(240, 40)), integers(3, 240, seed=1)
    scores = integers(40, 240, seed=2).double() / 20 - 1
    expected = decay(overlap(boxes, boxes), scores, labels, method, 0.1, 0.3, min_score)
    dets, keep = getattr(ops, name)(boxes, scores, 0.1, 0.3, min_score, method, labels=labels)
    assert keep.tolist() == list(expected)
    assert dets[:, -1].tolist() == pytest.approx(list(expected.values()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("sigma", [1e-3, 0.5, 40])
def test_the_faintest_gaussian_decay_is_not_lost(dtype, sigma):
    # Each class has a unit box inside a wider one. Rounding is finest just below a power of two.
    widths = torch.logspace(1, 11, 300).round().double()
    boxes = torch.tensor([0, 0, 1, 1], dtype=dtype).repeat(600, 1)
    boxes[:300, 2] = widths
    scores = torch.tensor([1, 0.5], dtype=dtype).repeat_interleave(300)
    labels = torch.arange(600) % 300
    dets, keep = ops.soft_nms(boxes, scores, 0.3, sigma, 0, "gaussian", labels=labels)
    expected = [0.5 * math.exp(-(1 / width) * (1 / width) / sigma) for width in widths.tolist()]
    found, wanted = dets[keep.argsort()][300:, -1], torch.tensor(expected, dtype=dtype)
    # Zig, which builds for other systems, brings an `exp` whose last bit may differ from Python's.
    shares_exp = sysconfig.get_platform() == "linux-x86_64"
    torch.testing.assert_close(
        found, wanted, rtol=0 if shares_exp else torch.finfo(dtype).eps, atol=0
    )


def test_thresholds_at_their_edges(device):
    half = torch.tensor([[0.0, 0, 2, 1], [0, 0, 1, 1]], device=device)
    apart = torch.tensor([[0.0, 0, 1, 1], [1, 0, 2, 1]], device=device)
    scores = torch.tensor([0.9, 0.3], device=device)
    assert ops.nms(half, scores, 0.5)[1].tolist() == [0, 1]
    assert ops.soft_nms(half, scores, 0.5, method="hard")[1].tolist() == [0]
    assert ops.nms(apart, scores, 0)[1].tolist() == [0, 1]
    assert ops.soft_nms(apart, scores, 0, method="hard")[1].tolist() == [0, 1]
    assert ops.nms(apart, scores, 0, offset=1)[1].tolist() == [0]
    assert ops.nms(apart, scores, 0, score_threshold=0.3)[1].tolist() == [0]
    assert ops.nms(apart, scores, 0, score_threshold=1)[1].tolist() == []
    assert ops.soft_nms(apart, scores, min_score=1)[1].tolist() == [0]
    assert ops.nms(half, scores.new_tensor([-math.inf, math.inf]), 0.9)[1].tolist() == [1, 0]


@pytest.mark.parametrize("labels", [[0, 1], [0.25, 0.5]])
def test_one_rotated_box_in_two_classes_stays_twice(labels, device):
    boxes, scores = rotated(1).repeat(2, 1).to(device), torch.ones(2, device=device)
    assert ops.nms_rotated(boxes, scores, 0.5, torch.tensor(labels, device=device))[1].tolist() == [
        0,
        1,
    ]
    assert ops.nms_rotated(boxes, scores, 0.5)[1].tolist() == [0]


@pytest.mark.parametrize("name", ["nms", "soft_nms"])
def test_class_aware_forms_equal_a_run_per_class(name):
    boxes, scores, labels = upright(150) - 40, uniform(0, 1, 150, seed=1), integers(4, 150)
    config = {"type": name, "iou_threshold": 0.3, "max_num": 60, "split_thr": 10}
    expected = ops.batched_nms(boxes, scores, labels, config | {"type": getattr(ops, name)})
    assert_close(ops.batched_nms(boxes, scores, labels, config), expected)
    assert_close(getattr(ops, "ml_" + name)(boxes, scores, labels, 0.3, max_num=60), expected)
    together = getattr(ops, name)(boxes, scores, 0.3, max_num=60)
    assert_close(ops.batched_nms(boxes, scores, labels, config, class_agnostic=True), together)
    assert_close(
        ops.batched_nms(boxes, scores, labels, config | {"class_agnostic": True}), together
    )
    assert len(config) == 4


def test_batched_nms_without_a_config_only_sorts():
    dets, order = ops.batched_nms(upright(3), torch.tensor([1.0, 3, 2]), torch.zeros(3), None)
    assert order.tolist() == [1, 2, 0] and dets[:, 4].tolist() == [3, 2, 1]


@pytest.mark.parametrize("op", [ops.nms, ops.soft_nms])
def test_numpy_in_gives_numpy_out(op):
    boxes, scores = upright(30), uniform(0, 1, 30)
    actual = op(boxes.numpy()[::-1], scores.numpy()[::-1], 0.3)
    assert_close(actual, [x.numpy() for x in op(boxes.flip(0), scores.flip(0), 0.3)])
