"""The helpers that spconv's tests import, as do the tests of layers built on it."""

from __future__ import annotations

import itertools
import math
import unittest
from collections.abc import Sequence
from typing import Any

import numpy as np

__all__ = ["TestCase", "generate_sparse_data", "params_grid"]


class TestCase(unittest.TestCase):
    """Compares arrays, which must have the same shape."""

    def assertAllEqual(self, a: Any, b: Any) -> None:
        self.assertEqual(np.shape(a), np.shape(b))
        np.testing.assert_array_equal(a, b)

    def assertAllClose(
        self, a: Any, b: Any, rtol: float = 1e-6, atol: float = 1e-6, msg: str = ""
    ) -> None:
        """Also takes two dicts of arrays."""
        if isinstance(a, dict) or isinstance(b, dict):
            self.assertCountEqual(a, b, msg)
            for name in a:
                self.assertAllClose(a[name], b[name], rtol, atol, f"{name}: {msg}")
        else:
            self.assertEqual(np.shape(a), np.shape(b), msg)
            np.testing.assert_allclose(a, b, rtol, atol, err_msg=msg)


def params_grid(*params: Sequence[Any]) -> list[list[Any]]:
    """Every choice of one value from each list."""
    return [list(choice) for choice in itertools.product(*params)]


def generate_sparse_data(
    shape: Sequence[int],
    num_points: Sequence[int],
    num_channels: int,
    integer: bool = False,
    data_range: Sequence[Any] = (-1, 1),
    with_dense: bool = True,
    dtype: Any = np.float32,
    shape_scale: int = 1,
) -> dict[str, np.ndarray]:
    """Distinct random sites at multiples of `shape_scale`, from NumPy's global generator.

    Gives "features" [N, C], int32 "indices" [N, D + 1] with the batch index last, and with
    `with_dense` "features_dense" [B, C, *shape]. `num_points` has each batch item's rows.
    """
    coarse = [size // shape_scale for size in shape]
    cells = [np.random.choice(math.prod(coarse), count, replace=False) for count in num_points]
    axes = [axis * shape_scale for axis in np.unravel_index(np.concatenate(cells), coarse)]
    batch = np.repeat(np.arange(len(num_points)), num_points)
    draw: Any = np.random.randint if integer else np.random.uniform
    features = draw(*data_range, (len(batch), num_channels)).astype(dtype)
    data = {"features": features, "indices": np.stack([*axes, batch], 1).astype(np.int32)}
    if with_dense:
        data["features_dense"] = np.zeros((len(num_points), num_channels, *shape), dtype)
        np.moveaxis(data["features_dense"], 1, -1)[(batch, *axes)] = features
    return data
