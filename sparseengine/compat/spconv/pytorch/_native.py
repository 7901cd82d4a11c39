"""Passes tensors and weights between this layer and the native API."""

from __future__ import annotations

from typing import Any

import torch

from .... import nn
from ...._compat_api import (
    Cells,
    add_tensor_kind,
    add_tensor_parts,
    checks,
    divided,
    footprint,
    recording,
)
from ....tensor import SparseTensor
from ..._shared import detached_copy
from .._sites import Grid, Sites
from .._windows import geometry_of
from ._layer import WindowLayer
from .conv import SparseConvolution
from .core import SparseConvTensor, _check_sparse


def to_native(x: SparseConvTensor) -> SparseTensor:
    """Convert a spconv tensor to a native one, without a copy.

    Args:
        x: A tensor with features [rows, C] and no repeated `indices`.

    Returns:
        The native tensor with the same features, sites and cached maps. Its stride is that of the
        layers so far, its coordinates are `indices` times that stride, and its bounds hold
        `spatial_shape`.

    >>> x = SparseConvTensor(torch.ones(1, 2), torch.tensor([[0, 1]]).int(), [3], batch_size=1)
    >>> to_native(x).features is x.features
    True
    """
    grid = _check_sparse(x, "to_native")._grid().inside("to_native")
    if grid.inverse is not None:
        raise ValueError(
            f"a native tensor has distinct sites, but {grid.rows} rows lie on {len(grid.key)}; "
            "functional.sparse_add(x) merges them"
        )
    return SparseTensor(x.features, grid.key)


def from_native(
    x: SparseTensor, like: SparseConvTensor | None = None, spatial_shape: Any = None
) -> SparseConvTensor:
    """Convert a native tensor to a spconv one, without a copy of the features.

    Args:
        x: A native sparse tensor with features [rows, C].
        like: A spconv tensor whose `indice_dict` the result takes, so that inverse layers find
            their partners.
        spatial_shape: The number of cells on each axis. Defaults to the upper bounds of `x` divided
            by its stride, and is required if `x` has no bounds.

    Returns:
        A tensor with the same features. Its `indices` are int32 [rows, 1 + D]: the batch index, and
        the coordinates divided by the stride.
    """
    if not isinstance(x, SparseTensor):
        raise TypeError(f"from_native takes a native SparseTensor, got {checks.describe(x)}")
    lower: Cells = ()
    upper = None
    if x.bounds is not None:
        lower, upper = (divided(side, x.stride) for side in x.bounds)
    if spatial_shape is None and upper is None:
        raise ValueError("the tensor has no bounds, so pass spatial_shape")
    grid = Grid(x.key, tuple(upper if spatial_shape is None else spatial_shape))  # type: ignore[arg-type]
    records = None if like is None else _check_sparse(like, "like=").indice_dict
    no_rows = x.features.new_empty(0, 1 + x.ndim, dtype=torch.int32)
    result = SparseConvTensor(x.features, no_rows, grid.shape, x.batch_size, indice_dict=records)
    if grid.shape == upper and not any(lower):
        result._sites = Sites(grid=grid)
    else:
        result.indices = grid.cells()
        result._grid().inside("from_native")
    return result


add_tensor_kind("spconv", SparseConvTensor, to_native, from_native)


def _exported_input(
    x: SparseConvTensor, features: torch.Tensor, indices: torch.Tensor
) -> SparseConvTensor:
    result = SparseConvTensor(
        features, indices, x.spatial_shape, recording.item_count(indices[:, 0])
    )
    to_native(result)  # Refuses what the file will: indices that repeat or lie outside the shape.
    return result


add_tensor_parts(SparseConvTensor, "indices", _exported_input)


def _check_layer(layer: object) -> SparseConvolution:
    if not isinstance(layer, SparseConvolution):
        raise TypeError(f"expected a spconv convolution layer, got {checks.describe(layer)}")
    return layer


def native_weight(layer: torch.nn.Module) -> torch.Tensor:
    """Convert a convolution's `weight` to the native layout.

    Args:
        layer: A spconv convolution: regular, submanifold, transposed or inverse.

    Returns:
        [volume, in, out] in the dtype of `weight`. Where spconv runs a kernel of size 1 as a matrix
        product, it reads the weight's memory as [in, out], and so does this function.

    >>> from sparseengine.compat.spconv import SubMConv3d
    >>> native_weight(SubMConv3d(4, 8, 3)).shape
    torch.Size([27, 4, 8])
    """
    return _check_layer(layer)._native_weight().contiguous()


def native_layer(layer: torch.nn.Module, partner: torch.nn.Module | None = None) -> torch.nn.Module:
    """Convert a spconv convolution to a native layer.

    Args:
        layer: A regular, submanifold, transposed or inverse convolution. A transposed one must not
            be dilated.
        partner: For an inverse layer, the layer that it undoes. If that has stride 1, call the
            native layer with its output sites as a second argument.

    Returns:
        An `nn.Conv` or `nn.ConvTranspose` that computes the same, with copies of the parameters on
        the same device and in the same dtype.
    """
    source, weight = _check_layer(layer), native_weight(layer)
    if source._activation != "None_":
        raise ValueError(
            f"a native layer cannot take act_type={source.act_type}; use native_weight"
        )
    window, undoes = source._window(), source.inverse and not source.conv1x1
    options: dict[str, Any] = {"kernel_size": window.kernel_size, "dilation": window.dilation}
    if undoes:
        if not isinstance(partner, WindowLayer) or partner.kernel_size != source.kernel_size:
            raise ValueError(
                "an inverse layer needs partner=, the layer of its size that it undoes"
            )
        options = {
            "kernel_size": footprint(geometry_of(partner._window())).offsets,
            "stride": partner.stride,
        }
    elif not source.subm and (not source.conv1x1 or any(window.padding + window.output_padding)):
        options |= {"stride": window.stride, "padding": window.padding, "sites": "window"}
        if source.transposed:
            if any(
                k > 1 and d > 1 for k, d in zip(window.kernel_size, window.dilation, strict=True)
            ):
                raise ValueError(
                    "spconv cuts a dilated transposed layer to the shape of an undilated one; "
                    "use native_weight, and crop the output of the native layer"
                )
            options["output_padding"] = window.output_padding
    native = (nn.ConvTranspose if undoes or source.transposed else nn.Conv)(
        source.in_channels,
        source.out_channels,
        bias=source.bias is not None,
        ndim=source.ndim,
        device=weight.device,
        dtype=weight.dtype,
        **options,
    )
    return detached_copy(native, weight, source.bias)
