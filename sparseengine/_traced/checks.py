"""Anyone can call a registered operator, so it trusts none of its arguments."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .._arguments import check_device, check_floating, describe


def check_features(features: Tensor, name: str) -> None:
    check_floating(features, "a sparse operator")
    if features.ndim != 2:
        raise ValueError(f"{name} must be [rows, channels], got {describe(features)}")


def check(
    tensor: Tensor | None,
    name: str,
    shape: Sequence[int | None],
    like: Tensor,
    dtype: torch.dtype | None = None,
) -> None:
    """On the device of `like`, and by default of its dtype. A size of None is any size."""
    if tensor is None:
        return
    check_device(tensor, name, like.device, "the other arguments are")
    if (
        tensor.dtype != (dtype or like.dtype)
        or tensor.ndim != len(shape)
        or any(
            want is not None and want != size
            for want, size in zip(shape, tensor.shape, strict=True)
        )
    ):
        sizes = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} must be {dtype or like.dtype} [{sizes}], got {describe(tensor)}")


def check_range(indices: Tensor, name: str, low: int, end: int) -> None:
    if indices.numel():
        least, most = torch.stack(indices.aminmax()).tolist()
        if least < low or most >= end:
            raise ValueError(
                f"{name} must be from {low} to {end - 1}, got {least if least < low else most}"
            )
