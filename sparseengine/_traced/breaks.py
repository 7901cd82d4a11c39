"""Keeps `torch.compile` out of the work on coordinates, which differs for every scan.

Tracing it would guard on row counts and native objects, and so compile again for each scan.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.utils._pytree import tree_leaves

from .library import is_fake

_Function = TypeVar("_Function", bound=Callable[..., Any])


def is_traced(tensor: Tensor) -> bool:
    """Whether this is a tracer's stand-in. `is_compiling` alone also holds in other threads."""
    return is_dynamo_compiling() or (type(tensor) is not Tensor and is_compiling())


# Unlike torch.compiler.disable, this imports the compiler only when it is first called.
@torch._disable_dynamo
def between_graphs(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _any_live(values: Iterable[Any]) -> bool:
    """Whether any value has sites or points that no `MapPlan` stands behind."""
    for value in values:
        if isinstance(value, (list, tuple)):
            if _any_live(value):
                return True
        elif hasattr(type(value), "_live") and value._live:
            return True
    return False


def _refuse_export(function: Callable[..., Any], arguments: object) -> None:
    if any(isinstance(leaf, Tensor) and is_fake(leaf) for leaf in tree_leaves(arguments)):
        raise RuntimeError(
            f"{function.__qualname__} works on coordinates, which torch.export cannot trace; "
            "build the maps beforehand with sparseengine.deploy.MapPlan"
        )


def _guarded(function: _Function, always: bool) -> _Function:
    def run(*args: Any, **kwargs: Any) -> Any:
        # Spelt out: the compiler passes over a frame that does not name torch, into `function`.
        if torch.compiler.is_compiling() and (
            always or _any_live(args) or _any_live(list(kwargs.values()))
        ):
            if is_dynamo_compiling():
                return between_graphs(function, args, kwargs)
            _refuse_export(function, (args, kwargs))
        return function(*args, **kwargs)

    # The compiler limits its cache per code object, so each function needs its own.
    run.__code__ = run.__code__.replace(co_name=function.__name__)
    return cast(_Function, functools.wraps(function)(run))


def untraced(function: _Function) -> _Function:
    """Under `torch.compile`, the function runs as it is, between two graphs."""
    return _guarded(function, True)


def untraced_if_live(function: _Function) -> _Function:
    """As `untraced`, except on plain tensors and on the sites of a `MapPlan`."""
    return _guarded(function, False)
