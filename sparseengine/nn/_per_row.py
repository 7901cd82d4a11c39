"""Layers that treat each row by itself. They take sparse tensors, fields and plain tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._tensor_base import TensorBase
from ._fusing import LEAKY_RELUS, RELUS


def on_features(function: Callable[[torch.Tensor], torch.Tensor], x: Any) -> Any:
    return x.with_features(function(x.features)) if isinstance(x, TensorBase) else function(x)


class PerRow(nn.Module):
    """Applies a torch module to the features.

    Args:
        module: Any module that maps [rows, C] to [rows, C'].

    >>> x = se.SparseTensor(torch.ones(1, 2), torch.tensor([[0, 0]]))
    >>> PerRow(nn.GLU())(x).features.shape
    torch.Size([1, 1])
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: Any) -> Any:
        """Apply the module to the features of `x`.

        Args:
            x: A sparse tensor, a field or a plain tensor, with features [rows, C].

        Returns:
            The same kind of tensor as `x`, with the module's output [rows, C'] as its features.
        """
        return on_features(self.module, x)


class _OnFeatures(nn.Module):
    def forward(self, x: Any) -> Any:
        return on_features(super().forward, x)


class Linear(_OnFeatures, nn.Linear):
    """`torch.nn.Linear` on each row.

    Args:
        in_features: The channels of the input.
        out_features: The channels of the output.
        bias: Whether to learn a `bias` [out_features].
        device: The device of the parameters.
        dtype: The float dtype of the parameters.
    """

    def forward(self, x: Any) -> Any:
        """Apply the linear map to each row.

        Args:
            x: A sparse tensor, a field or a plain tensor, with float features [rows, in_features].

        Returns:
            The same kind of tensor as `x`, with features [rows, out_features].
        """
        if isinstance(x, TensorBase) and (channels := x.features.shape[1]) != self.in_features:
            raise ValueError(
                f"Linear({self.in_features} -> {self.out_features}) got features with {channels} "
                f"channels; pass in_features={channels} or fix the layer before it"
            )
        return super().forward(x)


class ReLU(_OnFeatures, nn.ReLU):
    """`torch.nn.ReLU` on the features."""


class LeakyReLU(_OnFeatures, nn.LeakyReLU):
    """`torch.nn.LeakyReLU` on the features."""


class ReLU6(_OnFeatures, nn.ReLU6):
    """`torch.nn.ReLU6` on the features."""


class PReLU(_OnFeatures, nn.PReLU):
    """`torch.nn.PReLU` on the features."""


class ELU(_OnFeatures, nn.ELU):
    """`torch.nn.ELU` on the features."""


class GELU(_OnFeatures, nn.GELU):
    """`torch.nn.GELU` on the features."""


class SiLU(_OnFeatures, nn.SiLU):
    """`torch.nn.SiLU` on the features."""


class Mish(_OnFeatures, nn.Mish):
    """`torch.nn.Mish` on the features."""


class Sigmoid(_OnFeatures, nn.Sigmoid):
    """`torch.nn.Sigmoid` on the features."""


class Tanh(_OnFeatures, nn.Tanh):
    """`torch.nn.Tanh` on the features."""


class Softplus(_OnFeatures, nn.Softplus):
    """`torch.nn.Softplus` on the features."""


class Softmax(_OnFeatures, nn.Softmax):
    """`torch.nn.Softmax` on the features."""


class LogSoftmax(_OnFeatures, nn.LogSoftmax):
    """`torch.nn.LogSoftmax` on the features."""


class Dropout(_OnFeatures, nn.Dropout):
    """`torch.nn.Dropout` on the features."""


RELUS.append(ReLU)
LEAKY_RELUS.append(LeakyReLU)
