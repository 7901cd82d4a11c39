"""spconv's choice of algorithm."""

from enum import Enum

__all__ = ["ConvAlgo"]


class ConvAlgo(Enum):
    """A tuning hint without effect."""

    Native = 0
    MaskImplicitGemm = 1
    MaskSplitImplicitGemm = 2
