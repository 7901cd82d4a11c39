"""Box formats and corners."""

from __future__ import annotations

import torch
from torch import Tensor

from ..amp import float_function
from ._arguments import Shapes, choice, is_bottom, result_dtype, turned_clockwise, widened

_COLUMNS = {"xyxy": 4, "xywh": 4, "cxcywh": 4, "cxcywha": 5, "quadri": 8, "center": 7, "bottom": 7}


def _check_boxes(op: str, boxes: Tensor, widths: tuple[int, ...]) -> None:
    Shapes(op).check_kind("boxes", boxes)
    if boxes.ndim == 0 or boxes.shape[-1] not in widths:
        wanted = " or ".join(map(str, widths))
        raise ValueError(f"{op}: boxes must have {wanted} columns, got shape {list(boxes.shape)}")


def _footprint(center: Tensor, size: Tensor, angle: Tensor) -> Tensor:
    along = torch.stack([angle.cos(), angle.sin()], -1) * size[..., :1] / 2
    across = torch.stack([-angle.sin(), angle.cos()], -1) * size[..., 1:] / 2
    offsets = [-along - across, along - across, along + across, across - along]
    return center[..., None, :] + torch.stack(offsets, -2)


def _corners(boxes: Tensor, bottom: bool) -> Tensor:
    if boxes.shape[-1] == 4:
        return boxes[..., [0, 1, 2, 1, 2, 3, 0, 3]].unflatten(-1, (4, 2))
    if boxes.shape[-1] == 8:
        return boxes.unflatten(-1, (4, 2))
    if boxes.shape[-1] == 5:
        return _footprint(boxes[..., :2], boxes[..., 2:4], boxes[..., 4])
    base = _footprint(boxes[..., :2], boxes[..., 3:5], boxes[..., 6])
    z, height = boxes[..., None, 2:3], boxes[..., None, 5:6]
    low = (z if bottom else z - height / 2).expand_as(base[..., :1])
    return torch.cat([torch.cat([base, level], -1) for level in (low, low + height)], -2)


@float_function
def box_corners(boxes: Tensor, clockwise: bool = True, z_origin: str = "center") -> Tensor:
    """Compute the corners of axis-aligned, rotated or 3D boxes. Differentiable.

    Args:
        boxes: Float [..., 4] as (x1, y1, x2, y2), [..., 5] as (cx, cy, w, h, angle), or [..., 7] as
            (x, y, z, dx, dy, dz, yaw). Angles are in radians.
        clockwise: If True, a positive angle turns +x towards +y; False negates the angles.
        z_origin: Whether a 3D box's z is its "center" or its "bottom".

    Returns:
        Corners in the dtype of `boxes`. A 2D box gives [..., 4, 2], in the order (-, -), (+, -),
        (+, +), (-, +) of its own axes. A 3D box gives [..., 8, 3]: the bottom face in that order,
        then the top face.

    >>> box_corners(torch.tensor([1.0, 1, 4, 2, 0])).tolist()
    [[-1.0, 0.0], [3.0, 0.0], [3.0, 2.0], [-1.0, 2.0]]
    """
    _check_boxes("box_corners", boxes, (4, 5, 7))
    wide = turned_clockwise(widened(boxes)[0], clockwise or boxes.shape[-1] == 4)
    return _corners(wide, is_bottom(z_origin)).to(result_dtype(boxes))


def _smallest_rectangle(corners: Tensor) -> Tensor:
    """One of its sides runs along the convex hull, so along a line between two of the corners."""
    origin = corners[..., 0, :]
    points = corners - origin[..., None, :]
    lines = points[..., [1, 2, 3, 3, 2, 3], :] - points[..., [0, 1, 2, 0, 0, 1], :]
    is_spot = (lines == 0).all(-1)
    angle = torch.atan2(lines[..., 1], lines[..., 0] + is_spot)
    cos, sin = angle.cos(), angle.sin()
    x, y = points[..., None, :, 0], points[..., None, :, 1]
    u, v = x * cos[..., None] + y * sin[..., None], y * cos[..., None] - x * sin[..., None]
    width, height = u.amax(-1) - u.amin(-1), v.amax(-1) - v.amin(-1)
    mid_u, mid_v = u.amin(-1) + width / 2, v.amin(-1) + height / 2
    center_x = origin[..., :1] + mid_u * cos - mid_v * sin
    center_y = origin[..., 1:] + mid_u * sin + mid_v * cos
    options = torch.stack([center_x, center_y, width, height, angle], -1)
    # The first side wins unless another is better by more than the corners' rounding, so that a
    # rectangle gets its own angle back.
    area = width * height
    rounding = 8 * torch.finfo(area.dtype).eps * corners.abs().amax((-1, -2))[..., None]
    longest = torch.maximum(width, height)
    slack = rounding * longest * longest / lines.norm(dim=-1).clamp(min=1e-30)
    is_least = area <= area.amin(-1, keepdim=True) + slack.minimum(area / 100)
    best = is_least.int().argmax(-1)[..., None, None]
    return options.gather(-2, best.expand(*best.shape[:-1], 5)).squeeze(-2)


def _convert_flat(boxes: Tensor, in_fmt: str, out_fmt: str) -> Tensor:
    first, second = boxes[..., :2], boxes[..., 2:4]
    if in_fmt == "quadri" and out_fmt == "cxcywha":
        return _smallest_rectangle(_corners(boxes, False))
    if in_fmt == "cxcywha" and out_fmt == "quadri":
        return _corners(boxes, False).flatten(-2)
    if in_fmt in ("cxcywha", "quadri"):
        corners = _corners(boxes, False)
        first, second, in_fmt = corners.amin(-2), corners.amax(-2), "xyxy"
    size = second - first if in_fmt == "xyxy" else second
    low = first - size / 2 if in_fmt == "cxcywh" else first
    center = first if in_fmt == "cxcywh" else low + size / 2
    if out_fmt == "xywh":
        return torch.cat([low, size], -1)
    if out_fmt in ("cxcywh", "cxcywha"):
        upright = torch.cat([center, size], -1)
        return upright if out_fmt == "cxcywh" else torch.nn.functional.pad(upright, (0, 1))
    ends = torch.cat([low, second if in_fmt == "xyxy" else low + size], -1)
    return ends if out_fmt == "xyxy" else _corners(ends, False).flatten(-2)


@float_function
def box_convert(boxes: Tensor, in_fmt: str, out_fmt: str) -> Tensor:
    """Convert boxes from one format to another. Differentiable.

    Args:
        boxes: Float [..., columns], with the columns of `in_fmt`.
        in_fmt: In 2D, "xyxy", "xywh" or "cxcywh" (4 columns), "cxcywha"
            (5; rotated, in clockwise radians) or "quadri" (8; four corners). In 3D, "center" or
            "bottom", which says what z is in (x, y, z, dx, dy, dz, yaw).
        out_fmt: Another of these formats. 2D and 3D formats do not convert into each other.

    Returns:
        Boxes [..., columns of `out_fmt`] in the dtype of `boxes`. Where the new format cannot
        represent a shape, the result is the smallest box around it.

    >>> box_convert(torch.tensor([0.0, 0, 4, 2]), "xyxy", "cxcywha")
    tensor([2., 1., 4., 2., 0.])
    """
    choice("in_fmt", in_fmt, tuple(_COLUMNS))
    is_3d = _COLUMNS[in_fmt] == 7
    choice("out_fmt", out_fmt, [name for name in _COLUMNS if (_COLUMNS[name] == 7) == is_3d])
    _check_boxes("box_convert", boxes, (_COLUMNS[in_fmt],))
    (wide,) = widened(boxes)
    if in_fmt == out_fmt:
        result = wide.clone()
    elif is_3d:
        rise = wide[..., 5:6] / (2 if out_fmt == "center" else -2)
        result = torch.cat([wide[..., :2], wide[..., 2:3] + rise, wide[..., 3:]], -1)
    else:
        result = _convert_flat(wide, in_fmt, out_fmt)
    return result.to(result_dtype(boxes))
