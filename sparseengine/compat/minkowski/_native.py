"""Passes tensors and weights between this layer and the native API."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from ... import nn
from ..._compat_api import (
    add_tensor_kind,
    add_tensor_parts,
    checks,
    divided,
    float_weight,
    same_points,
    sites_of,
)
from ...field import TensorField as NativeField
from ...kernel_shape import KernelShape
from ...key import CoordinateKey
from ...tensor import SparseTensor as NativeTensor
from .._shared import detached_copy
from ._convolution import MinkowskiChannelwiseConvolution, MinkowskiConvolutionBase
from ._enums import RegionType, SparseTensorQuantizationMode
from ._manager import CoordinateManager, planned_manager
from ._points import Points
from ._tensor_base import Tensor, check_rows
from ._tensors import SparseTensor, TensorField, field_on, sparse_on
from .MinkowskiKernelGenerator import region_shape


def to_native(x: Tensor) -> Any:
    """Convert a MinkowskiEngine tensor to a native one, without a copy.

    Args:
        x: An `ME.SparseTensor` or an `ME.TensorField`, with features [rows, C]. The coordinates of
            a sparse tensor must be multiples of its `tensor_stride`.

    Returns:
        The native `SparseTensor` or `TensorField` with the same features, sites and cached maps.

    >>> from sparseengine.compat import minkowski as ME
    >>> x = ME.SparseTensor(torch.ones(1, 2), torch.tensor([[0, 4]]))
    >>> to_native(x).features is x.F
    True
    """
    rows, features = check_rows(x, "to_native")._key._sites, x._rows()
    if isinstance(rows, Points):
        return rows.field.with_features(features)
    if rows.stride != x._key._stride and any(x._key._stride):
        raise ValueError(f"the coordinates are not multiples of tensor_stride {x.tensor_stride}")
    return NativeTensor(features, rows)


def from_native(x: NativeTensor | NativeField, like: Tensor | None = None) -> Any:
    """Convert a native tensor to a MinkowskiEngine one, without a copy.

    Args:
        x: A native `SparseTensor` or `TensorField`, with features [rows, C].
        like: A MinkowskiEngine tensor with as many axes, whose coordinate manager the result joins.
            By default it gets a new one.

    Returns:
        An `ME.SparseTensor` or an `ME.TensorField` with the same features. With or without `like`,
        a transposed layer can return to the finer sites that `x` came from.
    """
    if not isinstance(x, NativeTensor | NativeField):
        raise TypeError(
            f"from_native takes a native SparseTensor or TensorField, got {checks.describe(x)}"
        )
    if like is not None:
        manager = check_rows(like, "like=")._manager
    elif isinstance(x, NativeField) or sites_of(x.key).is_live:
        manager = CoordinateManager(x.ndim)
    else:
        manager = planned_manager(x.ndim)
    if x.ndim != manager.D:
        raise ValueError(f"got a {x.ndim}D tensor, like a {manager.D}D one")
    if isinstance(x, NativeField):
        known = None if like is None else like._key._sites
        if like is not None and isinstance(known, Points) and same_points(known.field, x):
            return like._like(x.features)
        points = Points(x.with_features(x.features.detach().new_empty(len(x), 0)))
        key = manager._register_points((1,) * x.ndim, points)
        return field_on(key, manager, x.features, SparseTensorQuantizationMode.UNWEIGHTED_AVERAGE)
    if like is not None and like._key._sites == x.key:
        return like._like(x.features)
    for key in manager._keys_at(x.stride):
        if key._sites == x.key:
            return sparse_on(key, manager, x.features)
    key, finer = manager._register(x.stride, x.key), x.key
    while max(finer.stride) > 1 and (finer := finer.parent) is not None:  # type: ignore[assignment]
        key._family.sets.setdefault(finer.stride, finer)
    return sparse_on(key, manager, x.features)


def _is_floor_of(sites: CoordinateKey, finest: CoordinateKey) -> bool:
    while sites != finest:
        if (parent := sites.parent) is None:
            return False
        step = divided(sites.stride, parent.stride)
        if sites != parent.manager.stride(parent, step):
            return False
        sites = parent
    return True


def _plan_input(x: SparseTensor) -> NativeTensor:
    """A planned model starts from a new manager, so `x` must not depend on what its own holds."""
    sets = [sites for stride, sites in x._key._family.sets.items() if any(stride)]
    if x._key._name or not all(_is_floor_of(sites, x._key._sites) for sites in sets):
        raise ValueError(
            "a MapPlan takes the first tensor of a coordinate manager that holds no other sites "
            "than those of strided layers; make one with "
            "SparseTensor(x.F, x.C, x.tensor_stride), outside the mode that shares a manager"
        )
    return to_native(x)


def _planned_input(x: NativeTensor) -> SparseTensor:
    manager = planned_manager(x.ndim)
    return sparse_on(manager._register(x.stride, x.key), manager, x.features)


add_tensor_kind("MinkowskiEngine", SparseTensor, _plan_input, _planned_input)


def _exported_input(x: Tensor, features: torch.Tensor, coordinates: torch.Tensor) -> Tensor:
    kind = SparseTensor if isinstance(x, SparseTensor) else TensorField
    manager = CoordinateManager(x.D)  # Never the shared one.
    return kind(features, coordinates, x.tensor_stride, None, manager, x.quantization_mode)


add_tensor_parts(Tensor, "coordinates", _exported_input)


def _offsets(layer: Any) -> np.ndarray:
    return region_shape(*layer.kernel_generator._region()).offsets.numpy()


def _check_layer(layer: object) -> Any:
    if not isinstance(layer, MinkowskiConvolutionBase | MinkowskiChannelwiseConvolution):
        raise TypeError(f"expected a Minkowski convolution layer, got {checks.describe(layer)}")
    return layer


def _native_order(layer: Any) -> np.ndarray:
    """The layer's offsets by rising coordinate, last axis fastest."""
    return np.lexsort(_offsets(layer).T[::-1])


def native_weight(layer: torch.nn.Module) -> torch.Tensor:
    """Convert a convolution's `kernel` to the native layout.

    Args:
        layer: A MinkowskiEngine convolution: plain, transposed or channelwise.

    Returns:
        [volume, in / groups, out] in the dtype of `kernel`, with the last axis of the kernel
        fastest.

    >>> from sparseengine.compat import minkowski as ME
    >>> native_weight(ME.MinkowskiConvolution(4, 8, 1, dimension=3)).shape
    torch.Size([1, 4, 8])
    """
    source = _check_layer(layer)
    kernel, volume = float_weight(source.kernel), source.kernel_generator.kernel_volume
    return kernel.reshape(volume, -1, source.out_channels)[_native_order(source).tolist()]


def native_layer(layer: torch.nn.Module) -> torch.nn.Module:
    """Convert a MinkowskiEngine convolution to a native layer.

    Args:
        layer: A plain, transposed or channelwise convolution. A plain one with `expand_coordinates`
            must have a symmetric kernel.

    Returns:
        An `nn.Conv` or `nn.ConvTranspose` that computes the same, with copies of the parameters on
        the same device and in the same dtype.
    """
    source = _check_layer(layer)
    kernel, transposed = source.kernel_generator, getattr(source, "is_transpose", False)
    offsets = _offsets(source)[_native_order(source)]
    expands = kernel.expand_coordinates and not getattr(source, "use_mm", False)
    if expands and not transposed and set(map(tuple, offsets)) != set(map(tuple, -offsets)):
        raise ValueError(
            "with expand_coordinates and a kernel that is not symmetric, no native rule makes the "
            "same sites; use native_weight, and give the layer CoordinateManager.expand's sites"
        )
    # A native kernel as wide as its stride is not centred.
    sizes = zip(kernel.kernel_size, kernel.kernel_stride, strict=True)
    is_cube = kernel.region_type == RegionType.HYPER_CUBE and not any(
        size == stride and size > 1 and size % 2 for size, stride in sizes
    )
    weight = native_weight(source)
    native = (nn.ConvTranspose if transposed else nn.Conv)(
        source.in_channels,
        source.out_channels,
        tuple(kernel.kernel_size) if is_cube else KernelShape(offsets),
        tuple(kernel.kernel_stride),
        dilation=tuple(kernel.kernel_dilation),
        groups=source.in_channels // weight.shape[1],
        bias=source.bias is not None,
        sites="generative" if expands else None,
        device=weight.device,
        dtype=weight.dtype,
    )
    return detached_copy(native, weight, source.bias)
