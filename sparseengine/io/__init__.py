"""Point-cloud files (LAS/LAZ, E57, PTX, PLY, PCD, text, rasters, arrays, sweeps); KITTI labels."""

from ._atomic import atomic_write
from ._cloud import PointCloud
from ._files import find_files, read_chunks, read_points, write_points
from ._kitti_calibration import KittiCalibration, read_kitti_calibration
from ._kitti_labels import KittiLabels, read_kitti_labels, write_kitti_labels
from ._open3d import from_open3d, show, to_open3d

__all__ = [
    "KittiCalibration",
    "KittiLabels",
    "PointCloud",
    "atomic_write",
    "find_files",
    "from_open3d",
    "read_chunks",
    "read_kitti_calibration",
    "read_kitti_labels",
    "read_points",
    "show",
    "to_open3d",
    "write_kitti_labels",
    "write_points",
]
