"""Base classes, argument handling, and the queries about the installation."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import nn

from ... import __version__
from ..._compat_api import checks, recording

_Function = TypeVar("_Function", bound=Callable[..., Any])

StrideType = Any


class MinkowskiModuleBase(nn.Module):
    """The base of the layers that take and return sparse tensors."""


class MinkowskiNetwork(nn.Module, abc.ABC):
    """A base for networks over `D` spatial axes."""

    def __init__(self, D: int) -> None:
        super().__init__()
        self.D = D

    @abc.abstractmethod
    def forward(self, x: Any) -> Any: ...


def old_spellings(**new_names: str) -> Callable[[_Function], _Function]:
    """Lets a function take the keywords of version 0.4, given here as old=new."""

    def decorate(function: _Function) -> _Function:
        @functools.wraps(function)
        def renaming(*args: Any, **kwargs: Any) -> Any:
            for old in [name for name in kwargs if name in new_names]:
                if new_names[old] in kwargs:
                    raise TypeError(f"got both {new_names[old]} and its old spelling {old}")
                kwargs[new_names[old]] = kwargs.pop(old)
            return function(*args, **kwargs)

        return cast(_Function, renaming)

    return decorate


def checked_dimension(dimension: Any) -> int:
    if dimension is None or dimension == -1:
        raise ValueError("pass dimension=, the number of spatial axes")
    return checks.integer(dimension, "dimension", 1, checks.MAX_AXES)


def _whole(value: Any) -> Any:
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_whole(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def axis_values(value: Any, dimension: int, name: str, low: int = 1) -> tuple[int, ...]:
    """As `per_axis`, but programs also pass whole floats, such as `stride / 2`."""
    return checks.per_axis(value if type(value) is int else _whole(value), dimension, name, low)


def convert_to_int_list(arg: Any, dimension: int) -> list[int]:
    """One integer for each axis."""
    return list(axis_values(arg, dimension, "the argument", -(2**30)))


def convert_to_int_tensor(arg: Any, dimension: int) -> torch.Tensor:
    """One int32 for each axis."""
    return torch.tensor(convert_to_int_list(arg, dimension), dtype=torch.int32)


def floored(values: torch.Tensor) -> torch.Tensor:
    """Integers, with real values rounded down and checked to fit int32."""
    if not values.is_floating_point():
        return values
    whole = values.detach().floor()
    if recording.is_recording():
        fits = (whole >= -(2.0**31)) & (whole < 2.0**31)
        whole = recording.required(whole, fits, "coordinates must be finite and fit int32")
    elif whole.numel():
        low, high = torch.stack(whole.aminmax()).tolist()
        if not -(2**31) <= low <= high < 2**31:
            raise ValueError(
                f"coordinates must be finite and within the int32 range, got {low} to {high}"
            )
    return whole.int()


def site_rows(coordinates: Any) -> torch.Tensor:
    return checks.int32_coordinates(floored(checks.as_tensor(coordinates, "coordinates")))


def is_cuda_available() -> bool:
    return torch.cuda.is_available()


def cuda_version() -> int:
    """The CUDA version of torch, as 12040 for 12.4; -1 without CUDA."""
    if torch.version.cuda is None:
        return -1
    major, minor = map(int, torch.version.cuda.split(".")[:2])
    return 1000 * major + 10 * minor


def get_gpu_memory_info() -> tuple[int, int]:
    """Free and total bytes on the current GPU; zeros without one."""
    return torch.cuda.mem_get_info() if torch.cuda.is_available() else (0, 0)


def print_diagnostics() -> None:
    print(f"MinkowskiEngine API on sparseengine {__version__}, torch {torch.__version__}")


def set_coordinate_map_type(coordinate_map_type: object) -> None:
    """Without effect: a manager holds each set on the device of its coordinates."""


def set_gpu_allocator(backend: object) -> None:
    """A tuning hint without effect: all memory comes from torch."""
