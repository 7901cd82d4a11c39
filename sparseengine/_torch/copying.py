"""A deep copy of a model that never runs the original.

`copy.deepcopy` shares functions, so a hook, a lambda or a decorated `forward` in the copy would
still refer to the original's layers.
"""

from __future__ import annotations

import copy
import functools
import sys
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode

_T = TypeVar("_T")


class _CopyResults(TorchFunctionMode):
    """torch refuses to copy a tensor that has a history, such as an output that a module kept."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **kwargs or {})


def _parts(value: Any) -> list[Any]:
    """What a function or a plain container refers to; nothing for any other object."""
    kind = type(value)
    if kind is FunctionType:
        return [value.__closure__, value.__defaults__, value.__kwdefaults__]
    if kind is CellType:
        return [] if value == CellType() else [value.cell_contents]
    if kind is MethodType:
        return [value.__func__, value.__self__]
    if kind is functools.partial:
        return [value.func, value.args, value.keywords]
    if kind is dict:
        return list(value.values())
    return list(value) if kind in (list, tuple) else []


def _with_parts(value: Any, parts: list[Any]) -> Any:
    kind = type(value)
    if kind is FunctionType:
        result = FunctionType(value.__code__, value.__globals__, value.__name__, parts[1], parts[0])
        result.__kwdefaults__ = parts[2]
        vars(result).update(vars(value))
        return result
    if kind is functools.partial:
        return functools.partial(parts[0], *parts[1], **parts[2])
    if kind is dict:
        return dict(zip(value, parts, strict=True))
    return kind(parts) if kind in (list, tuple) else kind(*parts)


def whole_copy(model: _T) -> _T:
    """What functions captured is replaced by its copy, if it has one; globals stay as they are."""
    # A model may hold the library that it is written in, which `deepcopy` would refuse.
    imported = {id(m): m for m in list(sys.modules.values()) if issubclass(type(m), ModuleType)}
    memo: dict[int, Any] = dict(imported)
    with _CopyResults():
        result = copy.deepcopy(model, memo)
    copies = [made for key, made in memo.items() if key != id(memo) and key not in imported]
    holders = [made for made in copies if isinstance(made, dict | list)]
    holders += [vars(made) for made in copies if hasattr(made, "__dict__")]
    # By id, with the value itself so that its id stays taken. Holders are mended in place.
    known = {id(holder): (holder, holder) for holder in holders}

    def rebound(value: Any) -> Any:
        if id(value) in memo:
            return memo[id(value)]
        if id(value) not in known:
            known[id(value)] = value, value  # Ends a circle.
            old = _parts(value)
            new = [rebound(part) for part in old]
            if any(a is not b for a, b in zip(old, new, strict=True)):
                known[id(value)] = value, _with_parts(value, new)
        return known[id(value)][1]

    for holder in holders:
        places: Any = holder.items() if isinstance(holder, dict) else enumerate(holder)
        for place, value in list(places):
            if _parts(value) and (mended := rebound(value)) is not value:
                holder[place] = mended
    # `rebound` refers to itself, and would keep both models until a garbage collection.
    memo.clear()
    known.clear()
    return result
