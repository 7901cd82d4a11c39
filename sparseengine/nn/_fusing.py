"""Runs a convolution, the batch norm after it and an activation as one kernel.

Only a container that calls these layers one after the other asks for this, inside its own
`forward`, so the values in between are visible to nobody. A layer takes part only if its class is
exactly one that is listed here, and neither a hook nor another `forward` was put on it. Nothing is
stored: each call reads the layers as they are then.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from .._backends.layout import stacked
from .._backends.protocol import Norm
from .._primitives.define import wants_gradient
from .._torch.private import has_hooks, keep_from_replicas
from .._torch.tracing import untraced_if_live
from ..functional._gemm import Epilogue

# Lists, because older compilers cannot search a set.
# Each has `_forward_with(x, epilogue, residual)`, which may decline by returning None.
CONVOLUTIONS: list[type] = []
BATCH_NORMS: list[type] = [nn.BatchNorm1d, nn.SyncBatchNorm]
RELUS: list[type] = [nn.ReLU]
LEAKY_RELUS: list[type] = [nn.LeakyReLU]
# Layers that only apply one of their children to the features, with that child's name.
WRAPPERS: dict[type, str] = {}


class FusingForward:
    """The `forward` that `fuse` puts on a `torch.nn.Sequential`, whose class stays as it is."""

    def __init__(self, chain: nn.Sequential) -> None:
        self.chain = chain

    def __call__(self, input: Any) -> Any:
        return run_chain(self.chain, input, nn.Sequential, lambda layer, x, _: layer(x))

    @staticmethod
    def put_on(chain: nn.Sequential) -> None:
        if "forward" not in vars(chain):
            vars(chain)["forward"] = FusingForward(chain)
            keep_from_replicas(chain, "forward")


def is_stock(layer: Any, kinds: Any) -> bool:
    """Whether it is exactly one of `kinds` and unwatched, so that its call may be bypassed."""
    if type(layer) not in kinds or has_hooks(layer):
        return False
    return "forward" not in layer.__dict__ or isinstance(layer.forward, FusingForward)


def unwrapped(layer: Any) -> Any:
    return getattr(layer, WRAPPERS[type(layer)]) if is_stock(layer, WRAPPERS) else layer


def negative_slope(layer: Any) -> float | None:
    """Of a ReLU or a leaky ReLU; None for any other layer."""
    layer = unwrapped(layer)
    if is_stock(layer, RELUS):
        return 0.0
    # A slope of 0 would turn -inf into NaN, unlike a ReLU.
    return (
        layer.negative_slope if is_stock(layer, LEAKY_RELUS) and layer.negative_slope > 0 else None
    )


def _fixed_norm(layer: Any, channels: int) -> Any:
    """The batch norm that a layer amounts to, if it applies its running statistics."""
    norm = unwrapped(layer)
    if not is_stock(norm, BATCH_NORMS) or norm.training:
        return None
    if norm.running_mean is None or norm.running_var is None:
        return None
    return norm if norm.running_mean.shape == (channels,) else None


def _statistics(norm: Any) -> Norm:
    mean = norm.running_mean
    weight = torch.ones_like(mean) if norm.weight is None else norm.weight
    bias = torch.zeros_like(mean) if norm.bias is None else norm.bias
    parts = mean, norm.running_var, weight, bias
    # Autograd does not look into a tuple, but on a GPU stacking costs a launch.
    return stacked(parts) if torch.is_grad_enabled() else parts


@untraced_if_live
def fused_call(conv: Any, norm: Any, x: Any, residual: Any, slope: float | None) -> Any:
    """leaky_relu(norm(conv(x)) + residual), or None if the layers have to run one by one.

    `norm`, `residual` and `slope` may each be None, to leave that step out.
    """
    if not is_stock(conv, CONVOLUTIONS):
        return None
    if norm is not None and (norm := _fixed_norm(norm, conv.out_channels)) is None:
        return None
    sources = [getattr(x, "features", None), getattr(residual, "features", None)]
    if torch.is_grad_enabled():
        sources += [*conv.parameters(), *(() if norm is None else norm.parameters())]
    if wants_gradient(sources):
        return None
    if norm is None:
        return conv._forward_with(x, Epilogue(None, 0.0, None, slope), residual)
    return conv._forward_with(x, Epilogue(_statistics(norm), norm.eps, None, slope), residual)


def _upcoming(pending: list[Any], nested: type) -> Any:
    """The next layer, if any, with chains inside the chain opened up."""
    while pending and is_stock(pending[-1], (nested,)):
        pending.extend(list(pending.pop())[::-1])
    return pending[-1] if pending else None


@untraced_if_live
def _fused_run(conv: Any, x: Any, pending: list[Any], nested: type) -> Any:
    """As `fused_call`, with the layers that follow. If it succeeds, they leave `pending`."""
    rest = list(pending)
    norm = None
    if _fixed_norm(_upcoming(rest, nested), conv.out_channels) is not None:
        norm = rest.pop()
    if (slope := negative_slope(_upcoming(rest, nested))) is not None:
        rest.pop()
    y = None if norm is None and slope is None else fused_call(conv, norm, x, None, slope)
    if y is not None:
        pending[:] = rest
    return y


def run_chain(
    layers: Iterable[Any], x: Any, nested: Any, call: Callable[[Any, Any, list[Any]], Any]
) -> Any:
    """Applies the layers in turn. Chains of the class `nested` count as part of this one.

    `call(layer, x, pending)` applies a layer that is not fused here. `pending` has the remaining
    layers, the next one last; `call` removes any that it applies as well.
    """
    pending = list(layers)[::-1]
    while pending:
        layer = pending.pop()
        if type(layer) is nested and is_stock(layer, (nested,)):
            pending.extend(list(layer)[::-1])
            continue
        y = _fused_run(layer, x, pending, nested) if type(layer) in CONVOLUTIONS else None
        x = call(layer, x, pending) if y is None else y
    return x
