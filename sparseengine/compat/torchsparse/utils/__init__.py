"""Helpers for arguments and for data."""

from . import quantize, tensor_cache  # noqa: F401
from .to_dense import to_dense
from .utils import make_divisible, make_ntuple, make_tensor

__all__ = ["make_divisible", "make_ntuple", "make_tensor", "to_dense"]
