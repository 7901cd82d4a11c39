"""Chooses a layer's output sites: by its rule, or as the caller gives them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Union

import numpy as np
import torch

from .._arguments import describe, int32_coordinates
from .._coords.geometry import Geometry, output_stride
from .._coords.grid import Cells, check_same_space
from .._coords.live import LiveSites, insert
from .._coords.sites import Sites
from .._recording import item_count
from ..key import CoordinateKey

if TYPE_CHECKING:
    from ..tensor import SparseTensor

GivenSites = Union["SparseTensor", CoordinateKey, torch.Tensor]
RuleOrSites = Union[str, "SparseTensor", CoordinateKey, torch.Tensor, None]


def output_sites(source: Sites, layer: Geometry, given: RuleOrSites) -> Sites:
    if given is None or isinstance(given, str):
        return source.output(layer)
    stride = output_stride(source.stride, layer)
    if isinstance(given, (torch.Tensor, np.ndarray)):
        return _at_coordinates(source.live(), given, stride)
    key = getattr(given, "key", given)
    if not isinstance(key, CoordinateKey):
        raise TypeError(
            f"sites must be a SparseTensor, a key or coordinates, got {describe(given)}"
        )
    if source.is_live:
        check_same_space(source.live().grid, key._sites.live().grid)
    if key.stride != stride:
        raise ValueError(
            f"the given sites have stride {key.stride}, "
            f"but this layer takes stride {source.stride} to {stride}"
        )
    return key._sites


def _at_coordinates(source: LiveSites, coordinates: object, stride: Cells) -> LiveSites:
    rows = int32_coordinates(coordinates)
    if rows.shape[1] != 1 + len(stride):
        raise ValueError(f"got {rows.shape[1] - 1}D sites for a {len(stride)}D input")
    items = torch.sym_max(source.batch_size, item_count(rows[:, 0]))
    grid = source.grid._replace(stride=stride, batch_size=items, bounds=None)
    sites, first, _ = insert(source.manager, rows, grid, False, source, distinct=True)
    if first is not None:
        raise ValueError(f"the {len(rows)} given sites hold only {sites.rows} distinct ones")
    return sites
