"""Pooling, broadcast, instance norm and a depthwise layer beside their plain-torch forms."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch

import sparseengine as se
from sparseengine import functional

from .timing import print_comparison, print_header

CHANNELS = 64
_Form = Callable[[], torch.Tensor]


def forms(
    x: se.SparseTensor, weight: torch.Tensor, values: torch.Tensor
) -> dict[str, tuple[_Form, _Form]]:
    """Each operation here and in plain torch. Both sides get their indices beforehand."""
    features, manager, batch = x.features, x.manager, x.coordinates[:, 0].long()
    coarse = manager.stride(x.key, 2)
    parents = manager.locate(coarse, x.coordinates)
    children, items = parents.bincount()[:, None], batch.bincount()[:, None]
    inputs, outputs, _ = manager.kernel_map(x.key, x.key, 3).pairs()
    *wide, starts = manager.kernel_map(x.key, x.key, 7).pairs()
    wide_inputs, wide_outputs = (rows.split(starts.diff().tolist()) for rows in wide)

    def added(rows: int, index: torch.Tensor, terms: torch.Tensor) -> torch.Tensor:
        return terms.new_zeros(rows, CHANNELS).index_add_(0, index, terms)

    def largest(rows: int, index: torch.Tensor) -> torch.Tensor:
        spread = index[:, None].expand_as(features)
        return features.new_zeros(rows, CHANNELS).scatter_reduce(
            0, spread, features, "amax", include_self=False
        )

    def instance_norm() -> torch.Tensor:
        centred = features - (added(x.batch_size, batch, features) / items).index_select(0, batch)
        variance = added(x.batch_size, batch, centred.square()) / items
        return centred * (variance + 1e-5).rsqrt().index_select(0, batch)

    def depthwise() -> torch.Tensor:
        # One gather for all offsets: a gather for each would make backward several times slower.
        gathered = features.index_select(0, wide[0]).split([len(rows) for rows in wide_inputs])
        out = torch.zeros_like(features)
        for taps, terms, rows in zip(weight, gathered, wide_outputs, strict=True):
            out.index_add_(0, rows, terms * taps)
        return out

    return {
        "average pool 2^3": (
            lambda: functional.avg_pool(x, 2).features,
            lambda: added(len(coarse), parents, features) / children,
        ),
        "max pool 2^3": (
            lambda: functional.max_pool(x, 2).features,
            lambda: largest(len(coarse), parents),
        ),
        "sum pool 3^3": (
            lambda: functional.sum_pool(x, 3, 1).features,
            lambda: added(len(x), outputs, features.index_select(0, inputs)),
        ),
        "global average": (
            lambda: functional.global_avg_pool(x),
            lambda: added(x.batch_size, batch, features) / items,
        ),
        "global max": (lambda: functional.global_max_pool(x), lambda: largest(x.batch_size, batch)),
        "broadcast add": (
            lambda: functional.broadcast(x, values).features,
            lambda: features + values.index_select(0, batch),
        ),
        "broadcast multiply": (
            lambda: functional.broadcast(x, values, "multiply").features,
            lambda: features * values.index_select(0, batch),
        ),
        "instance norm": (lambda: functional.instance_norm(x).features, instance_norm),
        "depthwise 7^3": (
            lambda: functional.conv(x, weight, kernel_size=7, groups=CHANNELS).features,
            depthwise,
        ),
    }


def _both_passes(form: _Form, leaves: list[torch.Tensor], grad: torch.Tensor) -> None:
    torch.autograd.grad(form(), leaves, grad, allow_unused=True)


def report(sites: torch.Tensor) -> None:
    shapes = (len(sites), CHANNELS), (7**3, 1, CHANNELS), (1, CHANNELS)
    leaves = [torch.randn(shape, requires_grad=True) for shape in shapes]
    widths = print_header(
        [f"{CHANNELS} channels, both passes", "sparseengine ms", "torch ms", "ratio"], 24
    )
    for name, (ours, plain) in forms(se.SparseTensor(leaves[0], sites), *leaves[1:]).items():
        expected = plain().detach()
        torch.testing.assert_close(ours(), expected, rtol=1e-3, atol=1e-3)
        grad = torch.randn_like(expected)
        runs = [partial(_both_passes, form, leaves, grad) for form in (ours, plain)]
        print_comparison(name, runs, widths, budget=0.3)
