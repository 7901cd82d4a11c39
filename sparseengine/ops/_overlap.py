"""Intersection over union for every kind of box."""

from __future__ import annotations

from torch import Tensor

from ..amp import float_function
from ._arguments import Shapes, choice, integer, is_bottom, result_dtype, turned_clockwise, widened
from ._library import backward_operator, differentiate, empty, launch, operator

_MODES = ("iou", "iof", "giou")
_LEAST_UNION = 1e-6


@operator
def _box_overlap(
    a: Tensor, b: Tensor, aligned: bool, mode: int, offset: float, bottom: bool, least_union: float
) -> Tensor:
    out = empty(a, a.shape[:1] if aligned else (a.shape[0], b.shape[0]))
    launch("box_overlap", a, b, mode, offset, bottom, least_union, out)
    return out


@backward_operator
def _box_overlap_backward(
    grad: Tensor, a: Tensor, b: Tensor, mode: int, offset: float, bottom: bool, least_union: float
) -> tuple[Tensor, Tensor]:
    grads = empty(a, a.shape), empty(b, b.shape)
    launch("box_overlap_backward", grad, a, b, mode, offset, bottom, least_union, *grads)
    return grads


differentiate(_box_overlap, lambda _, a, b, aligned, *rest: (a, b, *rest), _box_overlap_backward)


def _overlap(
    a: Tensor,
    b: Tensor,
    aligned: bool,
    mode: int = 0,
    offset: int = 0,
    bottom: bool = False,
    least_union: float = 0.0,
) -> Tensor:
    first, second = widened(a, b)
    ratios = _box_overlap(first, second, bool(aligned), mode, float(offset), bottom, least_union)
    return ratios.to(result_dtype(a, b))


def _check_pair(op: str, bboxes1: Tensor, bboxes2: Tensor, columns: int, aligned: bool) -> None:
    shapes = Shapes(op)
    shapes.check("bboxes1", bboxes1, "M", columns)
    shapes.check("bboxes2", bboxes2, "M" if aligned else "N", columns)


@float_function
def bbox_overlaps(
    bboxes1: Tensor, bboxes2: Tensor, mode: str = "iou", aligned: bool = False, offset: int = 0
) -> Tensor:
    """Compute the overlap of axis-aligned boxes. Differentiable in both sets of boxes.

    Args:
        bboxes1: Float [M, 4] as (x1, y1, x2, y2).
        bboxes2: Float [N, 4], in the same format.
        mode: With intersection I, union U and the area E of the box around both: "iou" (I / U),
            "iof" (I over the first box's area) or "giou" (I / U - (E - U) / E).
        aligned: If True, compare row i only with row i. M must then equal N.
        offset: 0 or 1. The width of a box is x2 - x1 + `offset`, and likewise its height.

    Returns:
        [M, N], or [N] if `aligned`, in the promoted dtype of the boxes.

    >>> import torch
    >>> bbox_overlaps(torch.tensor([[0.0, 0, 2, 2]]), torch.tensor([[1.0, 0, 4, 2]]))
    tensor([[0.2500]])
    """
    _check_pair("bbox_overlaps", bboxes1, bboxes2, 4, aligned)
    kind, offset = choice("mode", mode, _MODES), integer("offset", offset, 0, 1)
    least_union = _LEAST_UNION if mode == "giou" else 0.0
    return _overlap(bboxes1, bboxes2, aligned, kind, offset, least_union=least_union)


@float_function
def box_iou_rotated(
    bboxes1: Tensor,
    bboxes2: Tensor,
    mode: str = "iou",
    aligned: bool = False,
    clockwise: bool = True,
) -> Tensor:
    """Compute the overlap of rotated boxes. No gradient.

    Args:
        bboxes1: Float [M, 5] as (cx, cy, w, h, angle), with the angle in radians.
        bboxes2: Float [N, 5], in the same format.
        mode: "iou", or "iof" for the intersection over the area of the first shape.
        aligned: If True, compare row i only with row i. M must then equal N.
        clockwise: If True, a positive angle turns +x towards +y; False negates the angles.

    Returns:
        [M, N], or [N] if `aligned`, in the promoted dtype of the boxes.

    >>> import torch
    >>> box_iou_rotated(torch.tensor([[0, 0, 4, 2, 0.0]]), torch.tensor([[0, 0, 4, 2, 1.5708]]))
    tensor([[0.3333]])
    """
    _check_pair("box_iou_rotated", bboxes1, bboxes2, 5, aligned)
    a, b = (turned_clockwise(x.detach(), clockwise) for x in (bboxes1, bboxes2))
    return _overlap(a, b, aligned, choice("mode", mode, _MODES[:2]))


@float_function
def box_iou_quadri(
    bboxes1: Tensor, bboxes2: Tensor, mode: str = "iou", aligned: bool = False
) -> Tensor:
    """Compute the overlap of quadrilaterals. No gradient.

    Args:
        bboxes1: Float [M, 8] as (x1, y1, ..., x4, y4), with the corners in any order. A
            quadrilateral that is not convex is replaced by its convex hull.
        bboxes2: Float [N, 8], in the same format.
        mode: "iou", or "iof" for the intersection over the area of the first shape.
        aligned: If True, compare row i only with row i. M must then equal N.

    Returns:
        [M, N], or [N] if `aligned`, in the promoted dtype of the boxes.

    >>> import torch
    >>> square = torch.tensor([[0.0, 0, 2, 0, 2, 2, 0, 2]])
    >>> box_iou_quadri(square, torch.tensor([[1.0, 0, 2, 1, 1, 2, 0, 1]]))
    tensor([[0.5000]])
    """
    _check_pair("box_iou_quadri", bboxes1, bboxes2, 8, aligned)
    return _overlap(bboxes1.detach(), bboxes2.detach(), aligned, choice("mode", mode, _MODES[:2]))


@float_function
def boxes_iou3d(boxes_a: Tensor, boxes_b: Tensor, z_origin: str = "center") -> Tensor:
    """Compute the IoU of every pair of 3D boxes. No gradient.

    With the shared volume V, this is V / max(Va + Vb - V, 1e-6).

    Args:
        boxes_a: Float [M, 7] as (x, y, z, dx, dy, dz, yaw), with the yaw in radians.
        boxes_b: Float [N, 7], in the same format.
        z_origin: Whether a box's z is its "center" or its "bottom".

    Returns:
        [M, N] in the promoted dtype of the boxes.

    >>> import torch
    >>> cube = torch.tensor([[0.0, 0, 0, 1, 1, 1, 0]])
    >>> boxes_iou3d(cube, torch.tensor([[0, 0, 0.5, 1, 1, 1, 0]]))
    tensor([[0.3333]])
    """
    shapes = Shapes("boxes_iou3d")
    shapes.check("boxes_a", boxes_a, "M", 7)
    shapes.check("boxes_b", boxes_b, "N", 7)
    a, b = boxes_a.detach(), boxes_b.detach()
    return _overlap(a, b, False, bottom=is_bottom(z_origin), least_union=_LEAST_UNION)


def _row_against_row(op: str, a: Tensor, b: Tensor, columns: int, bottom: bool) -> Tensor:
    shapes = Shapes(op)
    axes = ("N",) if isinstance(a, Tensor) and a.ndim == 2 else ("B", "N")
    shapes.check("the first boxes", a, *axes, columns)
    shapes.check("the second boxes", b, *axes, columns)
    return _overlap(a.flatten(0, -2), b.flatten(0, -2), True, bottom=bottom).view(a.shape[:-1])


@float_function
def diff_iou_rotated_2d(box1: Tensor, box2: Tensor) -> Tensor:
    """Compute the IoU of matching rows of rotated boxes. Differentiable in both.

    Args:
        box1: Float [B, N, 5] or [N, 5] as (cx, cy, w, h, angle). A positive angle, in radians,
            turns +x towards +y.
        box2: Float, of the same shape and format.

    Returns:
        [B, N] or [N], in the promoted dtype of the boxes.

    >>> import torch
    >>> box = torch.tensor([[[1.0, 0, 2, 2, 0]]], requires_grad=True)
    >>> diff_iou_rotated_2d(box, torch.tensor([[[0.0, 0, 2, 2, 0]]])).sum().backward()
    >>> box.grad[0, 0, 0]
    tensor(-0.4444)
    """
    return _row_against_row("diff_iou_rotated_2d", box1, box2, 5, False)


@float_function
def diff_iou_rotated_3d(box3d1: Tensor, box3d2: Tensor, z_origin: str = "center") -> Tensor:
    """Compute the IoU of matching rows of 3D boxes. Differentiable in both.

    Args:
        box3d1: Float [B, N, 7] or [N, 7] as (x, y, z, dx, dy, dz, yaw), with the yaw in radians.
        box3d2: Float, of the same shape and format.
        z_origin: Whether a box's z is its "center" or its "bottom".

    Returns:
        [B, N] or [N], in the promoted dtype of the boxes.

    >>> import torch
    >>> cube = torch.tensor([[[0.0, 0, 0, 1, 1, 1, 0]]])
    >>> diff_iou_rotated_3d(cube, 2 * cube)
    tensor([[0.1250]])
    """
    return _row_against_row("diff_iou_rotated_3d", box3d1, box3d2, 7, is_bottom(z_origin))
