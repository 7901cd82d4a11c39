"""Recognises torch's tracers, and keeps them out of the work on coordinates.

That work differs for every scan. Tracing it would guard on row counts and native objects, and so
compile again for each one.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, TypeVar, cast

import torch
from torch import Tensor
from torch._C import _is_tracing as in_jit_trace
from torch._C import _len_torch_dispatch_stack as dispatch_mode_count
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack as dispatch_modes

from .._recording import is_recording
from .pytrees import tree_leaves

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Class = TypeVar("_Class", bound=type)


class HasCoordinates:
    """A key or a tensor. Its coordinates are live, unless a `MapPlan` stands in for them."""

    __slots__ = ()

    @property
    def _is_live(self) -> bool:
        return True


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor) or tensor.is_meta


def is_traced(tensor: Tensor) -> bool:
    """Whether work on this tensor must go through registered operators, for a tracer to see it.

    `is_compiling` would not do: it also holds in other threads.
    """
    return (
        is_dynamo_compiling()
        or tensor.is_meta
        or (type(tensor) is not Tensor and isinstance(tensor, (FakeTensor, FunctionalTensor)))
        or (dispatch_mode_count() > 0 and any(hasattr(m, "_mode_key") for m in dispatch_modes()))
    )


def refuse_jit_trace() -> NoReturn:
    raise RuntimeError(
        "torch.jit.trace cannot record sparse operations, and would return the example's result "
        "for every input; use torch.export with sparseengine.deploy.MapPlan"
    )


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
        elif isinstance(value, HasCoordinates) and value._is_live:
            return True
    return False


def _none_planned(values: Iterable[Any]) -> bool:
    # A constructor's own object has no sites yet.
    return all([x._is_live for x in list(values)[1:] if isinstance(x, HasCoordinates)])


def _refuse_export(function: Callable[..., Any], arguments: object) -> None:
    if is_recording():
        return
    if any(isinstance(leaf, Tensor) and is_fake(leaf) for leaf in tree_leaves(arguments)):
        raise RuntimeError(
            f"{function.__qualname__} works on coordinates, which torch.export cannot trace; "
            "build the maps beforehand with sparseengine.deploy.MapPlan"
        )


def _guarded(function: _Function, applies: Callable[[list[Any]], bool] | None) -> _Function:
    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            if applies is None or applies([*args, *kwargs.values()]):
                return _between_graphs(function, args, kwargs)
        elif get_eval_frame_callback():  # Between two graphs, the compiler waits for the next call.
            if applies is None or _between_graphs(applies, [[*args, *kwargs.values()]], {}):
                return _between_graphs(function, args, kwargs)
        elif in_jit_trace():
            refuse_jit_trace()
        elif is_compiling() and (applies is None or applies([*args, *kwargs.values()])):
            _refuse_export(function, (args, kwargs))
        return function(*args, **kwargs)

    return cast(_Function, run)


_WRAPPER_CODE = _guarded(_any_live, None).__code__


def untraced(function: _Function) -> _Function:
    """Under `torch.compile`, the function runs as it is, between two graphs.

    A Function's backward needs this too, since a compiled training step may call it.
    """
    return _guarded(function, None)


def untraced_if_live(function: _Function) -> _Function:
    """As `untraced`, except on plain tensors and on the sites of a `MapPlan`."""
    return _guarded(function, _any_live)


def untraced_unless_planned(constructor: _Function) -> _Function:
    """As `untraced`, for a constructor, except if it is given the key of a `MapPlan`'s sites."""
    return _guarded(constructor, _none_planned)


def untraced_methods(cls: _Class) -> _Class:
    """`untraced` for the constructor and every public method that the class itself defines.

    Those that have one of these decorators already keep it.
    """
    for name, member in list(vars(cls).items()):
        public = name == "__init__" or not name.startswith("_")
        if public and inspect.isfunction(member) and member.__code__ is not _WRAPPER_CODE:
            setattr(cls, name, untraced(member))
    return cls


def memoized(function: _Function) -> _Function:
    """`lru_cache` for a pure function of plain values, which `torch.compile` traces as it is."""
    remembered = functools.lru_cache(1024)(function)

    def lookup(*args: Any) -> Any:
        return function(*args) if is_dynamo_compiling() else remembered(*args)

    return cast(_Function, lookup)


def constant_result(function: _Function) -> _Function:
    """As `memoized`, for a function that cannot be traced: the compiler runs it instead."""
    remembered = functools.lru_cache(1024)(function)

    def lookup(*args: Any) -> Any:
        return remembered(*args)

    # As torch.compiler.assume_constant_result, which would import the compiler.
    lookup._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return cast(_Function, lookup)
