"""Detection ops on plain tensors, under the names and signatures of `mmcv.ops`."""

from ._boxes import box_convert, box_corners
from ._carafe import CARAFE, CARAFEPack, carafe
from ._gather import gather_points, grouping_operation, three_interpolate
from ._neighbours import ball_query, furthest_point_sample, knn, three_nn
from ._nms import (
    batched_nms,
    ml_nms,
    ml_soft_nms,
    nms,
    nms3d,
    nms3d_normal,
    nms_quadri,
    nms_rotated,
    soft_nms,
    soft_nms_rotated,
)
from ._overlap import (
    bbox_overlaps,
    box_iou_quadri,
    box_iou_rotated,
    boxes_iou3d,
    diff_iou_rotated_2d,
    diff_iou_rotated_3d,
)
from ._points_in_boxes import (
    RoIAwarePool3d,
    points_in_boxes_all,
    points_in_boxes_cpu,
    points_in_boxes_part,
    roiaware_pool3d,
)
from ._roi_align import RoIAlign, RoIAlignRotated, roi_align, roi_align_rotated
from ._sample_depthwise import (
    DeformableSampleDepthwise,
    SampleDepthwise,
    deform_sample_depthwise,
    sample_depthwise,
)
from ._voxelize import DynamicScatter, Voxelization, dynamic_scatter, voxelization

__all__ = [
    "CARAFE",
    "CARAFEPack",
    "DeformableSampleDepthwise",
    "DynamicScatter",
    "RoIAlign",
    "RoIAlignRotated",
    "RoIAwarePool3d",
    "SampleDepthwise",
    "Voxelization",
    "ball_query",
    "batched_nms",
    "bbox_overlaps",
    "box_convert",
    "box_corners",
    "box_iou_quadri",
    "box_iou_rotated",
    "boxes_iou3d",
    "carafe",
    "deform_sample_depthwise",
    "diff_iou_rotated_2d",
    "diff_iou_rotated_3d",
    "dynamic_scatter",
    "furthest_point_sample",
    "gather_points",
    "grouping_operation",
    "knn",
    "ml_nms",
    "ml_soft_nms",
    "nms",
    "nms3d",
    "nms3d_normal",
    "nms_quadri",
    "nms_rotated",
    "points_in_boxes_all",
    "points_in_boxes_cpu",
    "points_in_boxes_part",
    "roi_align",
    "roi_align_rotated",
    "roiaware_pool3d",
    "sample_depthwise",
    "soft_nms",
    "soft_nms_rotated",
    "three_interpolate",
    "three_nn",
    "voxelization",
]
