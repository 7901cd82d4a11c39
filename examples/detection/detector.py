"""A model with its class names, and its checkpoint."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from sparseengine import io
from sparseengine.models import BevDetector

SCORED_ABOVE = 0.05  # Average precision needs the doubtful boxes too.

_FORMAT = "sparseengine detector 2"
_WEIGHTS_ONLY_FORMAT = "sparseengine detector 1"  # Of a default BevDetector, on synthetic cars.


class Found(NamedTuple):
    boxes: Tensor  # [K, 7], best first.
    scores: Tensor  # [K]
    labels: Tensor  # [K], indices of class names.

    def where(self, mask: Tensor) -> Found:
        return Found(*(part[mask] for part in self))


class Detector(NamedTuple):
    model: BevDetector
    classes: Sequence[str] = ("Car",)
    is_synthetic: bool = True
    trained_on: Sequence[str] = ()  # The identities of real frames.

    @torch.inference_mode()
    def find(self, points: Tensor, least_score: float) -> Found:
        maps = self.model.eval()([points.to(next(self.model.parameters()).device)])
        [found] = self.model.decode(maps, least_score)
        return Found(*(part.cpu() for part in found))

    def save(self, path: Path) -> None:
        settings = "voxel_size", "point_range", "full_heading"
        stored = {
            "format": _FORMAT,
            "weights": self.model.state_dict(),
            "settings": {name: getattr(self.model, name) for name in settings},
            "classes": list(self.classes),
            "is_synthetic": self.is_synthetic,
            "trained_on": list(self.trained_on),
        }
        with io.atomic_write(path) as file:
            torch.save(stored, file)


def load_detector(path: Path) -> Detector:
    with path.open("rb") as file:
        try:
            stored = torch.load(file, map_location="cpu", weights_only=True)
            if stored["format"] == _WEIGHTS_ONLY_FORMAT:
                detector = Detector(BevDetector())
            elif stored["format"] == _FORMAT:
                model = BevDetector(classes=len(stored["classes"]), **stored["settings"])
                detector = Detector(model, *(stored[name] for name in Detector._fields[1:]))
            else:
                raise ValueError(stored["format"])
            detector.model.load_state_dict(stored["weights"])
        except Exception as error:  # A damaged file fails in many ways inside torch.
            raise ValueError(f"{path} is damaged, or is no checkpoint of this script") from error
    return detector
