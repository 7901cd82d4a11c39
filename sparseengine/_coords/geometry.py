"""All that decides a layer's output sites and its kernel map."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np

from .._arguments import Ints, choice, per_axis
from ..kernel_shape import KernelShape, KernelSize, kernel_size_for
from .grid import Cells

# csrc/coords/layer.h has the rules. Users cannot name "unbounded", which ignores the bounds.
RULES = ("same", "strided", "parent", "window", "generative", "unbounded")
_PUBLIC_RULES = {
    False: ("same", "strided", "window", "generative"),
    True: ("same", "parent", "window", "generative"),
}


class Geometry(NamedTuple):
    """Plain values, so that it can be hashed, traced and stored in a plan."""

    kernel: Cells | KernelShape
    stride: Cells
    padding: Cells
    output_padding: Cells
    dilation: Cells
    rule: str
    transposed: bool


def geometry(
    ndim: int,
    kernel_size: KernelSize,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    sites: object,
    transposed: bool = False,
    output_padding: Ints = 0,
) -> Geometry:
    """From a user's arguments. `sites` names a rule; None and given sites take the default one."""
    rule = "parent" if transposed else "strided"
    if isinstance(sites, str):
        rule = choice(sites, "sites", _PUBLIC_RULES[transposed])
    layer = Geometry(
        kernel_size_for(kernel_size, ndim),
        per_axis(stride, ndim, "stride"),
        per_axis(padding, ndim, "padding", 0),
        per_axis(output_padding, ndim, "output_padding", 0),
        per_axis(dilation, ndim, "dilation"),
        rule,
        transposed,
    )
    if rule != "window" and any(layer.padding + layer.output_padding):
        raise ValueError(
            f"padding applies only to sites='window', got padding {layer.padding}"
            + f" and output_padding {layer.output_padding}" * transposed
            + f" with sites={rule!r}; the other rules centre odd kernels by themselves"
        )
    if rule == "same" and max(layer.stride) > 1:
        raise ValueError(f"sites='same' needs stride 1, got stride {layer.stride}")
    return layer


class Footprint(NamedTuple):
    """The cells that a layer's kernel covers."""

    offsets: KernelShape  # With dilation and padding applied.
    slack: Cells  # Of a window: twice the padding, less the kernel's extent and the output padding.
    tiles: bool  # Whether they are exactly the cells of one coarse cell.


@functools.lru_cache(1024)
def footprint(layer: Geometry) -> Footprint:
    kernel, stride = layer.kernel, layer.stride
    offsets = (kernel if isinstance(kernel, KernelShape) else KernelShape.cube(kernel))._array
    if layer.rule == "window":
        offsets = offsets - offsets.min(0)
    elif not isinstance(kernel, KernelShape):
        # A centred kernel as wide as its stride would miss part of its own cell.
        offsets = offsets - offsets.min(0) * np.equal(kernel, stride)
    offsets = offsets * layer.dilation - layer.padding
    low, high = offsets.min(0), offsets.max(0)
    slack = 2 * np.array(layer.padding) - (high - low) - layer.output_padding
    tiles = len(offsets) == math.prod(stride) and not low.any() and tuple(high + 1) == stride
    return Footprint(KernelShape(offsets), tuple(slack.tolist()), tiles)


def tiles(layer: Geometry) -> bool:
    """Whether the kernel covers exactly one coarse cell."""
    plain = layer.kernel == layer.stride and max(layer.dilation) == 1 and not any(layer.padding)
    return plain or footprint(layer).tiles  # A large cell has too many offsets to list.


def output_stride(stride: Cells, layer: Geometry) -> Cells:
    """For checking sites that the caller gives; the native manager derives all others."""
    if len(stride) != len(layer.stride):
        raise ValueError(
            f"a {len(layer.stride)}D layer got a {len(stride)}D tensor; pass ndim={len(stride)}"
        )
    axes = list(zip(stride, layer.stride, strict=True))
    if layer.transposed and any([have % step for have, step in axes]):
        raise ValueError(
            f"a transposed layer of stride {layer.stride} cannot refine a tensor of stride {stride}"
        )
    return tuple([have // step if layer.transposed else have * step for have, step in axes])
