"""Recognises the operands. Their classes stand above this package, which they call."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeVar

import torch

from .._arguments import describe, matrix, row_features
from ..kernel_map import KernelMap
from ..key import CoordinateKey

if TYPE_CHECKING:
    from ..field import TensorField
    from ..tensor import SparseTensor

# Anything with one feature vector per row: a SparseTensor, a TensorField or a plain [N, C] tensor.
Rows = TypeVar("Rows", "SparseTensor", "TensorField", torch.Tensor)
Batched = TypeVar("Batched", "SparseTensor", "TensorField")


def is_sparse(x: object) -> bool:
    return isinstance(getattr(x, "_key", None), CoordinateKey)


def is_field(x: object) -> bool:
    return hasattr(x, "voxelize")


def _named(x: object) -> str:
    """Other libraries have classes of the same names."""
    name = describe(x)
    is_namesake = name in ("SparseTensor", "TensorField") and not (is_sparse(x) or is_field(x))
    return f"the {name} of {type(x).__module__}" if is_namesake else name


def check_sparse(x: object, operation: str) -> None:
    if not is_sparse(x):
        hint = "; call its voxelize() first" if is_field(x) else ""
        raise TypeError(f"{operation} takes a SparseTensor, got {_named(x)}{hint}")


def check_field(x: object, operation: str) -> None:
    if not is_field(x):
        raise TypeError(f"{operation} takes a TensorField, got {_named(x)}")


def check_batched(x: object, operation: str) -> None:
    if not is_sparse(x) and not is_field(x):
        raise TypeError(f"{operation} takes a SparseTensor or a TensorField, got {_named(x)}")


def features_of(x: Any) -> torch.Tensor:
    return x.features if hasattr(x, "with_features") else matrix(x, "the input")


def like(x: Any, features: torch.Tensor) -> Any:
    return x.with_features(features) if hasattr(x, "with_features") else features


def map_input(features: torch.Tensor, kernel_map: KernelMap) -> torch.Tensor:
    """Features checked against the input side of a kernel map."""
    if not isinstance(kernel_map, KernelMap):
        raise TypeError(f"kernel_map must be a KernelMap, got {describe(kernel_map)}")
    return row_features(
        features, kernel_map.input_rows, kernel_map.device, "inputs of the kernel map"
    )
