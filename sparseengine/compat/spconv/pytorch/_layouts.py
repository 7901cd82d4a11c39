"""Reads the weights in checkpoints of spconv 1, 2.0 and 2.1, which ordered their axes otherwise."""

from __future__ import annotations

import warnings
from typing import Any

import torch

from ...._compat_api import checks
from .. import constants

# In a state dict's metadata. spconv's own say 1, and MMDetection3D's say 2 for KRSC too.
KRSC_VERSION = 2
_OUT_AXIS = {"KRSC": 0, "RSKC": -2, "RSCK": -1}


def saved_layout() -> str:
    return checks.choice(
        constants.SAVED_WEIGHT_LAYOUT or "KRSC", "SAVED_WEIGHT_LAYOUT", tuple(_OUT_AXIS)
    )


def fitting_layouts(layer: Any, weight: object) -> list[str]:
    """Those in which the layer's weight has the shape of `weight`."""
    if not isinstance(weight, torch.Tensor) or weight.ndim != layer.ndim + 2:
        return []
    shape = layer.out_channels, *layer.kernel_size, layer.in_channels
    return [name for name, axis in _OUT_AXIS.items() if weight.movedim(axis, 0).shape == shape]


def as_krsc(layer: Any, weight: Any, name: str, version: object) -> Any:
    """A stored weight in the layer's own layout. One that has that layout already stays as it is,
    since training that began with an old checkpoint resumes from new ones."""
    layout, fitting = saved_layout(), fitting_layouts(layer, weight)
    if layout == "KRSC" or layout not in fitting:
        return weight
    moved = weight.movedim(_OUT_AXIS[layout], 0)
    if layer.conv1x1:  # Every version reads this memory as [in, out], whatever its shape.
        return weight.reshape(moved.shape)
    if "KRSC" in fitting and weight.numel() > 1:
        is_new = version == KRSC_VERSION
        warnings.warn(
            f"{name} has the same shape in KRSC and with SAVED_WEIGHT_LAYOUT={layout!r}. It is "
            f"read as {'KRSC' if is_new else layout}, since its state dict is "
            f"{'' if is_new else 'not '}marked as one that sparseengine wrote",
            stacklevel=1,
        )
        if is_new:
            return weight
    return moved.contiguous()
