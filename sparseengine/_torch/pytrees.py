"""Shows torch's wrappers, such as DDP and export, the tensors inside our objects."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch.fx._pytree import register_pytree_flatten_spec
from torch.utils import _pytree as pytree
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map

_T = TypeVar("_T")


def register_features(
    cls: type[_T], context: Callable[[_T], Any], rebuild: Callable[[Any, Any], _T]
) -> None:
    """For a class whose one leaf is `features`; `rebuild(features, context)` makes another.

    A tree may hold anything in a tensor's place.
    """
    name = pytree.GetAttrKey("features")
    pytree.register_pytree_node(
        cls,
        lambda x: ([x.features], context(x)),
        lambda leaves, rest: rebuild(next(iter(leaves)), rest),
        flatten_with_keys_fn=lambda x: ([(name, x.features)], context(x)),
    )


def register_tensors(
    cls: type[_T], tensors: Callable[[_T], Sequence[Any]], rebuild: Callable[[Iterable[Any]], _T]
) -> None:
    """For a class that is nothing but tensors, and so can be an input of an exported program."""
    pytree.register_pytree_node(
        cls,
        lambda x: (list(tensors(x)), None),
        lambda leaves, _: rebuild(leaves),
        serialized_type_name=f"sparseengine.{cls.__name__}",
        flatten_with_keys_fn=lambda x: (
            [(pytree.SequenceKey(place), leaf) for place, leaf in enumerate(tensors(x))],
            None,
        ),
    )
    # Older releases flatten a program's inputs by a registry of their own.
    register_pytree_flatten_spec(cls, lambda x, _: list(tensors(x)))
    torch.serialization.add_safe_globals([cls])  # torch.export stores the example inputs.
