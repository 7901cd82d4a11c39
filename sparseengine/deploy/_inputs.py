"""The classes of sparse tensor that a planned or exported model may take and return."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from .._arguments import int32_coordinates
from .._coords.live import insert
from ..field import TensorField
from ..functional._operands import check_sparse
from ..key import key_of
from ..manager import CoordinateManager
from ..tensor import SparseTensor


class TensorKind(NamedTuple):
    cls: type  # Has `features`.
    to_native: Callable[[Any], SparseTensor]
    from_native: Callable[[SparseTensor], Any]  # Gets planned sites, and must be traceable.


# By the name that a stored plan has. Each compatibility layer adds its own.
TENSOR_KINDS = {"native": TensorKind(SparseTensor, lambda x: x, lambda x: x)}


def add_tensor_kind(name: str, cls: type, *conversions: Callable[[Any], Any]) -> None:
    TENSOR_KINDS[name] = TensorKind(cls, *conversions)


class Parts(NamedTuple):
    """The tensors that stand for one of a class in an ONNX file."""

    attributes: dict[str, str]  # By the names that they have there.
    join: Callable[..., Any]  # From an example, which gives all else, and those tensors.

    def split(self, x: Any) -> dict[str, Tensor]:
        return {name: getattr(x, attribute) for name, attribute in self.attributes.items()}


def _sparse_like(x: SparseTensor, features: Tensor, coordinates: Tensor) -> SparseTensor:
    grid = x._sites.live().grid._replace(batch_size=-1)
    if grid.origin_count:
        raise ValueError(
            "the example has an origin for each batch item, which the file cannot take; pass a "
            "single scan, and the file will still take batches"
        )
    sites = insert(CoordinateManager(), int32_coordinates(coordinates), grid, distinct=True).sites
    return SparseTensor(features, key_of(sites))


# Each compatibility layer adds its own.
TENSOR_PARTS: dict[type, Parts] = {
    SparseTensor: Parts({"features": "features", "coordinates": "coordinates"}, _sparse_like),
    TensorField: Parts(
        {"features": "features", "points": "points", "batch": "batch"},
        lambda _, *tensors: TensorField(*tensors),
    ),
}


def add_tensor_parts(cls: type, coordinates: str, join: Callable[..., Any]) -> None:
    """For a class with `features`, and coordinates under the given name."""
    TENSOR_PARTS[cls] = Parts({"features": "features", "coordinates": coordinates}, join)


def as_native(x: object, operation: str) -> tuple[str, SparseTensor]:
    """The name of its kind, and the native tensor on the same sites."""
    name = next((name for name, kind in TENSOR_KINDS.items() if isinstance(x, kind.cls)), "native")
    native = TENSOR_KINDS[name].to_native(x)
    check_sparse(native, operation)
    return name, native


def plain(value: Any) -> Any:
    """With each sparse tensor replaced by its features."""
    if any([isinstance(value, kind.cls) for kind in TENSOR_KINDS.values()]):
        return value.features
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, (tuple, list)):
        items = [plain(item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value
