"""How well a scan fits what a model was trained on."""

from __future__ import annotations

import warnings
from collections.abc import Iterator

import numpy as np

from . import _version1
from ._outline import Outline
from ._source import Reading, Source, Summary
from ._task import RETURNS, Task, numbers

_SPARSER, _DENSER = 2, 8  # factors beyond the training densities that get a warning
_LEAST_COLUMNS = 150  # of voxels; fewer give the network no context
_FAR = 3  # deviations between a scan's mean and that in training
_NARROWER = 30  # as when 8-bit values meet a model of 16-bit ones


def require_inputs(task: Task, source: Source) -> None:
    """Only version 1 models have not learnt to do without their attributes."""
    for name in task.inputs if task.network == _version1.NETWORK else ():
        numbers(source.sample, name)


def scale_for(task: Task, source: Source, reading: Reading) -> tuple[np.ndarray, bool]:
    """The factors that bring a scan to the model's units, and whether its own are known."""
    scale = source.scale()
    if scale is None:
        return np.ones(3), False
    if task.network == _version1.NETWORK and not (reading.units or reading.z_units):
        if np.any(scale != 1):
            message = (
                f"{source.name}: is not in metres, and a version 1 checkpoint does not record its "
                "units; the scan is taken as it is, unless --units converts it to metres"
            )
            warnings.warn(message, stacklevel=2)
        return np.ones(3), True
    return scale, True


def inputs_to_use(task: Task, summary: Summary) -> list[str]:
    return task.attributes if task.network == _version1.NETWORK else summary.recorded()


def differences(task: Task, summary: Summary, outline: Outline) -> Iterator[str]:
    """A sentence for each way in which the scan is far from the training data."""
    if not (density := outline.density):
        return
    # Scans from the ground, which a fixed voxel suggests, differ more from one to the next.
    leeway = 4 if task.voxel_size == task.max_voxel_size else 1
    least, most = task.densities or (0, np.inf)
    if outline.area <= _LEAST_COLUMNS * task.voxel_size**2:
        yield f"it covers only a few voxels of {task.voxel_size} m; check the units and the model"
    elif not least / _SPARSER / leeway <= density <= most * _DENSER * leeway:
        yield (
            f"its density, {density:.3g} points per square metre, is far from the "
            f"{least:.3g} to {most:.3g} that the model was trained on; "
            "check the units and the result"
        )
    recorded = summary.recorded()
    if missing := [name for name in task.attributes if name not in recorded]:
        names = [
            "return numbers" if name == RETURNS[0] else name
            for name in missing
            if name != RETURNS[1]
        ]
        yield f"has no {' or '.join(names or missing)}, so the labels may be less accurate"
    for name, (mean, deviation) in task.inputs.items():
        spread = summary.spreads[name]
        is_far = abs(spread.mean - mean) > _FAR * deviation
        if name in recorded and (is_far or spread.deviation * _NARROWER < deviation):
            yield (
                f"its {name} (mean {spread.mean:.4g}, deviation {spread.deviation:.4g}) is far "
                f"from that in training ({mean:.4g}, {deviation:.4g}); it may be on another scale"
            )
