"""Checks a call's tensors against its sizes, and writes its results."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ..._compat_api import checks

DONE = 1  # What most of the originals return.


def expect(name: str, tensor: Tensor, *shape: int | None) -> None:
    """A size of None is any size."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {checks.describe(tensor)}")
    checks.check_tensor(tensor, name, shape, tensor)


def expect_indices(name: str, tensor: Tensor, *shape: int | None) -> None:
    expect(name, tensor, *shape)
    if tensor.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be int32 or int64, got {tensor.dtype}")


def fill(name: str, out: Tensor, values: Tensor) -> int:
    if values.is_floating_point():
        expect(name, out, *values.shape)
        checks.check_floating(out, name)
    else:
        expect_indices(name, out, *values.shape)
    out.detach().copy_(values.detach())
    return DONE


def add_gradient(linear: Callable[[Tensor], Tensor], grad_out: Tensor, grad_in: Tensor) -> int:
    """Adds the gradient of a native operation that is linear, and so has the same one anywhere."""
    with torch.enable_grad():
        zeros = torch.zeros_like(grad_in, requires_grad=True)
        out = linear(zeros)
    expect("grad_out", grad_out, *out.shape)
    grad_in.detach().add_(torch.autograd.grad(out, zeros, grad_out)[0])
    return DONE
