"""Frozen copies of models whose convolutions run in 8-bit integers."""

from .convert import quantize

__all__ = ["quantize"]
