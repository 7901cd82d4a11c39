"""Torch's activations, on the features."""

from __future__ import annotations

from typing import Any

from torch import nn

from ....._compat_api import fusing
from ..utils.apply import fapply

__all__ = ["LeakyReLU", "ReLU", "SiLU"]


class ReLU(nn.ReLU):
    def forward(self, input: Any) -> Any:
        return fapply(input, super().forward)


class LeakyReLU(nn.LeakyReLU):
    def forward(self, input: Any) -> Any:
        return fapply(input, super().forward)


class SiLU(nn.SiLU):
    def forward(self, input: Any) -> Any:
        return fapply(input, super().forward)


fusing.RELUS.append(ReLU)
fusing.LEAKY_RELUS.append(LeakyReLU)
