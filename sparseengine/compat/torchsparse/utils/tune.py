"""The original's autotuner."""

from __future__ import annotations

from typing import Any

from torch import nn

__all__ = ["tune"]


def tune(model: nn.Module, data_loader: Any, *options: Any, **named_options: Any) -> None:
    """A hint without effect, since the kernels need no tuning. It reads and writes nothing."""
