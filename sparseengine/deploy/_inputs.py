"""The classes of sparse tensor that a planned model may take and return."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from ..functional._operands import check_sparse
from ..tensor import SparseTensor


class TensorKind(NamedTuple):
    cls: type  # Has `features`.
    to_native: Callable[[Any], SparseTensor]
    from_native: Callable[[SparseTensor], Any]  # Gets planned sites, and must be traceable.


# By the name that a stored plan has. Each compatibility layer adds its own.
TENSOR_KINDS = {"native": TensorKind(SparseTensor, lambda x: x, lambda x: x)}


def add_tensor_kind(name: str, cls: type, *conversions: Callable[[Any], Any]) -> None:
    TENSOR_KINDS[name] = TensorKind(cls, *conversions)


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
