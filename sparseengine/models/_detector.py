"""A single-stage detector of 3D boxes in LiDAR sweeps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .. import ops
from .._arguments import floats_per_axis, integer
from ..amp import float_function
from ..nn import Conv, ConvNorm
from ..tensor import SparseTensor

_BOX_CHANNELS = 8  # Shift in x and y, z, three log sizes, and sine and cosine of twice the yaw.
_HEADING_CHANNELS = 2  # Sine and cosine of the yaw, which only tell front from back.
_REACH = 1.2  # A box trains the cells this many cell widths from its centre.
_MAX_CANDIDATES = 4096


def _dense_unit(in_channels: int, out_channels: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(inplace=True),
    )


class BevDetector(nn.Module):
    """A 3D detector: voxels, a sparse backbone, a bird's-eye view and a dense head.

    It predicts a box for each cell of the view. Boxes are (x, y, z, dx, dy, dz, yaw) with z at the
    centre.

    Args:
        in_channels: The columns of each cloud: x, y, z and any further features.
        classes: The number of object classes.
        voxel_size: The size of a voxel along x, y and z, or one size for all three.
        point_range: (xmin, ymin, zmin, xmax, ymax, zmax). Points outside it are ignored.
        widths: The channels of the backbone's stages. Each after the first halves the grid.
        head_width: The channels of the dense head.
        head_depth: The number of 3 x 3 convolutions in the head.
        full_heading: Tell front from back, so that yaw runs from -pi to pi. This adds two channels
            to the maps. Without it, yaw is predicted only up to half a turn.

    >>> model = BevDetector(point_range=(0, 0, -2, 8, 8, 2))
    >>> maps = model([torch.rand(500, 3) * 8])
    >>> model.loss(maps, [torch.tensor([[4.0, 4, 0, 4, 2, 1.5, 0.3]])]).backward()
    >>> [(boxes, scores, labels)] = model.decode(maps)
    >>> maps.shape, boxes.shape[1]
    (torch.Size([1, 9, 10, 10]), 7)
    """

    full_heading = False  # For pickled models that lack the attribute.

    def __init__(
        self,
        in_channels: int = 3,
        classes: int = 1,
        *,
        voxel_size: float | Sequence[float] = (0.2, 0.2, 0.25),
        point_range: Sequence[float] = (-32, -32, -3, 32, 32, 1),
        widths: Sequence[int] = (16, 32, 48),
        head_width: int = 48,
        head_depth: int = 3,
        full_heading: bool = False,
    ) -> None:
        super().__init__()
        self.in_channels = integer(in_channels, "in_channels", 3)
        self.classes = integer(classes, "classes")
        self.full_heading = bool(full_heading)
        self.voxel_size = floats_per_axis(voxel_size, 3, "voxel_size", positive=True)
        self.point_range = floats_per_axis(point_range, 6, "point_range")
        self.voxelize = ops.Voxelization(self.voxel_size, self.point_range, max_num_points=-1)
        self.grid = [
            integer(n, f"the voxels along {axis} (point_range over voxel_size)")
            for axis, n in zip("xyz", self.voxelize.grid_size.tolist(), strict=True)
        ]
        self.stride = 2 ** (integer(len(widths), "the number of widths", 1, 8) - 1)

        layers = [Conv(self.in_channels + 2, widths[0], bias=False)]
        for narrow, wide in pairwise(widths):
            layers += [Conv(narrow, wide, 2, 2, bias=False), Conv(wide, wide, bias=False)]
        # Joining the heights while still sparse spares the dense head a very wide first layer.
        column = (1, 1, math.ceil(self.grid[2] / self.stride))
        layers.append(Conv(widths[-1], head_width, column, column, sites="window", bias=False))
        self.backbone = nn.Sequential(*map(ConvNorm, layers))

        predict = nn.Conv2d(head_width, self.classes + self._code_channels, 1)
        with torch.no_grad():
            predict.weight *= 0.1
            # Objects are rare; starting there keeps empty cells from swamping the first steps.
            prior = F.pad(torch.full((self.classes,), -4.0), (0, self._code_channels))
            predict.bias = nn.Parameter(prior)
        units = [_dense_unit(head_width, head_width) for _ in range(head_depth)]
        self.head = nn.Sequential(*units, predict)

    @property
    def _code_channels(self) -> int:
        return _BOX_CHANNELS + _HEADING_CHANNELS * self.full_heading

    def forward(self, clouds: Sequence[Tensor]) -> Tensor:
        """Predict class scores and a box for each cell of the bird's-eye view.

        Args:
            clouds: B float tensors [points, in_channels] that start with x, y and z.

        Returns:
            Float maps [B, C, X, Y] for `loss` and `decode`: the class logits, then the encoded box
            in 8 channels, or 10 with `full_heading`. X and Y count the cells at the backbone's last
            stride.
        """
        bev = self.backbone(self._voxels(clouds)).to_bev()
        return self.head(bev.contiguous(memory_format=torch.channels_last))

    @float_function
    def loss(
        self, maps: Tensor, boxes: Sequence[Tensor], labels: Sequence[Tensor] | None = None
    ) -> Tensor:
        """Compute the training loss.

        Cells near a box's centre regress it, under an L1 and a 3D IoU loss. Under a focal loss,
        their scores learn how well their boxes fit, so that NMS keeps the best.

        Args:
            maps: Float [B, C, X, Y], from a call of the model.
            boxes: For each cloud, its true boxes as float [M, 7], finite and with positive sizes.
            labels: For each cloud, the boxes' classes as integer [M]. None gives all class 0.

        Returns:
            A scalar, divided by the number of cells that regress a box. It is float32, or float64
            for float64 maps.
        """
        logits, codes, centers = self._cells(maps)
        if labels is None:
            labels = [each.new_zeros(len(each), dtype=torch.int64) for each in boxes]
        if not len(maps) == len(boxes) == len(labels):
            raise ValueError(f"{len(maps)} clouds need as many tensors of boxes and of labels")
        matches = [
            self._match(b, centers, *truth)
            for b, truth in enumerate(zip(boxes, labels, strict=True))
        ]
        items, cells, truth, classes = map(torch.cat, zip(*matches, strict=True))
        codes, centers = codes[items, cells], centers[cells]
        ious = ops.diff_iou_rotated_3d(_decoded(codes, centers), truth)
        targets = torch.zeros_like(logits)
        targets[items, cells, classes] = 0.3 + 0.7 * ious.detach()
        focus = (logits.sigmoid() - targets).square()
        scoring = (
            F.binary_cross_entropy_with_logits(logits, targets, reduction="none") * focus
        ).sum()
        errors = codes[:, :_BOX_CHANNELS] - _encoded(truth, centers)
        fitting = 0.25 * errors.abs().sum() + (1 - ious).sum()
        if self.full_heading:
            # Squared, so that where both ends look alike the optimum is 0 and not either of them.
            headings = torch.stack([truth[:, 6].sin(), truth[:, 6].cos()], 1)
            fitting = fitting + 0.25 * (codes[:, _BOX_CHANNELS:] - headings).square().sum()
        return (2 * scoring + fitting) / max(len(cells), 1)

    @torch.no_grad()
    @float_function
    def decode(
        self, maps: Tensor, score_threshold: float = 0.1, iou_threshold: float = 0.1
    ) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Turn the maps into boxes, with rotated NMS within each class. No gradient.

        Args:
            maps: Float [B, C, X, Y], from a call of the model.
            score_threshold: Only boxes that score above this are kept. At most the 4,096 best of a
                cloud enter NMS.
            iou_threshold: A box is dropped if its bird's-eye-view IoU with a kept box is greater
                than this.

        Returns:
            For each cloud, float boxes [K, 7], float scores [K] from 0 to 1 and int64 labels [K],
            best first.
        """
        logits, codes, centers = self._cells(maps)
        found = []
        for item_logits, item_codes in zip(logits.flatten(1), codes, strict=True):
            best, places = item_logits.topk(min(_MAX_CANDIDATES, len(item_logits)))
            places = places[best.sigmoid() > score_threshold]
            scores, cells = item_logits[places].sigmoid(), places // self.classes
            boxes, labels = _decoded(item_codes[cells], centers[cells]), places % self.classes
            keep = ops.nms3d(boxes, scores, iou_threshold, labels)
            found.append((boxes[keep], scores[keep], labels[keep]))
        return found

    @float_function
    def _voxels(self, clouds: Sequence[Tensor]) -> SparseTensor:
        """Features: the mean point's place in its voxel, a 1, its height and its other columns."""
        shapes = [list(cloud.shape) for cloud in clouds]
        if not shapes or any(shape[1:] != [self.in_channels] for shape in shapes):
            raise ValueError(
                f"BevDetector takes a list of [points, {self.in_channels}] clouds, got {shapes[:8]}"
            )
        cells = [
            F.pad(self.voxelize(cloud).flip(1), (1, 0), value=b) for b, cloud in enumerate(clouds)
        ]
        means, coordinates = ops.dynamic_scatter(torch.cat(list(clouds)), torch.cat(cells), "mean")
        place = (means[:, :3] - means.new_tensor(self.point_range[:3])) / means.new_tensor(
            self.voxel_size
        )
        features = torch.cat(
            [2 * (place - coordinates[:, 1:]) - 1, F.pad(means[:, 2:], (1, 0), value=1)], 1
        )
        bounds = [math.ceil(n / self.stride) * self.stride for n in self.grid]
        dtype = next(self.parameters()).dtype
        return SparseTensor(features.to(dtype), coordinates, batch_size=len(clouds), bounds=bounds)

    def _cells(self, maps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Logits [B, cells, classes], box codes [B, cells, 8 or 10] and centres [cells, 2]."""
        if maps.ndim != 4 or maps.shape[1] != self.classes + self._code_channels:
            raise ValueError(
                f"a model with classes={self.classes} and full_heading={self.full_heading} takes "
                f"maps [B, {self.classes + self._code_channels}, X, Y], got {list(maps.shape)}"
            )
        axes = [
            low + (torch.arange(count, device=maps.device) + 0.5) * size * self.stride
            for low, size, count in zip(
                self.point_range, self.voxel_size, maps.shape[2:], strict=False
            )
        ]
        rows = maps.flatten(2).mT.to(torch.promote_types(maps.dtype, torch.float32))
        return rows[..., : self.classes], rows[..., self.classes :], torch.cartesian_prod(*axes)

    def _match(
        self, item: int, centers: Tensor, boxes: Tensor, labels: Tensor
    ) -> tuple[Tensor, ...]:
        """For each cell near a box: the batch item, the cell, the nearest box and its label."""
        if boxes.shape[1:] != (7,) or labels.shape != boxes.shape[:1]:
            raise ValueError(
                "expected boxes [M, 7] and labels [M], "
                f"got {list(boxes.shape)} and {list(labels.shape)}"
            )
        if not (boxes.isfinite().all() and (boxes[:, 3:6] > 0).all()):
            raise ValueError(f"the boxes of cloud {item} must be finite, with positive sizes")
        if ((labels < 0) | (labels >= self.classes)).any():
            raise ValueError(f"labels must be from 0 to {self.classes - 1}, got {labels.tolist()}")
        width = centers.new_tensor(self.voxel_size[:2]) * self.stride
        distances = ((centers[:, None] - boxes[:, :2]) / width).norm(dim=-1)
        distance, nearest = F.pad(distances, (0, 1), value=math.inf).min(1)
        (cells,) = torch.where(distance < _REACH)
        nearest = nearest[cells]
        return (
            torch.full_like(cells, item),
            cells,
            boxes[nearest].to(centers.dtype),
            labels[nearest].long(),
        )


def _encoded(boxes: Tensor, centers: Tensor) -> Tensor:
    turn = 2 * boxes[:, 6:]
    parts = [boxes[:, :2] - centers, boxes[:, 2:3], boxes[:, 3:6].log(), turn.sin(), turn.cos()]
    return torch.cat(parts, 1)


def _decoded(codes: Tensor, centers: Tensor) -> Tensor:
    # The angle's gradient grows without bound where sine and cosine are both near 0.
    yaw = torch.atan2(codes[:, 6:7], codes[:, 7:8]).detach() / 2
    if codes.shape[1] > _BOX_CHANNELS:
        is_reversed = codes[:, 8:9] * yaw.sin() + codes[:, 9:] * yaw.cos() < 0
        yaw = torch.where(is_reversed, yaw - torch.full_like(yaw, math.pi).copysign(yaw), yaw)
    return torch.cat(
        [codes[:, :2] + centers, codes[:, 2:3], codes[:, 3:6].clamp(max=6).exp(), yaw], 1
    )
