"""Neighbour searches and connected components beside scipy's, on the same number of threads."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy.sparse import coo_matrix, csgraph
from scipy.spatial import cKDTree

import sparseengine as se
from sparseengine import functional

from .timing import print_comparison, print_header

NEIGHBOURS = 16
RADIUS = 4.0  # In voxels.
_Form = Callable[[], Any]


def forms(sites: torch.Tensor) -> dict[str, tuple[_Form, _Form]]:
    """Each operation here and in scipy. Trees are built in the call, and the kernel map before."""
    rows, threads = len(sites), torch.get_num_threads()
    # A point somewhere in each voxel: on the grid itself, most distances would be ties.
    points = sites[:, 1:].numpy() + np.random.default_rng(0).random((rows, 3))
    features = torch.empty(rows, 0)
    x = se.SparseTensor(features, sites)
    kernel_map = x.manager.kernel_map(x.key, x.key, 3)

    def field() -> se.TensorField:
        return se.TensorField(features, torch.from_numpy(points))

    def matrix(inputs: np.ndarray, outputs: np.ndarray) -> coo_matrix:
        return coo_matrix((np.ones(len(inputs)), (inputs, outputs)), (rows, rows))

    def components(graph: Any) -> np.ndarray:
        return csgraph.connected_components(graph, directed=False)[1]

    def close_pairs() -> np.ndarray:
        return cKDTree(points).query_pairs(RADIUS, output_type="ndarray")

    adjacency = matrix(*(side.numpy() for side in kernel_map.pairs()[:2])).tocsr()
    return {
        f"{NEIGHBOURS} nearest neighbours": (
            lambda: functional.knn(field(), NEIGHBOURS),
            lambda: cKDTree(points).query(points, NEIGHBOURS, workers=threads)[1],
        ),
        "components of a 3^3 map": (
            lambda: functional.connected_components(kernel_map),
            lambda: components(adjacency),
        ),
        f"components within {RADIUS:g} voxels": (
            lambda: functional.connected_components(field(), RADIUS),
            lambda: components(matrix(*close_pairs().T)),
        ),
    }


def as_array(result: se.KernelMap | torch.Tensor) -> np.ndarray:
    """One of our results in the form of scipy's."""
    return (result.table() if isinstance(result, se.KernelMap) else result).numpy()


def report(sites: torch.Tensor) -> None:
    widths = print_header(["One point per voxel", "sparseengine ms", "scipy ms", "ratio"], 28)
    for name, (ours, theirs) in forms(sites).items():
        np.testing.assert_array_equal(as_array(ours()), theirs())
        print_comparison(name, (ours, theirs), widths, budget=0.2, rounds=3)
