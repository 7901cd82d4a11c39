"""Limits, and the checks that turn users' arguments into plain values."""

from __future__ import annotations

import math
import operator
import os
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch

from ._recording import is_recording, required, with_rows

MAX_AXES = 8
MAX_ROWS = 2**31 - 2
MAX_BATCH_SIZE = 2**24
MAX_KERNEL_VOLUME = 2**20
MAX_STRIDE = 2**30
MAX_DENSE_ELEMENTS = 2**36
INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1

FEATURE_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
INDEX_DTYPES = (torch.int32, torch.int64, torch.int16, torch.int8, torch.uint8)

Ints = int | Sequence[int]
Floats = float | Sequence[float] | torch.Tensor | np.ndarray
Origins = Floats | Sequence[Floats]
PathLike = str | os.PathLike[str]


def describe(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"a {value.dtype} tensor of shape {list(value.shape)}"
    return type(value).__name__


def integer(value: Any, name: str, low: int = 1, high: int = MAX_STRIDE) -> int:
    if type(value) is torch.SymInt and is_recording():  # A row count or a batch size.
        return value  # type: ignore[return-value]
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if not low <= number <= high:
        raise ValueError(f"{name} must be from {low} to {high}, got {number}")
    return number


def real(value: Any, name: str, low: float = 0, high: float = math.inf) -> float:
    if isinstance(value, torch.Tensor) and value.ndim == 0:
        value = value.item()
    if not isinstance(value, (float, int, np.floating, np.integer)):
        raise TypeError(f"{name} must be a number, got {describe(value)}")
    if not low <= value <= high:
        raise ValueError(f"{name} must be from {low} to {high}, got {value}")
    return float(value)


def has_axes(value: object) -> bool:
    """Whether this is a sequence or an array, rather than a single value."""
    return isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0


def _spread(value: Any, ndim: int, name: str) -> Sequence[Any]:
    if isinstance(value, (torch.Tensor, np.ndarray)):  # Older compilers cannot trace `|`.
        value = value.tolist()
    if not isinstance(value, Sequence) or isinstance(value, str):
        return (value,) * ndim
    if len(value) != ndim:
        raise ValueError(f"{name} {tuple(value)} has {len(value)} axes, but the space has {ndim}")
    return value


def per_axis(
    value: Any, ndim: int, name: str, low: int = 1, high: int = MAX_STRIDE
) -> tuple[int, ...]:
    """One integer for each axis, from one for all or a sequence."""
    if type(value) is int and low <= value <= high:
        return (value,) * ndim
    return tuple([integer(item, name, low, high) for item in _spread(value, ndim, name)])


def floats_per_axis(value: Any, ndim: int, name: str, positive: bool = False) -> tuple[float, ...]:
    items = _spread(value, ndim, name)
    try:
        numbers = tuple(float(item) for item in items)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a number or one per axis, got {value!r}") from None
    if not all(math.isfinite(n) and (n > 0 or not positive) for n in numbers):
        raise ValueError(f"{name} must be finite{' and positive' * positive}, got {value!r}")
    return numbers


def choice(value: object, name: str, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}")
    return value


def as_tensor(value: object, name: str) -> torch.Tensor:
    if isinstance(value, np.ndarray):
        # A copy, because torch takes no read-only, reversed or byte-swapped arrays.
        return torch.from_numpy(np.array(value, value.dtype.newbyteorder("="), order="C"))
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, got {describe(value)}")
    if value.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got layout {value.layout}")
    return value


def as_indices(value: object, name: str) -> torch.Tensor:
    """As `as_tensor`, but widens the unsigned types of files, for which torch has few ops."""
    tensor = as_tensor(value, name)
    return tensor.long() if tensor.dtype in (torch.uint16, torch.uint32) else tensor


def check_device(tensor: torch.Tensor, name: str, device: torch.device, owner: str) -> None:
    if tensor.device != device:
        raise ValueError(f"{name}: on {tensor.device}, but {owner} on {device}; use one device")


def check_floating(features: torch.Tensor, operation: str) -> None:
    if features.dtype not in FEATURE_DTYPES:
        raise TypeError(f"{operation} needs floating-point features, got {features.dtype}")


def check_features(features: torch.Tensor, operation: str) -> torch.Size:
    """The shape of floating-point [rows, channels]."""
    shape = features.shape
    if len(shape) != 2 or features.dtype not in FEATURE_DTYPES:
        check_floating(features, operation)
        raise ValueError(f"{operation} needs [rows, channels], got {describe(features)}")
    return shape


def check_like(tensor: torch.Tensor, name: str, features: torch.Tensor) -> None:
    """On the device of the features, and of their dtype."""
    if tensor.device != features.device:
        check_device(tensor, name, features.device, "the features are")
    if tensor.dtype != features.dtype:
        raise TypeError(
            f"the features are {features.dtype} but the {name} is {tensor.dtype}; convert one, "
            "or use torch.autocast"
        )


def check_tensor(
    tensor: torch.Tensor | None,
    name: str,
    shape: Sequence[int | None],
    like: torch.Tensor,
    dtype: torch.dtype | None = None,
) -> None:
    """On the device of `like`, and by default of its dtype. A size of None is any size."""
    if tensor is None:
        return
    check_device(tensor, name, like.device, "the other arguments are")
    sizes = tensor.shape
    if (
        tensor.dtype != (dtype or like.dtype)
        or len(sizes) != len(shape)
        or any([want is not None and want != size for want, size in zip(shape, sizes, strict=True)])
    ):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} must be {dtype or like.dtype} [{wanted}], got {describe(tensor)}")


def check_range(indices: torch.Tensor, name: str, low: int, end: int) -> None:
    if indices.numel():
        least, most = torch.stack(indices.aminmax()).tolist()
        if least < low or most >= end:
            raise ValueError(
                f"{name} must be from {low} to {end - 1}, got {least if least < low else most}"
            )


def checked_mask(value: object, rows: int) -> torch.Tensor:
    mask = as_tensor(value, "mask")
    if is_recording() and mask.ndim == 1:
        mask = with_rows(mask, rows, "a mask must have one entry per row")
    if mask.dtype != torch.bool or mask.shape != (rows,):
        raise ValueError(f"the mask must be bool [{rows}], one entry per row; got {describe(mask)}")
    return mask


def check_same_channels(first: torch.Tensor, second: torch.Tensor, single_ok: bool = False) -> None:
    a, b = first.shape[1], second.shape[1]
    if a != b and not (single_ok and 1 in (a, b)):
        raise ValueError(f"cannot combine features of {a} channels with features of {b} channels")


def matrix(value: object, name: str) -> torch.Tensor:
    tensor = as_tensor(value, name)
    if tensor.ndim != 2:
        raise ValueError(f"{name} must be [rows, channels], got shape {list(tensor.shape)}")
    return tensor


def row_features(value: Any, rows: int, device: torch.device, owner: str) -> torch.Tensor:
    """Features with one row for each of the `owner`'s."""
    usual = type(value) is torch.Tensor and value.layout is torch.strided and value.ndim == 2
    features = value if usual else matrix(value, "features")
    if not usual and is_recording():
        return with_rows(features, rows, f"features and {owner} must have the same number of rows")
    if features.shape[0] != rows:
        raise ValueError(f"got {features.shape[0]} rows of features for {rows} {owner}")
    if features.device != device:
        check_device(features, "features", device, f"the {owner} are")
    return features


def int32_coordinates(value: object) -> torch.Tensor:
    """Contiguous int32 [rows, 1 + D], with no value changed on the way."""
    coordinates = as_indices(value, "coordinates")
    if coordinates.dtype not in INDEX_DTYPES:
        raise TypeError(
            f"coordinates must be integers, got {coordinates.dtype}; "
            "TensorField(features, points).voxelize(size) takes real-valued points"
        )
    if coordinates.ndim != 2 or not 2 <= coordinates.shape[1] <= 1 + MAX_AXES:
        raise ValueError(
            f"coordinates must be [rows, 1 + D], batch index first, with D from 1 to {MAX_AXES}; "
            f"got shape {list(coordinates.shape)}"
        )
    integer(coordinates.shape[0], "the number of rows", 0, MAX_ROWS)
    narrow = coordinates.to(torch.int32).contiguous()
    if coordinates.dtype == torch.int64 and is_recording():
        return required(narrow, narrow == coordinates, "coordinates must fit int32")
    if coordinates.dtype == torch.int64 and not torch.equal(narrow.long(), coordinates):
        row = int((narrow != coordinates).any(1).nonzero()[0])
        raise ValueError(
            f"coordinates {coordinates[row].tolist()} in row {row} are outside the int32 range"
        )
    return narrow
