"""Keeps `torch.compile` out of the work on coordinates, which differs for every scan.

Tracing it would guard on row counts and native objects, and so compile again for each scan.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.utils._pytree import tree_leaves

from .library import is_fake

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Class = TypeVar("_Class", bound=type)


class Placed:
    """Has sites or points. They are live unless a `MapPlan` stands behind them."""

    __slots__ = ()

    @property
    def _live(self) -> bool:
        return True


def is_traced(tensor: Tensor) -> bool:
    """Whether this is a tracer's stand-in. `is_compiling` alone also holds in other threads."""
    return is_dynamo_compiling() or (type(tensor) is not Tensor and is_compiling())


# Unlike torch.compiler.disable, this imports the compiler only when it is first called.
@torch._disable_dynamo
def _between_graphs(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    # Compiled on its own, a wrapper would guard on the shape of every argument.
    torch._dynamo.eval_frame.skip_code(_WRAPPER_CODE)
    return function(*args, **kwargs)


def _any_live(values: Iterable[Any]) -> bool:
    for value in values:
        if isinstance(value, (list, tuple)):
            if _any_live(value):
                return True
        elif isinstance(value, Placed) and value._live:
            return True
    return False


def _refuse_export(function: Callable[..., Any], arguments: object) -> None:
    if any(isinstance(leaf, Tensor) and is_fake(leaf) for leaf in tree_leaves(arguments)):
        raise RuntimeError(
            f"{function.__qualname__} works on coordinates, which torch.export cannot trace; "
            "build the maps beforehand with sparseengine.deploy.MapPlan"
        )


def _guarded(function: _Function, always: bool) -> _Function:
    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            if always or _any_live([*args, *kwargs.values()]):
                return _between_graphs(function, args, kwargs)
        elif get_eval_frame_callback():  # Between two graphs, the compiler waits for the next call.
            if always or _between_graphs(_any_live, [[*args, *kwargs.values()]], {}):
                return _between_graphs(function, args, kwargs)
        elif is_compiling() and (always or _any_live([*args, *kwargs.values()])):
            _refuse_export(function, (args, kwargs))
        return function(*args, **kwargs)

    return cast(_Function, run)


_WRAPPER_CODE = _guarded(_any_live, True).__code__


def untraced(function: _Function) -> _Function:
    """Under `torch.compile`, the function runs as it is, between two graphs.

    A Function's backward needs this too, since a compiled training step may call it.
    """
    return _guarded(function, True)


def untraced_if_live(function: _Function) -> _Function:
    """As `untraced`, except on plain tensors and on the sites of a `MapPlan`."""
    return _guarded(function, False)


def untraced_methods(cls: _Class) -> _Class:
    """`untraced` for the constructor and every public method that the class itself defines."""
    for name, member in list(vars(cls).items()):
        if inspect.isfunction(member) and (name == "__init__" or not name.startswith("_")):
            setattr(cls, name, untraced(member))
    return cls
