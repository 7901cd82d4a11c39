"""Chooses a layer's steps from the ranges of its inputs, and rounds its weight.

The arithmetic is in float64 on the CPU, so that the same ranges give the same integers everywhere.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .._primitives.quantized import MAX_PAIR, largest_pairs
from ..nn._int8 import Int8Weight
from .layers import Candidate

_LEAST_STEP = 1e-30  # It and its inverse must fit float32.
# Later inputs exceed the calibrated range, and clamping them costs more than coarser steps do.
_HEADROOM = 1.5


def _tightest_steps(extremes: Tensor) -> tuple[Tensor, int]:
    """Each channel's least step that covers its range, and the zero point that suits them best."""
    below, above = (-extremes[0]).clamp(min=0), extremes[1].clamp(min=0)
    if not below.any():
        return above / 255, 0
    zero_points = torch.arange(1, 255, device="cpu")[:, None]
    steps = torch.maximum(below / zero_points, above / (255 - zero_points))
    best = int(steps.square().sum(1).argmin())
    return steps[best], best + 1


def _input_steps(extremes: Tensor, weight: Tensor) -> tuple[Tensor, int]:
    """Halfway, on a log scale, between each channel's own step and its group's widest.

    Its own would clamp a channel that happened to be quiet in calibration, and one step for all
    would waste the levels of a faint one. A channel that stayed zero may take any range later.
    Steps are compared by their effect on the output, so that a channel's unit does not matter.
    """
    gains = torch.linalg.vector_norm(weight, dim=(0, 3)).T.flatten()
    tightest, zero_point = _tightest_steps(extremes * gains)
    tightest = tightest.view(weight.shape[2], -1)
    widest = tightest.amax(1, keepdim=True)
    steps = (torch.where(tightest > 0, tightest, widest) * widest).sqrt().flatten() / gains
    steps = torch.where(steps > 0, steps * _HEADROOM, 1)  # Also for a channel without weights.
    return steps.clamp(_LEAST_STEP, 1 / _LEAST_STEP), zero_point


def rounded(layer: Candidate, extremes: Tensor) -> Int8Weight:
    """`extremes` [2, in] has the least and the greatest value of each input channel."""
    weight = layer.grouped.cpu().double()
    steps, zero_point = _input_steps(extremes.cpu().double(), weight)
    input_factor = (1 / steps).float()
    _, depth, groups, _ = layer.grouped.shape
    # With the steps in the weights, all terms of a sum have one unit.
    weight = weight / input_factor.view(groups, depth).T[:, :, None]
    scale = largest_pairs(weight) / (MAX_PAIR - 1)  # Rounding may add one to a pair.
    integers = (weight / torch.where(scale > 0, scale, 1)).round().to(torch.int8).contiguous()
    return Int8Weight(layer.weight, integers, input_factor, zero_point, scale.flatten().float())


def blank(layer: Candidate) -> Int8Weight:
    """For a state dict to fill."""
    shape = _, depth, groups, width = layer.grouped.shape
    zeros = layer.grouped.new_zeros
    input_factor, scale = (zeros(groups * n, dtype=torch.float32) for n in (depth, width))
    return Int8Weight(layer.weight, zeros(shape, dtype=torch.int8), input_factor, 0, scale)
