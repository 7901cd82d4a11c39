"""Puts the arguments of a search among points into the form of csrc/detection/field_kernels.h."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .._arguments import real
from .._backends import native
from .._coords.row_map import RowMap

if TYPE_CHECKING:
    from ..field import TensorField

_FEW_AXES, _MANY_AXES = 3, 8
_LARGEST_FLOAT = 1e150  # Squared distances stay finite.
_LARGEST_INTEGER = 2**53  # float64 holds all integers up to here.


def positions(field: TensorField, name: str = "points") -> Tensor:
    """float64 [N, 3 or 8], on the device that searches them."""
    points = field.points.detach().to(native.home_of(field.device)[1])
    if len(points):  # Also finds a NaN that was written after the field was made.
        limit = _LARGEST_FLOAT if points.is_floating_point() else _LARGEST_INTEGER
        for value in torch.stack(points.aminmax()).tolist():
            if not abs(value) <= limit:
                raise ValueError(
                    f"to measure distances, {points.dtype} {name} must be finite and within "
                    f"{limit} of 0; got {value}"
                )
    spare = (_FEW_AXES if field.ndim <= _FEW_AXES else _MANY_AXES) - field.ndim
    points = points.double()
    return (torch.nn.functional.pad(points, (0, spare)) if spare else points).contiguous()


def cloud_rows(clouds: RowMap, home: torch.device) -> tuple[Tensor, Tensor]:
    """`starts` and `members`, from the map that carries each row to its cloud."""
    starts, members = clouds.listed_groups()
    return starts.to(home), members.to(home)


def squared_beyond(radius: object) -> float:
    """The least squared distance whose root exceeds `radius`.

    The square of the radius would not do: that of sqrt(3) is less than 3.
    """
    limit = real(radius, "radius")
    square = limit * limit
    while square > 0 and math.sqrt(square) > limit:
        square = math.nextafter(square, 0)
    while square < math.inf and math.sqrt(square) <= limit:
        square = math.nextafter(square, math.inf)
    return square
