"""Helpers for arguments and for data."""

from ...torchsparse.utils import collate, utils  # noqa: F401
from ...torchsparse.utils.utils import make_ntuple
from . import quantize  # noqa: F401

__all__ = ["make_ntuple"]
