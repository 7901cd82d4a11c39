"""Average precision of 3D boxes."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from sparseengine import ops


def _hits(boxes: Tensor, truth: Tensor, threshold: float) -> Tensor:
    """Each box in turn takes the free true box that it overlaps most, if by enough."""
    ious = torch.nn.functional.pad(ops.boxes_iou3d(boxes, truth), (0, 1))
    hits = torch.zeros(len(boxes), dtype=torch.bool)
    for index, row in enumerate(ious):
        if row.max() >= threshold:
            hits[index] = True
            ious[:, row.argmax()] = 0
    return hits


def average_precision(
    found: Sequence[tuple[Tensor, Tensor]], truths: Sequence[Tensor], threshold: float
) -> float:
    """The area under the interpolated precision-recall curve, for each scene's (boxes, scores)."""
    hits, ranked = [], []
    for (boxes, scores), truth in zip(found, truths, strict=True):
        scores, order = scores.sort(descending=True, stable=True)
        hits.append(_hits(boxes[order], truth, threshold))
        ranked.append(scores)
    correct = torch.cat(hits)[torch.cat(ranked).argsort(descending=True, stable=True)]
    precision = correct.cumsum(0) / torch.arange(1, len(correct) + 1)
    interpolated = precision.flip(0).cummax(0).values.flip(0)
    return float(interpolated[correct].sum()) / max(sum(map(len, truths)), 1)
