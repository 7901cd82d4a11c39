"""KITTI's label and result files: a line for each object, in the camera's frame."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ._atomic import PathLike, atomic_write
from ._kitti_calibration import (
    KittiCalibration,
    camera_boxes,
    checked_boxes,
    finite_array,
    lidar_boxes,
)
from ._kitti_text import finite_numbers, numbered_lines

__all__ = ["KittiLabels", "read_kitti_labels", "write_kitti_labels"]

_DONT_CARE = "DontCare"
# The numbers of a line, after its class name.
_TRUNCATION, _OCCLUSION, _ALPHA, _SCORE = 0, 1, 2, 14
_IMAGE_BOX, _BOX, _SIZES = slice(3, 7), slice(7, 14), slice(7, 10)
_UNKNOWN = -1
_DONT_CARE_ROW = (-1, -1, -10, 0, 0, 0, 0, -1, -1, -1, -1000, -1000, -1000, -10, 0)


def _is_dont_care(name: str) -> bool:
    return name.lower() == _DONT_CARE.lower()


def _is_plain(name: str) -> bool:
    return name.split() == [name] and name.isprintable() and '"' not in name


def _checked_names(names: Any, count: int) -> np.ndarray:
    if isinstance(names, str) or not hasattr(names, "__iter__"):
        raise TypeError(f"names must be a list with a class name for each box, got {names!r}")
    names = list(names)
    if len(names) != count:
        raise ValueError(f"got {len(names)} names for {count} boxes")
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"names must be strings such as 'Car', got {name!r}")
        if not _is_plain(name):
            raise ValueError(
                "a class name must be one printable word without quotes, because spaces separate "
                f"KITTI's columns; got {str(name)!r}. Join words with '_'"
            )
        if _is_dont_care(name):
            raise ValueError(f"{name} marks a region of the image, not a box; pass dont_care=")
    # Fixed-width strings would cut a longer name that is assigned later.
    return np.array([str(name) for name in names], object)


@dataclass(frozen=True, eq=False)
class KittiLabels:
    """The labelled or detected objects of one KITTI frame.

    Arguments may be lists, arrays or tensors. They are checked, and kept as NumPy arrays.

    Args:
        boxes: Float [M, 7] as (x, y, z, dx, dy, dz, yaw) in the LiDAR frame. z is the centre, dx
            the length, and yaw the heading, from +x towards +y.
        names: The M class names, each a single word such as "Car".
        scores: Float [M] for detections, and None for labels.
        truncation: Float [M], the share of each object outside the image, or -1 if unknown.
        occlusion: Integer [M]: 0 visible, 1 partly hidden, 2 largely hidden, 3 or -1 unknown.
        alpha: Float [M], the heading relative to the camera's line of sight, in radians.
        image_boxes: Float [M, 4] as (left, top, right, bottom), in pixels.
        dont_care: Float [K, 4], rectangles of the image whose objects are not labelled.

    >>> len(KittiLabels([[10, 2, -1, 4, 1.8, 1.5, 0.3]], ["Car"], scores=[0.9]))
    1
    """

    boxes: np.ndarray
    names: np.ndarray
    scores: np.ndarray | None = None
    _: KW_ONLY
    truncation: np.ndarray | None = None
    occlusion: np.ndarray | None = None
    alpha: np.ndarray | None = None
    image_boxes: np.ndarray | None = None
    dont_care: np.ndarray | None = None

    def __post_init__(self) -> None:
        boxes = checked_boxes(self.boxes)
        count = len(boxes)
        checked = {"boxes": boxes, "names": _checked_names(self.names, count)}
        shapes: dict[str, Sequence[int | None]] = {
            **dict.fromkeys(("scores", "truncation", "occlusion", "alpha"), (count,)),
            "image_boxes": (count, 4),
            "dont_care": (None, 4),
        }
        for name, shape in shapes.items():
            if (values := getattr(self, name)) is not None:
                checked[name] = finite_array(values, name, shape)
        if (occlusion := checked.get("occlusion")) is not None:
            if len(bad := occlusion[~_is_occlusion(occlusion)]):
                raise ValueError(f"occlusion must be -1, 0, 1, 2 or 3, got {bad[0]:g}")
            checked["occlusion"] = occlusion.astype(np.int64)
        for name, values in checked.items():
            object.__setattr__(self, name, values)

    def __len__(self) -> int:
        return len(self.boxes)


def _is_occlusion(values: np.ndarray) -> np.ndarray:
    return np.isin(values, range(_UNKNOWN, 4))


def _check_calibration(calibration: object) -> None:
    if not isinstance(calibration, KittiCalibration):
        raise TypeError(
            "calibration must be a KittiCalibration, as read_kitti_calibration gives it; "
            f"got {type(calibration).__name__}"
        )


def _rows(path: Path) -> Iterator[tuple[int, str, np.ndarray]]:
    for number, line in numbered_lines(path):
        name, *words = line.split()
        if len(words) not in (_SCORE, _SCORE + 1):
            raise ValueError(
                f"line {number}: has {len(words) + 1} columns, but a KITTI object has 15, or 16 "
                f"with a score, with spaces between them: {line[:40]!r}"
            )
        if not _is_plain(name):
            raise ValueError(f"line {number}: {name[:40]!r} is not a plain class name")
        yield number, name, finite_numbers(words, number)


def _read(path: Path, calibration: KittiCalibration) -> KittiLabels:
    names: list[str] = []
    rows: list[np.ndarray] = []
    regions = []
    for number, name, row in _rows(path):
        if _is_dont_care(name):
            regions.append(row[_IMAGE_BOX])
            continue
        if rows and len(row) != len(rows[0]):
            raise ValueError(
                f"line {number}: has {len(row) + 1} columns, but the objects before it have "
                f"{len(rows[0]) + 1}; all or none must have a score"
            )
        if not _is_occlusion(row[_OCCLUSION]):
            raise ValueError(
                f"line {number}: the occlusion in column 3 must be -1, 0, 1, 2 or 3, "
                f"got {row[_OCCLUSION]:g}"
            )
        if (row[_SIZES] <= 0).any():
            raise ValueError(
                f"line {number}: {name} has no 3D box; its height, width and length must be "
                f"positive, got {row[_SIZES].tolist()}"
            )
        names.append(name)
        rows.append(row)
    table = np.array(rows) if rows else np.empty((0, _SCORE))
    return KittiLabels(
        lidar_boxes(table[:, _BOX], calibration),
        np.array(names, str),
        table[:, _SCORE] if table.shape[1] > _SCORE else None,
        truncation=table[:, _TRUNCATION],
        occlusion=table[:, _OCCLUSION],
        alpha=table[:, _ALPHA],
        image_boxes=table[:, _IMAGE_BOX],
        dont_care=np.array(regions),
    )


def read_kitti_labels(path: PathLike, calibration: KittiCalibration) -> KittiLabels:
    """Read a file of KITTI's `label_2` folder, or a result file, as boxes in the LiDAR frame.

    Args:
        path: A text file with 15 columns, or 16 with scores. An empty file has no objects.
        calibration: That of the same frame.

    Returns:
        The objects in the file's order, with z at the centre of each box. `DontCare` lines have no
        3D box, and go to `dont_care`. `scores` is None unless an object has one; no other member
        is.

    Raises:
        ValueError: With the path, the line and the cause, if a line is damaged.
    """
    _check_calibration(calibration)
    try:
        return _read(Path(path), calibration)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def _table(labels: KittiLabels, calibration: KittiCalibration) -> np.ndarray:
    table = np.full((len(labels), _SCORE + (labels.scores is not None)), float(_UNKNOWN))
    table[:, _BOX] = camera_boxes(labels.boxes, calibration)
    x, _, z, rotation = table[:, _SIZES.stop : _BOX.stop].T
    table[:, _ALPHA] = (rotation - np.arctan2(x, z) + np.pi) % (2 * np.pi) - np.pi
    table[:, _IMAGE_BOX] = calibration.image_boxes(labels.boxes).round(2)
    # The change of frame leaves noise, which would turn a 0 into 1e-17.
    for computed in (_ALPHA, slice(_SIZES.stop, _BOX.stop)):
        table[:, computed] = table[:, computed].round(6) + 0.0
    members: list[tuple[int | slice, np.ndarray | None]] = [
        (_TRUNCATION, labels.truncation),
        (_OCCLUSION, labels.occlusion),
        (_ALPHA, labels.alpha),
        (_IMAGE_BOX, labels.image_boxes),
        (_SCORE, labels.scores),
    ]
    for column, given in members:
        if given is not None:
            table[:, column] = given
    return table


def write_kitti_labels(path: PathLike, labels: KittiLabels, calibration: KittiCalibration) -> None:
    """Write objects in KITTI's format: as results if they have scores, and else as labels.

    The file appears whole or not at all. Each box gets a line. One that is out of view gets an
    image box of zeros, which KITTI's evaluation ignores as too small.

    Args:
        path: The text file to write.
        labels: The objects. If `alpha` or `image_boxes` is None, it is computed from the boxes.
            If `truncation` or `occlusion` is None, it is written as -1.
        calibration: That of the same frame.

    >>> import tempfile
    >>> pose = [[0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0], [0, 0, 0, 1]]
    >>> camera = KittiCalibration(pose, [[700, 0, 600, 0], [0, 700, 180, 0], [0, 0, 1, 0]])
    >>> found = KittiLabels([[12, 0, -1, 4, 2, 2, 0]], ["Car"], scores=[0.9])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     write_kitti_labels(f"{folder}/000000.txt", found, camera)
    ...     print(Path(folder, "000000.txt").read_text().strip())
    Car -1 -1 -1.570796 530 180 670 320 2 2 4 0 2 12 -1.570796 0.9
    """
    if not isinstance(labels, KittiLabels):
        raise TypeError(f"labels must be a KittiLabels, got {type(labels).__name__}")
    _check_calibration(calibration)
    # Arrays can be changed in place, so the copy checks them again.
    labels = replace(labels)
    table = _table(labels, calibration)
    rows = list(zip(labels.names, table, strict=True))
    for region in () if labels.dont_care is None else labels.dont_care:
        row = np.array(_DONT_CARE_ROW[: table.shape[1]], float)
        row[_IMAGE_BOX] = region
        rows.append((_DONT_CARE, row))
    with atomic_write(path) as file:
        for name, row in rows:
            file.write(f"{name} {' '.join(f'{value:.9g}' for value in row)}\n".encode())
