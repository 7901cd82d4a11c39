"""A module that does nothing."""

from typing import Any

from torch import nn

__all__ = ["Identity"]


class Identity(nn.Module):
    """Returns its input."""

    def forward(self, input: Any) -> Any:
        return input
