"""Muon for convolution kernels. On a CPU's budget of steps it learns far more than AdamW does.

torch's own takes only matrices, is missing before 2.9, and computes in bfloat16, which is slow on
most processors.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch

_MOMENTUM = 0.9
_QUINTIC = (3.4445, -4.775, 2.0315)  # Newton-Schulz coefficients, from Jordan et al., "Muon"
_ADAM_RMS = 0.2  # of AdamW's updates, so that one learning rate serves both


def orthogonalized(matrix: torch.Tensor) -> torch.Tensor:
    """`matrix` with its singular values brought near 1.

    The iteration runs on its Gram matrix, which is small since kernels are tall.
    """
    matrix = matrix / (matrix.norm() + 1e-9)
    gram = matrix.T @ matrix
    total = torch.eye(len(gram), device=gram.device)
    for _ in range(5):
        factor = torch.addmm(gram, gram, gram, beta=_QUINTIC[1], alpha=_QUINTIC[2])
        factor.diagonal().add_(_QUINTIC[0])
        total, gram = total @ factor, factor @ gram @ factor
    return matrix @ total


class Muon(torch.optim.Optimizer):
    """For weights [offsets, in, out]."""

    def __init__(self, kernels: Iterable[torch.Tensor], weight_decay: float) -> None:
        super().__init__([{"params": list(kernels)}], {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for kernel in group["params"]:
            if not (state := self.state[kernel]):
                state["momentum"] = torch.zeros_like(kernel)
            momentum = state["momentum"].lerp_(kernel.grad, 1 - _MOMENTUM)
            update = orthogonalized(kernel.grad.lerp(momentum, _MOMENTUM).flatten(0, 1))
            rate = group["lr"] * _ADAM_RMS * max(update.shape) ** 0.5
            kernel.mul_(1 - group["lr"] * group["weight_decay"])
            kernel.sub_(update.view_as(kernel), alpha=rate)
