"""Intersection over union, counted over points."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np


def confusion(truth: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """Counts [true class, predicted class], without the ignored points."""
    pairs = truth[truth >= 0].astype(np.int64) * classes + predicted[truth >= 0]
    return np.bincount(pairs, minlength=classes**2).reshape(classes, classes)


def report(counts: np.ndarray, names: Sequence[str]) -> str:
    """A line for each class, then the mean over the classes that are present or predicted."""
    union = counts.sum(0) + counts.sum(1) - counts.diagonal()
    iou = counts.diagonal() / union.clip(1)
    width = max(map(len, ["class", *names]))
    lines = [f"{'class':<{width}}    IoU      points"]
    for name, value, size, seen in zip(names, iou, counts.sum(1), union, strict=True):
        lines.append(f"{name:<{width}}  {f'{value:.3f}' if seen else '-':>5}  {size:>10,}")
    return "\n".join([*lines, f"mIoU {iou[union > 0].mean():.3f}"])
