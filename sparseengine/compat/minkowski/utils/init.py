"""Initialization for kernels in MinkowskiEngine's layout."""

from __future__ import annotations

import torch

__all__ = ["kaiming_normal_"]


def kaiming_normal_(
    tensor: torch.Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> torch.Tensor:
    """torch's `kaiming_normal_` for [volume, in, out]. A matrix is read as [out, in].

    >>> kaiming_normal_(torch.empty(27, 4, 8), mode="fan_out").shape
    torch.Size([27, 4, 8])
    """
    if tensor.ndim not in (2, 3):
        raise ValueError(f"expected a kernel with 2 or 3 axes, got shape {list(tensor.shape)}")
    if mode.lower() not in ("fan_in", "fan_out"):
        raise ValueError(f"mode must be 'fan_in' or 'fan_out', got {mode!r}")
    inward = mode.lower() == "fan_in"
    fan = tensor.shape[inward] if tensor.ndim == 2 else len(tensor) * tensor.shape[2 - inward]
    gain = torch.nn.init.calculate_gain(nonlinearity, a)  # type: ignore[arg-type]
    return torch.nn.init.normal_(tensor, 0, gain / fan**0.5)
