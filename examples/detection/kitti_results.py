"""Detections on KITTI frames: their result files, and how they compare with the labels."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparseengine import io, ops

from .detector import Detector, Found
from .kitti import Frame, in_range, points_inside
from .scoring import THRESHOLDS, average_precision, describe_headings, heading_errors, matches
from .tables import write_table

# As in KITTI's evaluation, taking one of these for its look-alike is neither right nor wrong.
_LOOK_ALIKES = {"car": ["Van"], "pedestrian": ["Person_sitting"]}
_MOST_PRINTED = 20


class Outcome(NamedTuple):
    frame: Frame
    found: Found
    counts: Tensor  # The points in each box of `frame.truth`.


class _Comparison(NamedTuple):
    """One class in one frame."""

    boxes: Tensor
    scores: Tensor
    truth: Tensor
    counts: Tensor


def detect_frame(detector: Detector, frame: Frame, least_score: float, folder: Path) -> Outcome:
    """Find the objects of a frame, and write its result file into `folder`."""
    points = frame.points()
    found = detector.find(points, least_score)
    found = found.where(frame.covers(found.boxes))
    names = np.array(detector.classes)[found.labels.numpy()]
    results = io.KittiLabels(found.boxes.numpy(), names, found.scores.numpy())
    io.write_kitti_labels(folder / f"{frame.name}.txt", results, frame.calibration)
    return Outcome(frame, found, points_inside(points, frame.truth(detector.classes)[0]))


def _in_dont_care(frame: Frame, boxes: Tensor) -> Tensor:
    if frame.objects is None or frame.objects.dont_care is None:
        return torch.zeros(len(boxes), dtype=torch.bool)
    rectangles = torch.from_numpy(frame.calibration.image_boxes(boxes))
    shares = ops.bbox_overlaps(rectangles, torch.from_numpy(frame.objects.dont_care), "iof")
    return (shares > 0.5).any(1)


def _compare(detector: Detector, outcome: Outcome, label: int, threshold: float) -> _Comparison:
    """Leaves out the objects that cannot be found, and the boxes that cannot be judged."""
    frame, (boxes, scores, _) = outcome.frame, outcome.found.where(outcome.found.labels == label)
    truth, labels = frame.truth(detector.classes)
    truth, counts = truth[labels == label], outcome.counts[labels == label]
    is_scored = in_range(truth, detector.model.point_range) & frame.covers(truth)
    look_alikes, _ = frame.truth(_LOOK_ALIKES.get(detector.classes[label].lower(), []))
    neutral = torch.cat([truth[~is_scored], look_alikes])
    is_excused = (matches(boxes, neutral, threshold) >= 0) | _in_dont_care(frame, boxes)
    kept = (matches(boxes, truth[is_scored], threshold) >= 0) | ~is_excused
    return _Comparison(boxes[kept], scores[kept], truth[is_scored], counts[is_scored])


def _object_rows(
    comparison: _Comparison, least_score: float, full_heading: bool
) -> tuple[list[list[object]], int]:
    """A row for each true box, and the number of boxes that found none."""
    boxes, scores, truth, counts = comparison
    boxes = boxes[scores > least_score]
    taken = matches(boxes, truth, THRESHOLDS[0]).tolist()
    rows: list[list[object]] = []
    for index, box in enumerate(truth):
        measures = ["", "", ""]
        if index in taken:
            hit = taken.index(index)
            iou = ops.boxes_iou3d(boxes[hit, None], box[None]).item()
            error = heading_errors(boxes[hit], box, full_heading).item()
            measures = [f"{scores[hit]:.2f}", f"{iou:.2f}", f"{error:.1f}"]
        rows.append([f"{box[0]:.1f}", f"{box[1]:.1f}", int(counts[index]), *measures])
    return rows, taken.count(-1)


def report(detector: Detector, outcomes: Sequence[Outcome], least_score: float, path: Path) -> None:
    """Print each class's scores, and list every labelled object in the table at `path`."""
    full_heading = detector.model.full_heading
    table: list[list[object]] = []
    for label, name in enumerate(detector.classes):
        compared = [[_compare(detector, o, label, t) for o in outcomes] for t in THRESHOLDS]
        truths = [each.truth for each in compared[0]]
        count, false = sum(map(len, truths)), 0
        labelled = sum(len(outcome.frame.truth([name])[0]) for outcome in outcomes)
        print(f"{name}: {count} of {labelled} labelled objects are in range")
        first = len(table)
        for outcome, comparison in zip(outcomes, compared[0], strict=True):
            rows, wrong = _object_rows(comparison, least_score, full_heading)
            table += [[outcome.frame.name, name, *row] for row in rows]
            false += wrong
        hits = sum(row[-1] != "" for row in table[first:])
        print(
            f"  Above score {least_score}, at 3D IoU {THRESHOLDS[0]}: {hits} found, {false} false"
        )
        if count:
            found = [[(each.boxes, each.scores) for each in frames] for frames in compared]
            for threshold, each in zip(THRESHOLDS, found, strict=True):
                print(
                    f"  AP at 3D IoU {threshold}: {average_precision(each, truths, threshold):.3f}"
                )
            print(f"  {describe_headings(found[0], truths, full_heading)}")
    table.insert(0, ["frame", "class", "x", "y", "points", "score", "iou", "heading_error"])
    if 1 < len(table) <= 1 + _MOST_PRINTED:
        widths = [max(len(str(cell)) for cell in column) for column in zip(*table, strict=True)]
        for row in table:
            cells = zip(row, widths, strict=True)
            print("  ".join((str(cell) or "-").rjust(width) for cell, width in cells))
    write_table(path, table)
    print(f"Wrote {path}")
