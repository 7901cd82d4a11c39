"""Segment reductions beside torch's scatters. Both sides start from the index in each call."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch

import sparseengine as se

from .timing import print_comparison, print_header

CHANNELS = (16, 32, 64, 128)
STRIDE = 4  # A segment is a cell of this many voxels on each side.
_Form = Callable[[torch.Tensor], torch.Tensor]


def forms(index: torch.Tensor, count: int) -> dict[str, tuple[_Form, _Form]]:
    def added(values: torch.Tensor) -> torch.Tensor:
        return values.new_zeros(count, values.shape[1]).index_add_(0, index, values)

    def largest(values: torch.Tensor) -> torch.Tensor:
        out, spread = values.new_zeros(count, values.shape[1]), index[:, None].expand_as(values)
        return out.scatter_reduce(0, spread, values, "amax", include_self=False)

    ours = partial(se.functional.segment_reduce, index=index, num_segments=count)
    return {"sum": (ours, added), "max": (partial(ours, reduce="max"), largest)}


def _both_passes(form: _Form, values: torch.Tensor, grad: torch.Tensor) -> tuple[torch.Tensor, ...]:
    out = form(values)
    return out, *torch.autograd.grad(out, values, grad)


def report(sites: torch.Tensor) -> None:
    manager = se.CoordinateManager()
    coarse = manager.stride(manager.insert(sites)[0], STRIDE)
    title = f"{len(coarse):,} segments, both passes"
    widths = print_header([title, "sparseengine ms", "torch ms", "ratio"], 30)
    for name, pair in forms(manager.locate(coarse, sites), len(coarse)).items():
        for channels in CHANNELS:
            # torch shares a maximum's gradient among ties, and counts the 0 that it starts from.
            ranks = torch.rand(len(sites), channels).argsort(0) + 1
            values = (ranks / len(sites)).requires_grad_()
            grad = torch.randn(len(coarse), channels)
            runs = [partial(_both_passes, form, values, grad) for form in pair]
            torch.testing.assert_close(*(run() for run in runs), rtol=1e-4, atol=1e-4)
            print_comparison(f"{name}, {channels} channels", runs, widths, budget=0.15, rounds=4)
