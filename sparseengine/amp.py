"""Mixed precision for operations that need float32."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from ._torch.pytrees import tree_leaves, tree_map

__all__ = ["float_function"]

_P = ParamSpec("_P")
_R = TypeVar("_R")


def _widened(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.float() if value.dtype in (torch.float16, torch.bfloat16) else value
    if hasattr(value, "with_features"):
        return value.with_features(_widened(value.features))
    return value


def _autocast_device_types(arguments: object) -> list[str]:
    kinds = ["cpu", "cuda"]
    for leaf in tree_leaves(arguments):
        device = getattr(leaf, "device", None)
        kind = device.type if isinstance(device, torch.device) else "cpu"
        if kind not in kinds and torch.amp.is_autocast_available(kind):
            kinds.append(kind)
    return [kind for kind in kinds if torch.is_autocast_enabled(kind)]


def _without_autocast(kinds: list[str], function: Callable[..., _R], args: Any, kwargs: Any) -> _R:
    """Nests plain `with` statements, because torch.compile cannot trace an ExitStack of these."""
    if not kinds:
        return function(*args, **kwargs)
    with torch.autocast(kinds[0], enabled=False):
        return _without_autocast(kinds[1:], function, args, kwargs)


def float_function(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Wrap a function so that it runs in float32 when autocast is on.

    Args:
        function: Any function, or the `apply` of a `torch.autograd.Function`.

    Returns:
        A function with the same signature. Under autocast, it casts the float16 and bfloat16
        tensors, sparse tensors and fields among its arguments (also inside lists, tuples and dicts)
        to float32, and turns autocast off during the call. Gradients return in each argument's own
        dtype. Integer and float64 tensors pass unchanged, and so does everything when autocast is
        off.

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
        return _without_autocast(kinds, function, wide_args, wide_kwargs)

    return in_float32
