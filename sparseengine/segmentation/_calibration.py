"""The int8 copy of a model, calibrated on made-up scenes.

It depends on the model alone, so a scan's labels do not depend on which scans came before it.
"""

from __future__ import annotations

import warnings

import numpy as np

from .._quantization import quantize
from .._quantization.layers import MIN_DEPTH, candidates
from ..fusion import fuse
from ..io import PointCloud
from ._codes import NEVER_CLASSIFIED
from ._features import Patch
from ._model import Segmenter
from ._options import IneffectiveOption
from ._scenes import random_scene
from ._task import RETURNS, Task

_SEEDS = (0, 2, 4, 15)  # Houses, a thinly scanned town, a steep slope, and a dense scan.
_SCENE_SIDE, _FINEST_VOXEL = 104, 0.5  # Of `random_scene`: in voxels, and in metres.


def _patch(seed: int, task: Task) -> Patch:
    """A scene at the model's scale, with attributes that spread as in its training."""
    scene, rng = random_scene(seed), np.random.default_rng(seed)
    middle = scene[scene["classification"] != NEVER_CLASSIFIED]
    own_voxel = float(np.ptp(middle.xyz[:, 0])) / _SCENE_SIDE
    voxel_size = min(task.voxel_size * own_voxel / _FINEST_VOXEL, task.max_voxel_size)
    zoom = voxel_size / own_voxel
    attributes = {name: middle[name] for name in RETURNS}
    for name, (mean, deviation) in task.inputs.items():
        by_class = rng.normal(size=256)[middle["classification"]]
        attributes[name] = mean + deviation * (by_class + rng.normal(size=len(middle)))
    return Patch(PointCloud(middle.xyz * zoom, attributes), voxel_size, scene.xyz * zoom)


def int8_copy(model: Segmenter) -> Segmenter:
    if not candidates(model):
        message = f"--int8 has no effect on a model whose layers have under {MIN_DEPTH} channels"
        warnings.warn(message, IneffectiveOption, stacklevel=2)
        return fuse(model)
    return quantize(model, (model._field([_patch(seed, model.task)]) for seed in _SEEDS))
