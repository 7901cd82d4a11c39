"""Checks and conversions of arguments. None reads a tensor's values, so all can be traced."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._arguments import FEATURE_DTYPES, INDEX_DTYPES, INT32_MAX, MAX_DENSE_ELEMENTS
from .._arguments import choice as checked_choice


def check_size(name: str, shape: Sequence[int]) -> None:
    elements = 1
    for extent in shape:
        elements *= extent or 1
        if extent > INT32_MAX or elements > MAX_DENSE_ELEMENTS:
            raise ValueError(
                f"{name} of shape {tuple(shape)} is past the limit of 2^31 - 1 entries along an "
                "axis and 2^36 in all"
            )


class Shapes:
    """Checks the tensors of one call: one device, and one extent for each named axis."""

    def __init__(self, op: str) -> None:
        self.op = op
        self.extents: dict[str, int] = {}
        self.device: torch.device | None = None

    def check(self, name: str, tensor: Tensor, *axes: int | str, integer: bool = False) -> None:
        self.check_kind(name, tensor, integer)
        fits = tensor.ndim == len(axes)
        for axis, extent in zip(axes, tensor.shape, strict=False):
            if fits and extent != (
                self.extents.get(axis, extent) if isinstance(axis, str) else axis
            ):
                fits = False
        if not fits:
            wanted = [f"{a}={self.extents[a]}" if a in self.extents else str(a) for a in axes]
            raise ValueError(
                f"{self.op}: {name} must have shape [{', '.join(wanted)}], got {list(tensor.shape)}"
            )
        for axis, extent in zip(axes, tensor.shape, strict=True):
            if isinstance(axis, str):
                self.extents[axis] = extent

    def check_kind(self, name: str, tensor: Tensor, integer: bool = False) -> None:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{self.op}: {name} must be a tensor, got {type(tensor).__name__}")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError(f"{self.op}: {name} must be a plain dense tensor")
        if tensor.dtype not in INDEX_DTYPES and (integer or tensor.dtype not in FEATURE_DTYPES):
            kind = "integers" if integer else "real numbers"
            raise TypeError(f"{self.op}: {name} must hold {kind}, got {tensor.dtype}")
        if self.device is not None and tensor.device != self.device:
            raise ValueError(f"{self.op}: {name} is on {tensor.device}, others on {self.device}")
        self.device = tensor.device
        if not torch.compiler.is_compiling():
            check_size(f"{self.op}: {name}", tensor.shape)

    def check_points(self, name: str, points: Tensor, *axes: int | str) -> None:
        """As `check`, with one more axis that starts with x, y and z."""
        self.check(name, points, *axes, f"{name} columns")
        if points.shape[-1] < 3:
            raise ValueError(
                f"{self.op}: {name} must start with the columns x, y, z, got {list(points.shape)}"
            )


def result_dtype(*tensors: Tensor) -> torch.dtype:
    """The promoted dtype, or float32 for integers."""
    dtype = tensors[0].dtype
    for tensor in tensors[1:]:
        dtype = torch.promote_types(dtype, tensor.dtype)
    return dtype if dtype.is_floating_point else torch.float32


def compute_dtype(*tensors: Tensor) -> torch.dtype:
    return torch.float64 if result_dtype(*tensors) == torch.float64 else torch.float32


def widened(*tensors: Tensor) -> list[Tensor]:
    """The tensors in the one dtype that a kernel computes in."""
    dtype = compute_dtype(*tensors)
    return [tensor.to(dtype) for tensor in tensors]


def integer(name: str, value: Any, low: int = -INT32_MAX, high: int = INT32_MAX) -> int:
    if not isinstance(value, (int, torch.SymInt)):
        if not hasattr(value, "__index__"):
            raise TypeError(f"{name} must be an integer, got {value!r}")
        value = operator.index(value)
    if not low <= value <= high:
        raise ValueError(f"{name} must be from {low} to {high}, got {value}")
    return value


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    if not isinstance(value, (int, float)) and not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not low <= float(value) <= high:
        raise ValueError(f"{name} must be from {low} to {high}, got {value}")
    return float(value)


def positive(name: str, value: Any) -> float:
    result = number(name, value)
    if not 0 < result < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value}")
    return result


def _entries(name: str, value: Any, count: int) -> Sequence[Any]:
    if not isinstance(value, (list, tuple)) and hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, (list, tuple)):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"{name} must have {count} entries, got {len(value)}")
    return value


def integers(name: str, value: Any, count: int, low: int, high: int = INT32_MAX) -> list[int]:
    """`count` integers, given as a sequence or as one for all."""
    return [integer(name, entry, low, high) for entry in _entries(name, value, count)]


def numbers(name: str, value: Any, count: int) -> list[float]:
    return [number(name, entry) for entry in _entries(name, value, count)]


def choice(name: str, value: Any, options: Sequence[str]) -> int:
    """The position of `value` among the options."""
    return options.index(checked_choice(value, name, options))


def is_bottom(z_origin: str) -> bool:
    return choice("z_origin", z_origin, ("center", "bottom")) == 1


def turned_clockwise(boxes: Tensor, clockwise: bool) -> Tensor:
    """Boxes whose last column is an angle, in the convention that the kernels use."""
    return boxes if clockwise else torch.cat([boxes[..., :-1], -boxes[..., -1:]], -1)
