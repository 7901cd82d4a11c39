"""torch_scatter's rule for broadcasting an index."""

from __future__ import annotations

from torch import Tensor

__all__ = ["broadcast"]


def broadcast(src: Tensor, other: Tensor, dim: int) -> Tensor:
    """`src` expanded to the shape of `other`. One axis lies along `dim`; several lead."""
    shape = [1] * (dim % other.ndim if src.ndim == 1 else 0) + list(src.shape)
    shape += [1] * (other.ndim - len(shape))
    if len(shape) > other.ndim or any(
        size not in (1, full) for size, full in zip(shape, other.shape, strict=True)
    ):
        raise ValueError(
            f"an index of shape {list(src.shape)} does not fit values of shape "
            f"{list(other.shape)} along dim={dim}"
        )
    return src.reshape(shape).expand_as(other)
