"""Registers operators with `torch.library`.

An operator is one function, which checks its arguments and on fake tensors only allocates its
results. So the same function is its fake kernel.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

_Function = TypeVar("_Function", bound=Callable[..., Any])
Gradient = Tensor | Callable[[], Tensor] | None

# The plain interface costs a fraction of `custom_op` per call and never imports the compiler.
_LIBRARY = torch.library.Library("sparseengine", "FRAGMENT")


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor) or tensor.is_meta


def register(function: _Function, kernel: Callable[..., Any] | None = None) -> _Function:
    """Register `_name` as `torch.ops.sparseengine.name`, and return that operator.

    `kernel`, if given, runs on real tensors in the function's place.
    """
    name = function.__name__.removeprefix("_")
    schema = torch.library.infer_schema(function, mutates_args=())
    _LIBRARY.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])
    _LIBRARY.impl(name, kernel or function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"sparseengine::{name}", function, lib=_LIBRARY)
    return getattr(torch.ops.sparseengine, name).default


def differentiate(
    op: Any, save: Callable[..., Sequence[Any]], backward: Callable[..., Sequence[Gradient]]
) -> None:
    """Give the first result of `op` a gradient.

    `save(result, *arguments)` picks what `backward(grad, *saved)` needs. That returns the
    gradients of the leading arguments; a function in a gradient's place is called only if needed.
    """

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        saved = save(output, *inputs)
        ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in saved))
        ctx.constants = [None if isinstance(x, Tensor) else x for x in saved]
        ctx.argument_count = len(inputs)

    def run(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.saved_tensors, ctx.constants, strict=True)
        grads = [
            (gradient() if ctx.needs_input_grad[place] else None)
            if callable(gradient)
            else gradient
            for place, gradient in enumerate(
                backward(grad, *(constant if x is None else x for x, constant in pairs))
            )
        ]
        return (*grads, *[None] * (ctx.argument_count - len(grads)))

    torch.library.register_autograd(op, run, setup_context=setup_context, lib=_LIBRARY)


def register_backward(function: _Function, kernel: Callable[..., Any] | None = None) -> _Function:
    """As `register`, for a gradient kernel: differentiating it again is an error, never a zero."""

    def refuse(*_: Any) -> Sequence[Tensor]:
        name = function.__name__.removeprefix("_").removesuffix("_backward")
        raise NotImplementedError(f"{name} has no second derivative")

    op = register(function, kernel)
    differentiate(op, lambda *_: (), refuse)
    return op
