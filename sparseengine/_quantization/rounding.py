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
_PART_SIZE = 1 << 15


def _tightest_steps(extremes: Tensor) -> tuple[Tensor, int]:
    """Each channel's least step that covers its range, and the zero point that suits them best."""
    below, above = (-extremes[0]).clamp(min=0), extremes[1].clamp(min=0)
    if not below.any():
        return above / 255, 0
    zero_points = torch.arange(1, 255, device="cpu")[:, None]
    steps = torch.maximum(below / zero_points, above / (255 - zero_points))
    best = int(steps.square().sum(1).argmin())
    return steps[best], best + 1


def _input_steps(extremes: Tensor, gains: Tensor) -> tuple[Tensor, int]:
    """Halfway, on a log scale, between each channel's own step and its group's widest.

    Its own would clamp a channel that happened to be quiet in calibration, and one step for all
    would waste the levels of a faint one. A channel that stayed zero may take any range later.
    Steps are compared by their effect on the output, so that a channel's unit does not matter:
    `gains` [groups, in / groups] has the norm of each channel's weights.
    """
    tightest, zero_point = _tightest_steps(extremes * gains.flatten())
    tightest = tightest.view_as(gains)
    widest = tightest.amax(1, keepdim=True)
    steps = (torch.where(tightest > 0, tightest, widest) * widest).sqrt().div(gains).flatten()
    steps = torch.where(steps > 0, steps * _HEADROOM, 1)  # Also for a channel without weights.
    return steps.clamp(_LEAST_STEP, 1 / _LEAST_STEP), zero_point


def rounded(layer: Candidate, extremes: Tensor) -> Int8Weight:
    """`extremes` [2, in] has the least and the greatest value of each input channel."""
    # A few offsets at a time: whole weights in float64 would take several times the model's memory.
    offsets = max(1, _PART_SIZE // layer.grouped[0].numel())
    parts = layer.grouped.cpu().split(offsets)
    gains = torch.stack([part.double().square().sum((0, 3)).T for part in parts]).sum(0).sqrt()
    steps, zero_point = _input_steps(extremes.cpu().double(), gains)
    input_factor = (1 / steps).float()
    # With the steps in the weights, all terms of a sum have one unit.
    factor = input_factor.double().view_as(gains).T[:, :, None]
    largest = torch.stack([largest_pairs(part / factor) for part in parts]).amax(0)
    scale = largest / (MAX_PAIR - 1)  # Rounding may add one to a pair.
    integers = torch.empty(layer.grouped.shape, dtype=torch.int8, device="cpu")
    for part, to in zip(parts, integers.split(offsets), strict=True):
        to.copy_((part / factor / torch.where(scale > 0, scale, 1)).round())
    return Int8Weight(layer.weight, integers, input_factor, zero_point, scale.flatten().float())


def blank(layer: Candidate) -> Int8Weight:
    """For a state dict to fill."""
    shape = _, depth, groups, width = layer.grouped.shape
    zeros = layer.grouped.new_zeros
    input_factor, scale = (zeros(groups * n, dtype=torch.float32) for n in (depth, width))
    return Int8Weight(layer.weight, zeros(shape, dtype=torch.int8), input_factor, 0, scale)
