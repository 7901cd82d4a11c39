"""The overlap in the evaluations of KITTI and ONCE, whose originals need Numba's CUDA to import."""

from __future__ import annotations

import numpy as np
import torch

from ... import ops
from ._tensors import expect

__all__ = ["rotate_iou_gpu_eval"]


def rotate_iou_gpu_eval(
    boxes: np.ndarray, query_boxes: np.ndarray, criterion: int = -1, device_id: int = 0
) -> np.ndarray:
    """float32 [N, K] for boxes (x, y, dx, dy, angle). A positive angle turns +y towards +x.

    The shared area is divided by the union (criterion -1), the query's area (0), the box's area (1)
    or nothing (any other). It is computed on the CPU.
    """
    a, b = (torch.from_numpy(np.array(x, np.float32, order="C")) for x in (boxes, query_boxes))
    if not len(a) or not len(b):
        return np.zeros((len(a), len(b)), np.float32)
    expect("boxes", a, None, 5)
    expect("query_boxes", b, None, 5)
    if criterion == 0:
        return ops.box_iou_rotated(b, a, "iof", clockwise=False).T.contiguous().numpy()
    shares = ops.box_iou_rotated(a, b, "iou" if criterion == -1 else "iof", clockwise=False)
    return (shares if criterion in (-1, 1) else shares * a[:, 2:3] * a[:, 3:4]).numpy()
