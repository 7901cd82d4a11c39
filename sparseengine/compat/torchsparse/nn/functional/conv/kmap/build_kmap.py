"""A layer's map, without the layer."""

from __future__ import annotations

from typing import Any

import torch

from ....._maps import Joint
from ....._sites import Sites
from ....._windows import Window, window_of

__all__ = ["build_kernel_map"]


def _generative_joint(coords: torch.Tensor, window: Window) -> Joint:
    """Each output reads the inputs, spread out by the stride, as a layer of stride 1 would."""
    target = Sites.given(window.coords_above(coords, window.output_range()), False)
    source = Sites.given(coords * torch.tensor((1, *window.stride), device=coords.device), False)
    return Joint(source, window._replace(on_the_fly=False), target)


def build_kernel_map(
    _coords: torch.Tensor,
    input_node_num: int,
    kernel_size: Any = 2,
    stride: Any = 2,
    padding: Any = 0,
    hashmap_keys: Any = None,
    hashmap_vals: Any = None,
    spatial_range: Any = None,
    mode: str = "hashmap",
    dataflow: Any = None,
    downsample_mode: str = "spconv",
    training: bool = False,
    ifsort: bool = False,
    generative: bool = False,
    split_mask_num: int = 1,
    split_mask_num_bwd: int = 1,
) -> Joint:
    """Has the keys "out_in_map", "coords", "sizes", "spatial_range", "nbmaps" and "nbsizes"."""
    window = window_of(kernel_size, stride, padding, spatial_range, mode, downsample_mode)
    if generative:
        return _generative_joint(_coords, window)
    return Joint(Sites.given(_coords, False), window)
