"""Folds batch norms and activations into the convolutions before them, for inference."""

from __future__ import annotations

import copy
import inspect
import itertools
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from . import functional
from .nn import BatchNorm, Conv, ConvNorm, ConvTranspose, LeakyReLU, ReLU, Sequential, SyncBatchNorm
from .nn._fused import FusedConv, FusedConvNorm
from .nn._sequential import has_hooks

__all__ = ["fuse"]

_Model = TypeVar("_Model", bound=nn.Module)
# Pairs of layers in which the second takes the first's output, and nothing else does.
_Links = dict[nn.Module, nn.Module]
# One use of a layer, with the one layer that its output goes to.
_Call = tuple[nn.Module, nn.Module | None]
_MAX_EXTRA_ARGUMENTS = 4  # A forward is traced once for each subset of them.


def _is_chain(module: nn.Module) -> bool:
    return type(module).forward in (nn.Sequential.forward, Sequential.forward)


def _traced(module: nn.Module, absent: Sequence[str]) -> Any:
    """The graph of its forward with the `absent` arguments None; None if it depends on data."""

    class Proxy(torch.fx.Proxy):
        def __dir__(self) -> list[str]:
            # Programs look for this name to tell spconv 2 from spconv 1.
            return [*super().__dir__(), "replace_feature"]

    class Tracer(torch.fx.Tracer):
        def proxy(self, node: torch.fx.Node) -> torch.fx.Proxy:
            return Proxy(node, self)

        def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
            return True

    # Tracing runs the forward on stand-ins, which it might keep as attributes.
    attributes = dict(vars(module))
    try:
        tracer = Tracer(autowrap_modules=(functional, sys.modules[__package__]))  # type: ignore[arg-type]
        return tracer.trace(module, dict.fromkeys(absent))
    except Exception:
        return None
    finally:
        vars(module).clear()
        vars(module).update(attributes)


def _only_reader(node: Any) -> Any:
    """The call `layer(y)` or `y.replace_feature(layer(y.features))`, if y has no other use."""
    source, users = node, list(node.users)
    if len(users) == 2 and users[0].target is getattr and users[0].args == (node, "features"):
        source, rejoined = users
        users = list(source.users)
        if rejoined.target != "replace_feature" or rejoined.args != (node, *users):
            return None
    if len(users) == 1 and users[0].op == "call_module" and not users[0].kwargs:
        return users[0] if users[0].args == (source,) else None
    return None


def _graph_calls(module: nn.Module, graph: Any) -> Iterator[_Call]:
    for node in graph.nodes:
        if node.op == "get_attr":
            yield module.get_submodule(node.target.rpartition(".")[0]), None
        elif node.op == "call_module":
            user = _only_reader(node)
            yield module.get_submodule(node.target), user and module.get_submodule(user.target)


def _traced_calls(module: nn.Module) -> list[_Call] | None:
    """None unless the calls are the same whichever arguments are None, which no stand-in is."""
    if (graph := _traced(module, ())) is None:
        return None
    calls = list(_graph_calls(module, graph))
    extras = list(inspect.signature(module.forward).parameters.values())[1:]
    extras = [p for p in extras if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if len(extras) > _MAX_EXTRA_ARGUMENTS:
        return None
    for count in range(1, len(extras) + 1):
        for absent in itertools.combinations(extras, count):
            graph = _traced(module, [p.name for p in absent])
            if graph is None and any(p.default is not None for p in absent):
                continue  # The forward needs that argument.
            if graph is None or list(_graph_calls(module, graph)) != calls:
                return None
    return calls


def _untraced_calls(module: nn.Module) -> Iterator[_Call]:
    """Each child, and the layers of a chain that the forward may index, slice or loop over."""
    try:
        source = inspect.getsource(module.forward)
    except (OSError, TypeError):
        source = None
    for name, child in module.named_children():
        yield child, None
        if _is_chain(child) and (
            source is None or re.search(rf"\.{re.escape(name)}\b(?!\(| is )", source)
        ):
            yield from ((layer, None) for layer in child.children())


def _calls(module: nn.Module) -> list[_Call]:
    if _is_chain(module):
        layers = list(module)  # type: ignore[call-overload]
        return list(itertools.zip_longest(layers, layers[1:]))
    if not module._modules or isinstance(module, nn.ModuleList | nn.ModuleDict):
        return []
    calls = None if isinstance(module, ConvNorm) else _traced_calls(module)
    return list(_untraced_calls(module)) if calls is None else calls


def _links(model: nn.Module) -> _Links:
    calls = [call for module in list(model.modules()) for call in _calls(module)]
    uses = Counter(layer for layer, _ in calls)
    return {
        layer: following
        for layer, following in calls
        if following is not None
        and uses[layer] == uses[following] == 1
        and not (has_hooks(layer) or has_hooks(following))
    }


def _foldable(layer: Any) -> nn.BatchNorm1d | None:
    """The batch norm that a layer amounts to, if its statistics are fixed."""
    norm = layer._batch_norm() if hasattr(layer, "_batch_norm") and _is_stock(layer) else layer
    known = type(norm) in (BatchNorm, SyncBatchNorm, nn.BatchNorm1d, nn.SyncBatchNorm)
    return norm if known and norm.running_mean is not None and not has_hooks(norm) else None


def _is_stock(layer: nn.Module) -> bool:
    """Whether the layer computes just what this package wrote for it."""
    own_code = layer.forward.__module__.partition(".")[0] == __package__
    return own_code and not has_hooks(layer) and not nn.utils.parametrize.is_parametrized(layer)


def _fold(conv: Any, norm: Any) -> None:
    scale = (norm.running_var.double() + norm.eps).rsqrt()
    if norm.weight is not None:
        scale = scale * norm.weight
    conv._fold(scale, (0 if norm.bias is None else norm.bias) - norm.running_mean * scale)


def _negative_slope(layer: Any) -> float | None:
    if type(layer) in (ReLU, nn.ReLU):
        return 0.0
    return layer.negative_slope if type(layer) in (LeakyReLU, nn.LeakyReLU) else None


def _replacements(model: nn.Module) -> dict[nn.Module, nn.Module]:
    links = _links(model)
    replacements: dict[nn.Module, nn.Module] = {}
    for layer in list(model.modules()):
        if isinstance(layer, ConvNorm):
            native = isinstance(layer.conv, Conv | ConvTranspose) and _is_stock(layer.conv)
            if native and _is_stock(layer) and _foldable(layer.norm):
                conv = copy.deepcopy(layer.conv)  # Another unit may share it.
                _fold(conv, layer.norm)
                replacements[layer] = FusedConvNorm(conv, 0.0 if layer.relu else None)
        elif layer in links and hasattr(layer, "_fold") and _is_stock(layer):
            last = layer
            if norm := _foldable(links[layer]):
                _fold(layer, norm)
                last = links[layer]
                replacements[last] = nn.Identity()
            slope = _negative_slope(links.get(last))
            if slope is not None and isinstance(layer, Conv | ConvTranspose):
                replacements[links[last]] = nn.Identity()
                replacements[layer] = FusedConv(layer, slope)
    return replacements


@torch.no_grad()
def fuse(model: _Model) -> _Model:
    """A frozen copy of `model` for inference, with fewer passes over the features.

    Each batch norm that directly follows a convolution is folded into its weights, and a ReLU, a
    leaky ReLU or the residual of a `ConvNorm` is applied as the convolution writes its output.
    Such runs are found in `ConvNorm`, in sequential containers and in any `forward` that
    `torch.fx` can trace; other layers stay as they are.

    Only `forward` is examined, so compare the copy with the original once if the model calls its
    layers in other methods, branches on the type of a tensor, or calls the parts of a submodule in
    code that cannot be traced. A layer that is replaced loses its attributes.

    The copy is in eval mode and has other state-dict keys: store the original, and fuse it again
    after loading.

    >>> model = se.models.MinkUNet(3, 2, "small").eval()
    >>> x = se.SparseTensor(torch.ones(1, 3), torch.tensor([[0, 0, 0, 0]]))
    >>> torch.allclose(fuse(model)(x).features, model(x).features, atol=1e-5)
    True
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"fuse takes a torch.nn.Module, got {type(model).__name__}")
    holder = nn.ModuleList([copy.deepcopy(model)]).eval()
    replacements = _replacements(holder)
    for parent in list(holder.modules()):
        for name, child in list(parent._modules.items()):
            if child in replacements:
                parent._modules[name] = replacements[child]
    return holder.eval().requires_grad_(False)[0]  # type: ignore[return-value]
