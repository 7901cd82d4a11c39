"""What convolution and pooling layers share."""

from __future__ import annotations

import math
import warnings
from typing import Any

import torch

from ...._compat_api import Cells, checks, footprint
from .. import constants
from .._sites import Grid, Sites
from .._windows import IndiceData, Window, geometry_of, window_of
from ..core import ConvAlgo
from .core import SparseConvTensor, _check_sparse
from .modules import SparseModule

_MOST_VOXELS = "max_num_voxels_during_training"


def is_spconv_1() -> bool:
    return constants.SAVED_WEIGHT_LAYOUT == "RSCK"


class WindowLayer(SparseModule):
    transposed = inverse = False

    def _set_window(
        self,
        ndim: int,
        kernel_size: Any,
        stride: Any,
        padding: Any,
        dilation: Any,
        output_padding: Any,
        subm: bool,
    ) -> None:
        self.ndim, self.subm = checks.integer(ndim, "ndim", 1, checks.MAX_AXES), subm
        self.kernel_size = list(checks.per_axis(kernel_size, ndim, "kernel_size"))
        self.stride = list(checks.per_axis(stride, ndim, "stride"))
        self.padding = list(checks.per_axis(padding, ndim, "padding", 0))
        self.dilation = list(checks.per_axis(dilation, ndim, "dilation"))
        self.output_padding = list(checks.per_axis(output_padding, ndim, "output_padding", 0))
        if any(self.output_padding) and not self.transposed:
            raise ValueError("output_padding applies only to a transposed layer")
        footprint(geometry_of(self._window()))

    def _set_options(
        self, indice_key: Any, algo: ConvAlgo | None, record_voxel_count: bool
    ) -> None:
        self.indice_key, self.algo = indice_key, algo or ConvAlgo.Native
        self.record_voxel_count = record_voxel_count
        if record_voxel_count and not (self.subm or self.inverse):
            self.register_buffer(_MOST_VOXELS, torch.zeros(1, dtype=torch.int32))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """spconv's own pooling layers lack these attributes."""
        missing = {"output_padding": [0] * state["ndim"], "record_voxel_count": False}
        super().__setstate__(missing | state)

    def get_max_num_voxels(self) -> torch.Tensor | None:
        """With `record_voxel_count`, the most output rows so far."""
        return self._buffers.get(_MOST_VOXELS)

    def _sizes(self) -> Cells:
        """From the attributes as they are now: programs change these lists in place."""
        return *self.kernel_size, *self.stride, *self.padding, *self.dilation, *self.output_padding

    def _window(self) -> Window:
        return window_of(self._sizes(), self.subm, self.transposed)

    def _submanifold(self, x: SparseConvTensor, grid: Grid) -> tuple[IndiceData, Any]:
        """The record and the kernel map of this layer, if it keeps its sites."""
        sites, sizes = x._sites, self._sizes()
        # In spconv 1, the first layer with a key chose the neighbours for all kernels as large.
        first = x.find_indice_pair(self.indice_key) if is_spconv_1() else None
        if first and first.is_subm and math.prod(first.ksize) <= math.prod(self.kernel_size):
            sizes = sum(first._window[:5], ())
        known = sites.submanifold_maps.get(sizes)
        if known is not None:
            return IndiceData(sites, grid, known[0]), known[1]
        joint = IndiceData(sites, grid, window_of(sizes, True, False))
        offsets = joint._offsets()
        sites.submanifold_maps[sizes] = joint._window, offsets
        return joint, offsets

    def _input_grid(self, x: SparseConvTensor) -> Grid:
        grid = (x if isinstance(x, SparseConvTensor) else _check_sparse(x, self))._grid()
        if len(grid.shape) != self.ndim:
            raise ValueError(
                f"{type(self).__name__} is {self.ndim}D, got a {len(grid.shape)}D tensor"
            )
        return grid

    def _output(
        self, x: SparseConvTensor, features: torch.Tensor, joint: IndiceData
    ) -> SparseConvTensor:
        y, name = x._with_features(features), self.indice_key
        # In spconv 1, the branches of a network see each other's records.
        is_shared = self.subm and is_spconv_1()
        records = y.indice_dict = x.indice_dict if is_shared else dict(x.indice_dict)
        earlier = records.get(name) if self.subm else None
        # A submanifold layer leaves a strided layer's record alone: an inverse layer may need it.
        if name is not None and (earlier is None or earlier._window.subm):
            records[name] = joint
            if earlier is not None and earlier._window != joint._window:
                self._warn_of_other_kernel(earlier)
        if not self.subm:
            y._sites, y.spatial_shape = Sites(grid=joint._target), list(joint._target.shape)
        if self.record_voxel_count and (most := self.get_max_num_voxels()) is not None:
            most.clamp_(min=features.shape[0])
        return y

    def _warn_of_other_kernel(self, earlier: IndiceData) -> None:
        if (earlier.ksize, earlier.dilation) != (list(self.kernel_size), list(self.dilation)):
            warnings.warn(
                "submanifold layers with different kernels share an indice_key. Each gets its own "
                "neighbours here; spconv 1 gave them all the first one's. For weights trained with "
                "it, keep SAVED_WEIGHT_LAYOUT at 'RSCK'",
                stacklevel=1,
            )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if (most := self.get_max_num_voxels()) is not None:
            state_dict.setdefault(prefix + _MOST_VOXELS, torch.zeros_like(most))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def extra_repr(self) -> str:
        names = "kernel_size", "stride", "padding", "dilation", "indice_key"
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
