"""What a model labels, and what it expects of a scan."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ..io import PointCloud

IGNORED = -1
RETURNS = ("return_number", "number_of_returns")
SPACINGS_PER_VOXEL = 1.3


@dataclasses.dataclass(frozen=True)
class Task:
    """All that it takes, beside the weights, to rebuild a model and use it."""

    classes: dict[str, list[int]]  # the label codes of each class; the first is written
    label: str  # the attribute that holds them
    voxel_size: float  # the smallest
    inputs: dict[str, list[float]]  # the mean and deviation of each attribute used
    widths: list[int]  # 2 L + 1 for L levels
    max_voxel_size: float
    uses_returns: bool  # beside `inputs`
    densities: list[float] | None  # the least and most points per square metre in training
    network: str = "unet"

    def voxel_size_at(self, density: float) -> float:
        """A little over the point spacing, so that surfaces stay connected at every density."""
        wanted = SPACINGS_PER_VOXEL / math.sqrt(density) if density else 0
        return min(max(wanted, self.voxel_size), self.max_voxel_size)

    @property
    def attributes(self) -> list[str]:
        return [*self.inputs, *(RETURNS if self.uses_returns else ())]


def has_numbers(cloud: PointCloud, name: str) -> bool:
    return name in cloud and cloud[name].ndim == 1 and cloud[name].dtype.kind in "biuf"


def numbers(cloud: PointCloud, name: str) -> np.ndarray:
    """An attribute that must be there, with one number per point."""
    if not has_numbers(cloud, name):
        raise ValueError(
            f"{cloud.source or 'a scan'} has no attribute {name!r} with a number per point; "
            f"it has: {', '.join(cloud.attributes) or 'none'}"
        )
    return cloud[name]


def class_indices(codes: np.ndarray, classes: Mapping[str, Sequence[int]]) -> np.ndarray:
    indices = np.full(len(codes), IGNORED, np.int16)
    for index, members in enumerate(classes.values()):
        indices[np.isin(codes, members)] = index
    return indices


def check_classes(classes: Mapping[str, Sequence[int]]) -> dict[str, list[int]]:
    if not all(isinstance(codes, Iterable) for codes in classes.values()):
        raise TypeError(f"classes must give a list of codes for each name, got {classes}")
    checked = {str(name): [operator.index(c) for c in codes] for name, codes in classes.items()}
    codes = [code for members in checked.values() for code in members]
    if not all(checked.values()) or len(set(codes)) < len(codes):
        raise ValueError(f"each class needs codes of its own, got {checked}")
    if any(abs(code) >= 2**31 for code in codes):
        raise ValueError(f"class codes must fit in 32 bits, got {checked}")
    return checked
