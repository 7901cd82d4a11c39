"""Average precision and heading error of 3D boxes."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from sparseengine import ops

THRESHOLDS = (0.5, 0.7)  # Of 3D IoU. A box that reaches the first has found its object.


def matches(boxes: Tensor, truth: Tensor, threshold: float) -> Tensor:
    """Each box in turn takes the free true box that it overlaps most, if by enough; else -1."""
    ious = torch.nn.functional.pad(ops.boxes_iou3d(boxes, truth), (0, 1))
    taken = torch.full((len(boxes),), -1)
    for index in torch.where(ious.amax(1) >= threshold)[0].tolist():
        if ious[index].max() >= threshold:
            taken[index] = ious[index].argmax()
            ious[:, taken[index]] = 0
    return taken


def average_precision(
    found: Sequence[tuple[Tensor, Tensor]], truths: Sequence[Tensor], threshold: float
) -> float:
    """The area under the interpolated precision-recall curve, for each scene's (boxes, scores)."""
    hits, ranked = [], []
    for (boxes, scores), truth in zip(found, truths, strict=True):
        scores, order = scores.sort(descending=True, stable=True)
        hits.append(matches(boxes[order], truth, threshold) >= 0)
        ranked.append(scores)
    correct = torch.cat(hits)[torch.cat(ranked).argsort(descending=True, stable=True)]
    precision = correct.cumsum(0) / torch.arange(1, len(correct) + 1)
    interpolated = precision.flip(0).cummax(0).values.flip(0)
    return float(interpolated[correct].sum()) / max(sum(map(len, truths)), 1)


def heading_errors(boxes: Tensor, truth: Tensor, full_heading: bool = True) -> Tensor:
    """In degrees, row against row: up to 180, or up to 90 if front and back count as the same."""
    half = 180 if full_heading else 90
    return (((boxes[..., 6] - truth[..., 6]).rad2deg() + half) % (2 * half) - half).abs()


def describe_headings(
    found: Sequence[tuple[Tensor, Tensor]], truths: Sequence[Tensor], full_heading: bool
) -> str:
    """The heading error of the boxes that found an object."""
    parts = []
    for (boxes, scores), truth in zip(found, truths, strict=True):
        boxes = boxes[scores.argsort(descending=True, stable=True)]
        taken = matches(boxes, truth, THRESHOLDS[0])
        parts.append(heading_errors(boxes[taken >= 0], truth[taken[taken >= 0]], full_heading))
    errors = torch.cat(parts)
    if not len(errors):
        return "Heading error: no object was found"
    sizes = f"mean {errors.mean():.1f}, median {errors.quantile(0.5):.1f} degrees"
    if not full_heading:
        return f"Heading error modulo 180 degrees: {sizes}"
    return f"Heading error: {sizes}; {int((errors > 90).sum())} of {len(errors)} face backwards"
