"""Shows torch's wrappers, such as DDP and export, the tensors inside our objects."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch.fx._pytree import register_pytree_flatten_spec
from torch.utils import _pytree as pytree

from ._traced.pairs import Pairs
from .field import TensorField
from .kernel_map import KernelMap
from .key import CoordinateKey
from .tensor import SparseTensor

# A tree may hold anything in a tensor's place, so only tensors are checked.


def _sparse(leaves: Iterable[Any], key: CoordinateKey) -> SparseTensor:
    (features,) = leaves
    if isinstance(features, torch.Tensor):
        return SparseTensor(features, key.to(features.device))
    return SparseTensor._on(key, features)


def _field(leaves: Iterable[Any], original: TensorField) -> TensorField:
    (features,) = leaves
    if isinstance(features, torch.Tensor):
        return original.to(features.device).with_features(features)
    result = original.detach()
    result._features = features
    return result


def _register(cls: type, context: Any, rebuild: Any) -> None:
    name = pytree.GetAttrKey("features")
    pytree.register_pytree_node(
        cls,
        lambda x: ([x.features], context(x)),
        rebuild,
        flatten_with_keys_fn=lambda x: ([(name, x.features)], context(x)),
    )


_register(SparseTensor, lambda x: x.key, _sparse)
_register(TensorField, lambda x: x, _field)
pytree.register_pytree_node(
    KernelMap,
    lambda kernel_map: (list(kernel_map._pairs.tensors()), None),
    lambda leaves, _: KernelMap._of(Pairs(*leaves)),
    serialized_type_name="sparseengine.KernelMap",
    flatten_with_keys_fn=lambda kernel_map: (
        [
            (pytree.SequenceKey(place), leaf)
            for place, leaf in enumerate(kernel_map._pairs.tensors())
        ],
        None,
    ),
)
# Older releases flatten a program's inputs by a registry of their own.
register_pytree_flatten_spec(KernelMap, lambda kernel_map, _: list(kernel_map._pairs.tensors()))
# torch.export stores a program's example inputs. A loaded map is checked before it is used.
torch.serialization.add_safe_globals([KernelMap])
