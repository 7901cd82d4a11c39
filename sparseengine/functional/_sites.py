"""Chooses a layer's output sites, and the map that reaches them."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any, NamedTuple, Union, cast

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling

from .._arguments import Ints, choice, describe, int32_coordinates, per_axis
from .._backends.maps import OffsetMap, RowMap
from .._frame import Bounds, Cells, check_same_space, covering
from ..kernel_shape import KernelShape, KernelSize, kernel_size_for
from ..key import CoordinateKey
from ..manager import scaled

if TYPE_CHECKING:
    from .._traced.pairs import Pairs
    from ..tensor import SparseTensor

GivenSites = Union["SparseTensor", CoordinateKey, torch.Tensor]
Sites = Union[str, "SparseTensor", CoordinateKey, torch.Tensor, None]

_RULES = {
    False: ("same", "strided", "window", "generative"),
    True: ("same", "parent", "window", "generative"),
}


class Geometry(NamedTuple):
    """All that decides a layer's output sites and kernel map."""

    shape: KernelShape  # Dilation and padding are already in its offsets.
    stride: Cells
    rule: str
    transposed: bool
    slack: Cells  # Of a window: twice the padding, less the kernel's reach and the output padding.
    tiles: bool  # Whether the kernel covers exactly one coarse cell.
    arguments: tuple[Any, ...] = ()  # Of `_geometry`, by which a MapPlan knows the layer.


@functools.lru_cache(1024)
def _geometry(
    size: Cells | KernelShape,
    stride: Cells,
    padding: Cells,
    output_padding: Cells,
    dilation: Cells,
    rule: str,
    transposed: bool,
) -> Geometry:
    arguments = size, stride, padding, output_padding, dilation, rule, transposed
    if rule != "window" and any(padding + output_padding):
        raise ValueError(
            f"padding applies only to sites='window', got padding {padding}"
            + f" and output_padding {output_padding}" * transposed
            + f" with sites={rule!r}; the other rules centre odd kernels by themselves"
        )
    if rule == "same" and max(stride) > 1:
        raise ValueError(f"sites='same' needs stride 1, got stride {stride}")
    offsets = (size if isinstance(size, KernelShape) else KernelShape.cube(size))._array
    if rule == "window":
        offsets = offsets - offsets.min(0)
    elif not isinstance(size, KernelShape):
        # A centred kernel as wide as its stride would miss part of its own cell.
        offsets = offsets - offsets.min(0) * np.equal(size, stride)
    offsets = offsets * dilation - padding
    low, high = offsets.min(0), offsets.max(0)
    slack = 2 * np.array(padding) - (high - low) - output_padding
    tiles = len(offsets) == math.prod(stride) and not low.any() and tuple(high + 1) == stride
    return Geometry(
        KernelShape(offsets), stride, rule, transposed, tuple(slack.tolist()), tiles, arguments
    )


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
    """`sites` names a rule; None and given sites take the default one."""
    rule = "parent" if transposed else "strided"
    if isinstance(sites, str):
        rule = choice(sites, "sites", _RULES[transposed])
    arguments = (
        kernel_size_for(kernel_size, ndim),
        per_axis(stride, ndim, "stride"),
        per_axis(padding, ndim, "padding", 0),
        per_axis(output_padding, ndim, "output_padding", 0),
        per_axis(dilation, ndim, "dilation"),
        rule,
        transposed,
    )
    if is_dynamo_compiling():
        # Only a MapPlan's keys get this far, and they need no offsets.
        return Geometry(
            cast(KernelShape, None), arguments[1], rule, transposed, (), False, arguments
        )
    return _geometry(*arguments)


def _output_stride(key: CoordinateKey, layer: Geometry) -> Cells:
    if not layer.transposed:
        return scaled(key.stride, layer.stride)
    if any(have % step for have, step in zip(key.stride, layer.stride, strict=True)):
        raise ValueError(
            f"a transposed layer of stride {layer.stride} cannot refine a tensor of stride "
            f"{key.stride}; "
            "coordinates are in units of the finest grid, so give the input a larger stride"
        )
    return tuple([have // step for have, step in zip(key.stride, layer.stride, strict=True)])


def _window_bounds(key: CoordinateKey, layer: Geometry, stride: Cells) -> Bounds | None:
    """The extent of the dense layer's output."""
    if key.bounds is None:
        return None
    lower, upper = [], []
    for low, high, old, new, slack in zip(
        *key.bounds, key.stride, stride, layer.slack, strict=True
    ):
        if layer.transposed:
            last = high - old - slack * new
        else:
            low, last = -(-low // new) * new, (high - old + slack * old) // new * new
        lower.append(low)
        upper.append(max(low, last + new))
    return tuple(lower), tuple(upper)


def _ancestor(key: CoordinateKey, stride: Cells) -> CoordinateKey:
    ancestor: CoordinateKey | None = key
    while ancestor is not None:
        if not any(want % have for want, have in zip(stride, ancestor.stride, strict=True)):
            return ancestor.manager._floor(ancestor, stride)
        ancestor = ancestor.parent
    raise ValueError(
        f"the input of stride {key.stride} does not come from sites of stride {stride}, so a "
        "transposed layer has none to return to; pass the sites, or use sites='generative'"
    )


def _given(key: CoordinateKey, sites: object, stride: Cells) -> CoordinateKey:
    if isinstance(sites, torch.Tensor | np.ndarray):
        rows = int32_coordinates(sites)
        if rows.shape[1] != 1 + key.ndim:
            raise ValueError(f"got {rows.shape[1] - 1}D sites for a {key.ndim}D input")
        items = max(key.batch_size, int(rows[:, 0].max()) + 1 if len(rows) else 0)
        frame = key._frame._replace(stride=stride, batch_size=items, bounds=None)
        given, first, _ = key.manager._insert(rows, frame, False, key)
        if first is not None:
            raise ValueError(f"the {len(rows)} given sites hold only {len(given)} distinct ones")
        return given
    found = getattr(sites, "key", sites)
    if not isinstance(found, CoordinateKey):
        raise TypeError(
            f"sites must be a SparseTensor, a key or coordinates, got {describe(sites)}"
        )
    check_same_space(key._frame, found._frame)
    if found.stride != stride:
        raise ValueError(
            f"the given sites have stride {found.stride}, "
            f"but this layer takes stride {key.stride} to {stride}"
        )
    return found


def output_key(key: CoordinateKey, layer: Geometry, sites: Sites) -> CoordinateKey:
    if not key._live:  # A stand-in from sparseengine.deploy answers by itself.
        return cast(Any, key)._output(layer, sites)
    if key.ndim != len(layer.stride):
        raise ValueError(
            f"a {len(layer.stride)}D layer got a {key.ndim}D tensor; pass ndim={key.ndim}"
        )
    stride = _output_stride(key, layer)
    if sites is not None and not isinstance(sites, str):
        return _given(key, sites, stride)
    if layer.rule in ("window", "generative"):
        bounds = (
            _window_bounds(key, layer, stride)
            if layer.rule == "window"
            else covering(key.bounds, stride)
        )
        step = stride if layer.transposed else tuple([-s for s in key.stride])
        return key.manager._expand(key, layer.shape._encode(step), stride, bounds)
    if stride == key.stride:
        return key
    return _ancestor(key, stride) if layer.transposed else key.manager._floor(key, stride)


def offset_map(key: CoordinateKey, output: CoordinateKey, layer: Geometry) -> OffsetMap | Pairs:
    if not key._live:
        return cast(Any, key)._pairs(output, layer)
    if layer.transposed:
        # The reverse of the layer it undoes, whose map is then found in the cache.
        return output.manager._offset_map(output, key, layer.shape, output.stride).reverse()
    return key.manager._offset_map(key, output, layer.shape, key.stride)


def row_map(key: CoordinateKey, output: CoordinateKey, layer: Geometry) -> RowMap:
    """For reductions, which need not know the offset of each pair."""
    if not key._live:
        return cast(Any, key)._row_map(output, layer)
    if not layer.tiles:
        return offset_map(key, output, layer).row_map()
    if layer.transposed:
        return output.manager._cell_map(output, key).reverse()
    return key.manager._cell_map(key, output)
