"""Mixed precision for operations that need float32."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch.utils._pytree import tree_leaves, tree_map

__all__ = ["float_function"]

_P = ParamSpec("_P")
_R = TypeVar("_R")


def _widened(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.float() if value.dtype in (torch.float16, torch.bfloat16) else value
    if hasattr(value, "with_features"):
        return value.with_features(_widened(value.features))
    return value


def _autocast_device_types(arguments: object) -> set[str]:
    devices = (getattr(leaf, "device", None) for leaf in tree_leaves(arguments))
    kinds = {"cpu", "cuda"} | {d.type for d in devices if isinstance(d, torch.device)}
    return {k for k in kinds if torch.amp.is_autocast_available(k) and torch.is_autocast_enabled(k)}


def float_function(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Run `function`, or a `Function.apply`, in float32 when autocast is on.

    Under autocast, half-precision tensors, sparse tensors and fields among the arguments (also
    inside lists, tuples and dicts) become float32, and autocast is off during the call. Gradients
    return in each argument's own dtype. Integer and float64 tensors pass unchanged, and so does
    everything when autocast is off.

    >>> product = float_function(torch.mm)
    >>> with torch.autocast("cpu"):
    ...     product(torch.ones(2, 2).bfloat16(), torch.ones(2, 2)).dtype
    torch.float32
    """

    @functools.wraps(function)
    def in_float32(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        kinds = _autocast_device_types((args, kwargs))
        if not kinds:
            return function(*args, **kwargs)
        wide_args, wide_kwargs = tree_map(_widened, (args, kwargs))
        with contextlib.ExitStack() as stack:
            for kind in kinds:
                stack.enter_context(torch.autocast(kind, enabled=False))
            return function(*wide_args, **wide_kwargs)

    return in_float32
