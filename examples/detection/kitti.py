"""A folder in the layout of KITTI's object benchmark."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from sparseengine import io, ops

from .augmenting import moved
from .detector import Detector
from .training import Sample

CLASSES = ("Car", "Pedestrian", "Cyclist")
RANGE = (0.0, -40.0, -3.0, 70.4, 40.0, 1.0)
VOXEL_SIZE = (0.2, 0.2, 0.25)

_POINT_BYTES = 16
_MAX_TURN = math.pi / 8
_MAX_SCALING = 0.05


class Frame(NamedTuple):
    """Everything but the points, which are read when they are needed."""

    sweep: Path
    calibration: io.KittiCalibration
    objects: io.KittiLabels | None  # None in a folder without labels.
    all_around: bool  # Whether the labels also cover what the camera does not see.

    @property
    def name(self) -> str:
        return self.sweep.stem

    @property
    def identity(self) -> str:
        """Names alone recur in other folders, such as KITTI's `testing`."""
        return f"{self.name}:{self.sweep.stat().st_size}"

    def points(self) -> Tensor:
        cloud = io.read_points(self.sweep)
        seen = cloud if self.all_around else cloud[self.calibration.in_view(cloud)]
        return torch.from_numpy(seen.xyz).float()

    def covers(self, boxes: Tensor) -> Tensor:
        """Whether each box lies, at least in part, where objects are labelled."""
        return torch.from_numpy(self.calibration.image_boxes(boxes).any(1) | self.all_around)

    def truth(self, classes: Sequence[str]) -> tuple[Tensor, Tensor]:
        """The boxes of these classes, in any letter case, and the index of each one's class."""
        if self.objects is None:
            return torch.zeros(0, 7), torch.zeros(0, dtype=torch.int64)
        indices = {name.lower(): index for index, name in enumerate(classes)}
        labels = torch.tensor([indices.get(name.lower(), -1) for name in self.objects.names]).long()
        return torch.from_numpy(self.objects.boxes).float()[labels >= 0], labels[labels >= 0]


class Folder:
    def __init__(self, path: Path, all_around: bool = False) -> None:
        places = [place for place in (path, path / "training") if (place / "velodyne").is_dir()]
        if not places:
            raise FileNotFoundError(f"{path} has no folder velodyne or training/velodyne")
        self.root, self.all_around = places[0], all_around
        self.has_labels = (self.root / "label_2").is_dir()
        self.sweeps = {
            sweep.stem: sweep
            for sweep in sorted((self.root / "velodyne").iterdir())
            if sweep.suffix.lower() == ".bin" and not sweep.name.startswith(".")
        }
        if not self.sweeps:
            raise FileNotFoundError(f"{self.root / 'velodyne'} holds no .bin sweeps")

    def frame(self, name: str) -> Frame:
        sweep = self.sweeps[name]
        if not (size := sweep.stat().st_size) or size % _POINT_BYTES:
            raise ValueError(f"{sweep} is cut off: {size} bytes are not rows of four float32")
        path, image = self._file("calib", name), self.root / "image_2" / f"{name}.png"
        if image.is_file():
            with Image.open(image) as picture:
                calibration = io.read_kitti_calibration(path, image_size=picture.size)
        else:
            calibration = io.read_kitti_calibration(path)
        objects = None
        if self.has_labels:
            objects = io.read_kitti_labels(self._file("label_2", name), calibration)
        return Frame(sweep, calibration, objects, self.all_around)

    def _file(self, kind: str, name: str) -> Path:
        if not (path := self.root / kind / f"{name}.txt").is_file():
            raise FileNotFoundError(f"{path} is missing; {self.sweeps[name]} needs it")
        return path

    def listed(self, path: Path) -> list[str]:
        """The frames of a split list such as ImageSets/val.txt, which has a name on each line."""
        # A spreadsheet drops leading zeros.
        known = {name.lstrip("0"): name for name in self.sweeps} | {n: n for n in self.sweeps}
        names = []
        text = path.read_text(encoding="utf-8-sig", errors="replace")
        for number, line in enumerate(text.splitlines(), 1):
            if word := line.strip():
                name = known.get(word) or known.get(word.lstrip("0"))
                if name is None:
                    raise ValueError(
                        f"{path}: line {number}: {word[:40]!r} is no frame of {self.root}; a split "
                        f"list is UTF-8 text with a name such as {min(self.sweeps)} on each line"
                    )
                names.append(name)
        if not names:
            raise ValueError(f"{path} lists no frames")
        return list(dict.fromkeys(names))

    def split(
        self, train_list: Path | None, val_list: Path | None, hold_out: float
    ) -> tuple[list[str], list[str]]:
        """The frames to train on and to score. Where none are held out, the two are the same."""
        scored = self.listed(val_list) if val_list else []
        training = self.listed(train_list) if train_list else _without(list(self.sweeps), scored)
        if hold_out:
            scored = training[-max(1, round(hold_out * len(training))) :]
            training = _without(training, scored)
        return training, scored or training


def _without(names: Sequence[str], others: Sequence[str]) -> list[str]:
    left_out = set(others)
    return [name for name in names if name not in left_out]


def in_range(boxes: Tensor, bounds: Sequence[float]) -> Tensor:
    """Whether each box has its centre over the bird's-eye view, and reaches into its heights."""
    low, high = torch.tensor(bounds).view(2, 3)
    reach = boxes[:, 3:6] * torch.tensor([0, 0, 0.5])
    return ((boxes[:, :3] + reach >= low) & (boxes[:, :3] - reach < high)).all(1)


def points_inside(points: Tensor, boxes: Tensor) -> Tensor:
    return ops.points_in_boxes_all(points[None], boxes[None], "center")[0].sum(0)


def check_trainable(frames: Sequence[Frame], detector: Detector, needed: Sequence[str]) -> None:
    """Raise if there is nothing to learn, or if one of the `needed` classes never occurs."""
    counts = Counter(str(name) for f in frames if f.objects for name in f.objects.names)
    present = ", ".join(f"{name} ({count})" for name, count in counts.most_common()) or "nothing"
    lower = {name.lower() for name in counts}
    if absent := [name for name in needed if name.lower() not in lower]:
        raise ValueError(f"no training frame has a {absent[0]}; they have {present}")
    bounds = detector.model.point_range
    if not any(in_range(frame.truth(detector.classes)[0], bounds).any() for frame in frames):
        raise ValueError(
            f"no training frame has a {' or '.join(detector.classes)} within {bounds}; they have "
            f"{present}. See --classes and --range"
        )


def samples(
    frames: Sequence[Frame], detector: Detector, rng: np.random.Generator, augment: bool
) -> Iterator[Sample]:
    """Endless shuffled passes over the frames."""
    while True:
        for index in rng.permutation(len(frames)):
            points, (boxes, labels) = frames[index].points(), frames[index].truth(detector.classes)
            if augment:
                angle, mirror = rng.uniform(-_MAX_TURN, _MAX_TURN), float(rng.choice([-1, 1]))
                scale = 1 + rng.uniform(-_MAX_SCALING, _MAX_SCALING)
                points, boxes = moved(points, boxes, angle, mirror, scale)
            points = points[detector.model.voxelize(points)[:, 0] >= 0]
            # A box without points would teach the model to guess.
            usable = in_range(boxes, detector.model.point_range) & (
                points_inside(points, boxes) > 0
            )
            yield Sample(points, boxes[usable], labels[usable])
