"""Frozen copies of models, for inference."""

from __future__ import annotations

from typing import TypeVar

from torch import nn

from ._torch.copying import whole_copy
from .nn._fusing import FusingForward

__all__ = ["fuse"]

_Model = TypeVar("_Model", bound=nn.Module)


def fuse(model: _Model) -> _Model:
    """A frozen copy of a model for inference, which makes fewer passes over the features.

    A convolution then applies the batch norm, the residual and the ReLU or leaky ReLU that follow
    it as it writes its output. That happens inside sequential containers, `nn.ConvNorm` and the
    library's residual blocks, where nothing else can see the values in between. The `forward` of
    any other module runs as it is written, so the copy computes what `model.eval()` does.

    All of those but `torch.nn.Sequential` also do so without `fuse`, in eval mode whenever no
    gradient is wanted.

    Args:
        model: Any module, of native, MinkowskiEngine or spconv layers. It is not changed. A
            hook that names it through a global variable still reaches the original.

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
    frozen = whole_copy(model)
    for module in frozen.modules():
        if type(module) is nn.Sequential:
            FusingForward.put_on(module)
    frozen.eval()
    frozen.requires_grad_(False)
    return frozen
