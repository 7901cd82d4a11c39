"""Frozen copies of models, for inference."""

from __future__ import annotations

import copy
import functools
import types
from typing import Any, TypeVar, cast

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from .nn._fusing import FusingForward

__all__ = ["fuse"]

_Model = TypeVar("_Model", bound=nn.Module)


class _CopyResults(TorchFunctionMode):
    """torch refuses to copy a tensor that has a history, such as an output that a module kept."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **kwargs or {})


def _rebound(function: types.FunctionType, copies: dict[int, Any]) -> types.FunctionType:
    """The function, with each object that it captured replaced by its copy, if that has one."""

    def copy_of(value: Any) -> Any:
        return copies.get(id(value), value)

    def cell_for(cell: types.CellType) -> types.CellType:
        filled = cell != types.CellType()
        if filled and id(cell.cell_contents) in copies:
            return types.CellType(copies[id(cell.cell_contents)])
        return cell

    cells = tuple(map(cell_for, function.__closure__ or ()))
    defaults = tuple(map(copy_of, function.__defaults__ or ()))
    captured = *(function.__closure__ or ()), *(function.__defaults__ or ())
    if all(new is old for new, old in zip((*cells, *defaults), captured, strict=True)):
        return function
    result = types.FunctionType(function.__code__, function.__globals__, None, defaults, cells)
    result.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(result, function)  # type: ignore[return-value]


def _whole_copy(model: _Model) -> _Model:
    """A deep copy whose hooks and lambdas refer to the copy. `deepcopy` shares functions."""
    copies: dict[int, Any] = {}
    with _CopyResults():
        result = copy.deepcopy(model, copies)
    del copies[id(copies)]  # The originals, which deepcopy keeps alive there.
    for made in copies.values():
        holder: Any = vars(made) if isinstance(made, nn.Module) else made
        if isinstance(holder, dict | list):
            for place, value in list(
                holder.items() if isinstance(holder, dict) else enumerate(holder)
            ):
                if isinstance(value, types.FunctionType):
                    holder[cast(Any, place)] = _rebound(value, copies)
    return result


def fuse(model: _Model) -> _Model:
    """A frozen copy of a model for inference, which makes fewer passes over the features.

    A convolution then applies the batch norm, the residual and the ReLU or leaky ReLU that follow
    it as it writes its output. That happens inside sequential containers, `nn.ConvNorm` and the
    library's residual blocks, where nothing else can see the values in between. The `forward` of
    any other module runs as it is written, so the copy computes what `model.eval()` does.

    All of those but `torch.nn.Sequential` also do so without `fuse`, in eval mode whenever no
    gradient is wanted.

    Args:
        model: Any module, of native, MinkowskiEngine or spconv layers. It is not changed.

    Returns:
        A copy in eval mode whose parameters need no gradient, with the same submodules and the
        same state dict.

    >>> model = se.models.MinkUNet(3, 2, "small").eval()
    >>> x = se.SparseTensor(torch.ones(1, 3), torch.tensor([[0, 0, 0, 0]]))
    >>> torch.equal(fuse(model)(x).features, model(x).features)
    True
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"fuse takes a torch.nn.Module, got {type(model).__name__}")
    frozen = _whole_copy(model)
    for module in frozen.modules():
        if type(module) is nn.Sequential:
            FusingForward.put_on(module)
    frozen.eval()
    frozen.requires_grad_(False)
    return frozen
