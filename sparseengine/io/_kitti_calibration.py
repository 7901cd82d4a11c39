"""KITTI's calib files: where the camera is, and what it sees."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .._arguments import per_axis
from ._atomic import PathLike
from ._cloud import PointCloud, as_array
from ._kitti_text import finite_numbers, numbered_lines

__all__ = [
    "KittiCalibration",
    "camera_boxes",
    "checked_boxes",
    "finite_array",
    "lidar_boxes",
    "read_kitti_calibration",
]

# Each matrix under its name in the object benchmark, with its shape.
_SHAPES = {"P2": (3, 4), "R0_rect": (3, 3), "Tr_velo_to_cam": (3, 4), "Tr": (3, 4)}
_OTHER_NAMES = {
    "p_rect_02": "P2",
    "r_rect": "R0_rect",
    "r_rect_00": "R0_rect",
    "tr_velo_cam": "Tr_velo_to_cam",
}
_KEYS = {key.lower(): key for key in _SHAPES} | _OTHER_NAMES
_USUAL_IMAGE_SIZE = (1242, 375)
_NEAREST_DEPTH = 0.01
_MAX_TILT_DEGREES = 45
_CORNERS = np.array(list(itertools.product((-0.5, 0.5), repeat=3)))
_EDGES = np.array([(a, a | bit) for a in range(8) for bit in (1, 2, 4) if not a & bit])


def finite_array(values: Any, name: str, shape: Sequence[int | None]) -> np.ndarray:
    """A float64 copy. A first size of None is any size."""
    try:
        array = np.array(as_array(values), np.float64)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be an array of numbers") from None
    if array.shape == (0,) and not shape[0]:
        array = array.reshape(0, *(size or 0 for size in shape[1:]))
    if array.ndim != len(shape) or any(
        want not in (None, size) for want, size in zip(shape, array.shape, strict=True)
    ):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} must have shape [{wanted}], got {list(array.shape)}")
    if len(bad := np.argwhere(~np.isfinite(array))):
        raise ValueError(f"{name} must be finite, but row {bad[0, 0]} is {array[bad[0, 0]]}")
    return array


def checked_boxes(values: Any) -> np.ndarray:
    boxes = finite_array(values, "boxes", (None, 7))
    if len(bad := np.flatnonzero((boxes[:, 3:6] <= 0).any(1))):
        raise ValueError(f"boxes must have positive sizes, but row {bad[0]} is {boxes[bad[0]]}")
    return boxes


def _transformed(points: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    # Not a BLAS product, whose threads would compete with torch's in a training loop.
    return np.einsum("...j,ij->...i", points, matrix[:3, :3]) + matrix[:3, 3]


@dataclass(frozen=True, eq=False)
class KittiCalibration:
    """The left colour camera of a KITTI frame, as `read_kitti_calibration` gives it.

    Args:
        lidar_to_camera: Float [4, 4], from the LiDAR frame to the rectified camera frame, where x
            points right, y down and z forward. It is `R0_rect` times `Tr_velo_to_cam`.
        projection: Float [3, 4], from that frame to pixels. It is `P2`.
        image_size: The image's width and height in pixels.

    >>> pose = [[0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0], [0, 0, 0, 1]]
    >>> camera = KittiCalibration(pose, [[700, 0, 600, 0], [0, 700, 180, 0], [0, 0, 1, 0]])
    >>> camera.in_view([[10, 0, 0], [-10, 0, 0]]).tolist()
    [True, False]
    >>> camera.image_boxes([[11, 0, 0, 2, 2, 2, 0]]).round().tolist()
    [[530.0, 110.0, 670.0, 250.0]]
    """

    lidar_to_camera: np.ndarray
    projection: np.ndarray
    image_size: tuple[int, ...] = _USUAL_IMAGE_SIZE

    def __post_init__(self) -> None:
        pose = finite_array(self.lidar_to_camera, "lidar_to_camera", (4, 4))
        projection = finite_array(self.projection, "projection", (3, 4))
        turn = pose[:3, :3]
        is_rotation = np.allclose(turn @ turn.T, np.eye(3), atol=0.02) and np.linalg.det(turn) > 0
        if not is_rotation or not np.allclose(pose[3], [0, 0, 0, 1]):
            raise ValueError(
                "lidar_to_camera (R0_rect times Tr_velo_to_cam) must be a rotation and a shift, "
                f"got {pose.round(3).tolist()}"
            )
        tilt = np.degrees(np.arccos(np.clip(-turn[1, 2], -1, 1)))
        if tilt > _MAX_TILT_DEGREES:
            raise ValueError(
                f"the camera's y axis is {tilt:.0f} degrees from the LiDAR's -z, so a box cannot "
                "be upright in both frames; check Tr_velo_to_cam"
            )
        if np.linalg.matrix_rank(projection[:, :3]) < 3:
            raise ValueError(f"projection (P2) is singular: {projection.tolist()}")
        object.__setattr__(self, "lidar_to_camera", pose)
        object.__setattr__(self, "projection", projection)
        object.__setattr__(self, "image_size", per_axis(self.image_size, 2, "image_size"))

    def in_view(self, points: Any) -> np.ndarray:
        """Tell which points the camera sees, which is where KITTI has labels.

        Args:
            points: A point cloud, or float [N, 3 or more] that start with x, y and z, in the LiDAR
                frame.

        Returns:
            Bool [N]: whether each point lies in front of the camera and within the image.
        """
        points = points.xyz if isinstance(points, PointCloud) else as_array(points)
        if points.ndim != 2 or points.shape[1] < 3:
            raise ValueError(f"points must have shape [N, 3 or more], got {list(points.shape)}")
        u, v, depth = _transformed(points[:, :3], self.projection @ self.lidar_to_camera).T
        width, height = self.image_size
        return (u >= 0) & (u < width * depth) & (v >= 0) & (v < height * depth)

    def image_boxes(self, boxes: Any) -> np.ndarray:
        """Project 3D boxes into the image.

        Args:
            boxes: Float [M, 7] as (x, y, z, dx, dy, dz, yaw) in the LiDAR frame, z at the centre.

        Returns:
            Float64 [M, 4] as (left, top, right, bottom): the rectangle around the part of each box
            that lies in front of the camera, clipped to the image. It is all 0 for a box out of
            view.
        """
        corners = _transformed(_corners(camera_boxes(checked_boxes(boxes), self)), self.projection)
        # A corner behind the camera would land on the wrong side, so edges end at a near plane.
        starts, ends = corners[:, _EDGES[:, 0]], corners[:, _EDGES[:, 1]]
        before, after = starts[..., 2:] - _NEAREST_DEPTH, ends[..., 2:] - _NEAREST_DEPTH
        crosses = (before < 0) != (after < 0)
        cuts = starts + (ends - starts) * before / np.where(crosses, before - after, np.inf)
        outline = np.concatenate([corners, cuts], 1)
        counts = np.concatenate([corners[..., 2:] >= _NEAREST_DEPTH, crosses], 1)
        pixels = outline[..., :2] / np.maximum(outline[..., 2:], _NEAREST_DEPTH)
        last = np.subtract(self.image_size, 1)
        low = np.where(counts, pixels, np.inf).min(1).clip(0, last)
        high = np.where(counts, pixels, -np.inf).max(1).clip(0, last)
        return np.where((low < high).all(1, keepdims=True), np.hstack([low, high]), 0.0)


def _corners(rows: np.ndarray) -> np.ndarray:
    """[M, 8, 3] in the camera frame, of rows as `camera_boxes` gives them."""
    height, width, length, x, y, z, angle = rows.T[..., None]
    along, up, across = _CORNERS[:, 0] * length, _CORNERS[:, 1] + 0.5, _CORNERS[:, 2] * width
    cos, sin = np.cos(angle), np.sin(angle)
    return np.stack(
        [x + along * cos + across * sin, y - up * height, z - along * sin + across * cos], -1
    )


def _heading_map(calibration: KittiCalibration) -> np.ndarray:
    """Takes (cos, sin) of rotation_y to the heading's x and y in the LiDAR frame.

    One matrix serves both ways, so they undo each other although the two frames are tilted.
    """
    return np.linalg.inv(calibration.lidar_to_camera)[:2, [0, 2]] * [1, -1]


def _mapped_angles(angles: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    x, y = matrix @ np.stack([np.cos(angles), np.sin(angles)])
    return np.arctan2(y, x)


def lidar_boxes(rows: np.ndarray, calibration: KittiCalibration) -> np.ndarray:
    """From a label's (height, width, length, x, y, z of the bottom face, rotation_y)."""
    centers = rows[:, 3:6] - rows[:, :1] * [0, 0.5, 0]
    centers = _transformed(centers, np.linalg.inv(calibration.lidar_to_camera))
    yaws = _mapped_angles(rows[:, 6], _heading_map(calibration))
    return np.column_stack([centers, rows[:, 2::-1], yaws])


def camera_boxes(boxes: np.ndarray, calibration: KittiCalibration) -> np.ndarray:
    """The inverse of `lidar_boxes`."""
    bottoms = _transformed(boxes[:, :3], calibration.lidar_to_camera) + boxes[:, 5:6] * [0, 0.5, 0]
    angles = _mapped_angles(boxes[:, 6], np.linalg.inv(_heading_map(calibration)))
    return np.column_stack([boxes[:, 5:2:-1], bottoms, angles])


def _matrices(path: Path) -> dict[str, np.ndarray]:
    found: dict[str, np.ndarray] = {}
    for number, line in numbered_lines(path):
        name, *words = line.replace(":", " ", 1).split() or [""]
        if (key := _KEYS.get(name.lower())) is None:
            continue
        rows, columns = _SHAPES[key]
        if len(words) != rows * columns:
            raise ValueError(
                f"line {number}: {name} has {len(words)} values, but needs {rows * columns} with "
                "spaces between them"
            )
        matrix = np.eye(4)
        matrix[:rows, :columns] = finite_numbers(words, number).reshape(rows, columns)
        if not np.array_equal(found.setdefault(key, matrix), matrix):
            raise ValueError(f"line {number}: {name} is given again, with other values")
    # The odometry benchmark's Tr leads to the rectified frame already.
    if "Tr" in found and "Tr_velo_to_cam" not in found:
        found = {"R0_rect": np.eye(4), "Tr_velo_to_cam": found["Tr"]} | found
    if missing := [key for key in _SHAPES if key not in found and key != "Tr"]:
        raise ValueError(f"has no line that starts with {' or '.join(missing)}")
    return found


def read_kitti_calibration(
    path: PathLike, *, image_size: Sequence[int] = _USUAL_IMAGE_SIZE
) -> KittiCalibration:
    """Read a file of KITTI's `calib` folder.

    Args:
        path: A text file with `P2`, `R0_rect` and `Tr_velo_to_cam`, or the names that the tracking
            and odometry benchmarks give them. Other lines are skipped.
        image_size: The width and height of the frame's image, which the file does not state. The
            default is KITTI's most common size; its others are up to 18 pixels narrower.

    Returns:
        The calibration of the left colour camera.

    Raises:
        ValueError: With the path and the cause, if a matrix is missing or damaged.
    """
    size = per_axis(image_size, 2, "image_size")
    try:
        found = _matrices(Path(path))
        return KittiCalibration(found["R0_rect"] @ found["Tr_velo_to_cam"], found["P2"][:3], size)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
