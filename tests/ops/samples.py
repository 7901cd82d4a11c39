"""Seeded inputs, and one valid call of every op."""

import math
from dataclasses import dataclass, field

import torch

from sparseengine import ops


def uniform(low, high, *shape, seed=0, dtype=torch.float64):
    low, high = torch.tensor(low, dtype=dtype), torch.tensor(high, dtype=dtype)
    noise = torch.rand(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)
    return low + (high - low) * noise


def integers(high, *shape, seed=0):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(seed))


def upright(count, extent=12, seed=0):
    return (
        uniform([0, 0, 1, 1], [extent, extent, 8, 8], count, 4, seed=seed)
        .view(-1, 2, 2)
        .cumsum(1)
        .flatten(1)
    )


def rotated(count, extent=12, seed=0):
    return uniform([0, 0, 1, 1, -7], [extent, extent, 8, 8, 7], count, 5, seed=seed)


def solid(count, extent=6, seed=0):
    return uniform([0, 0, 0, 2, 2, 2, -7], [extent, extent, 2, 8, 8, 5, 7], count, 7, seed=seed)


def quadri(count, extent=12, seed=0):
    """Convex: four points on a circle, in order."""
    circle = uniform([0, 0, 1], [extent, extent, 5], count, 3, seed=seed)
    angles = uniform(0, 2 * math.pi, count, 4, seed=seed + 100).sort(1).values
    spokes = torch.stack([angles.cos(), angles.sin()], -1) * circle[:, 2, None, None]
    return (circle[:, None, :2] + spokes).flatten(1)


def noise(*shape, seed=0):
    return uniform(-1, 1, *shape, seed=seed)


@dataclass
class Call:
    op: str
    arguments: dict
    differentiable: tuple = field(default=())

    def prepared(self, device="cpu", dtype=torch.float32, convert=lambda tensor: tensor):
        def prepare(name, value):
            if not isinstance(value, torch.Tensor):
                return value
            value = value.to(device, dtype if value.is_floating_point() else None, copy=True)
            return convert(value).requires_grad_(name in self.differentiable)

        return {name: prepare(name, value) for name, value in self.arguments.items()}

    def results(self, arguments, function=None):
        """The op's results, followed by its gradients."""
        result = (function or getattr(ops, self.op))(**arguments)
        results = list(result) if isinstance(result, tuple) else [result]
        if self.differentiable:
            upstream = (noise(*results[0].shape, seed=9) * 16).round().to(results[0]) / 16
            inputs = [arguments[name] for name in self.differentiable]
            results += torch.autograd.grad(results[0], inputs, upstream)
        return [tensor.detach() for tensor in results]


def make_calls(n=12, channels=4):
    """`n` is the number of boxes or points, and limits the number of images."""
    scores, labels, images = uniform(0, 1, n, seed=3), integers(3, n), min(n, 2)
    image, cloud = noise(images, channels, 5, 6), uniform(0, 6, 2, n, 3, seed=4)
    rois = torch.cat([integers(2, n, 1), upright(n, 4) - 1], 1)
    turned_rois = torch.cat([integers(2, n, 1), rotated(n, 6)], 1)
    features = noise(2, channels, 7)
    halves = torch.tensor([n // 3, n - n // 3])
    grid = dict(points=uniform(-1, 5, n, 4), voxel_size=[2, 2, 4], coors_range=[0, 0, 0, 4, 4, 4])
    ranked = dict(scores=scores, iou_threshold=0.1)
    ball = dict(min_radius=0.5, max_radius=3.0, sample_num=3)
    kernel = dict(
        input=image,
        rotation=noise(images, 36, 5, 6, seed=1),
        weight=noise(channels, 1, 4, 4),
        rotation_groups=2,
    )
    pooled = dict(
        rois=solid(n),
        pts=uniform(0, 6, 5 * n, 3),
        pts_feature=noise(5 * n, channels),
        out_size=(2, 1, 2),
        max_pts_per_voxel=4,
    )
    scattered = dict(
        feats=noise(n, channels), coors=integers(3, n, 2).int() - (labels == 0).int()[:, None]
    )
    calls = {
        "bbox_overlaps": (
            dict(bboxes1=upright(n), bboxes2=upright(5, seed=1), mode="giou"),
            "bboxes1 bboxes2",
        ),
        "box_iou_rotated": (
            dict(bboxes1=rotated(n), bboxes2=rotated(5, seed=1), clockwise=False),
            "",
        ),
        "box_iou_quadri": (dict(bboxes1=quadri(5), bboxes2=quadri(n, seed=1), mode="iof"), ""),
        "boxes_iou3d": (dict(boxes_a=solid(n), boxes_b=solid(5, seed=1), z_origin="bottom"), ""),
        "diff_iou_rotated_2d": (
            dict(box1=rotated(n, 3)[None], box2=rotated(n, 3, 1)[None]),
            "box1 box2",
        ),
        "diff_iou_rotated_3d": (
            dict(box3d1=solid(n)[None], box3d2=solid(n, seed=1)[None]),
            "box3d1 box3d2",
        ),
        "box_corners": (dict(boxes=solid(n)), "boxes"),
        "box_convert": (dict(boxes=rotated(n), in_fmt="cxcywha", out_fmt="xywh"), "boxes"),
        "nms": (
            dict(boxes=upright(n), **ranked, offset=1, score_threshold=0.1, max_num=900),
            "boxes scores",
        ),
        "ml_nms": (dict(boxes=upright(n), **ranked, labels=labels), ""),
        "soft_nms": (
            dict(boxes=upright(n), **ranked, method="gaussian", sigma=0.4, min_score=0.1),
            "",
        ),
        "ml_soft_nms": (dict(boxes=upright(n), **ranked, labels=labels), ""),
        "batched_nms": (
            dict(boxes=upright(n), scores=scores, idxs=labels, nms_cfg={"iou_threshold": 0.1}),
            "",
        ),
        "nms_rotated": (dict(dets=rotated(n), **ranked, labels=labels), ""),
        "soft_nms_rotated": (dict(dets=rotated(n), **ranked, clockwise=False), ""),
        "nms_quadri": (dict(dets=quadri(n), **ranked), ""),
        "nms3d": (dict(boxes=solid(n), **ranked), ""),
        "nms3d_normal": (dict(boxes=solid(n), **ranked, max_num=2), ""),
        "roi_align": (dict(input=image, rois=rois, output_size=(2, 3), spatial_scale=0.8), "input"),
        "roi_align-max": (
            dict(input=image, rois=rois, output_size=2, sampling_ratio=2, pool_mode="max"),
            "input",
        ),
        "roi_align_rotated": (
            dict(input=image, rois=turned_rois, output_size=2, spatial_scale=0.8),
            "input",
        ),
        "carafe": (
            dict(
                features=image,
                masks=noise(images, 18, 10, 12),
                kernel_size=3,
                group_size=2,
                scale_factor=2,
            ),
            "features masks",
        ),
        "sample_depthwise": (dict(**kernel, stride=1, dilation=(1, 1)), "input rotation weight"),
        "deform_sample_depthwise": (
            dict(**kernel, offset=2 * noise(images, 18, 5, 6, seed=2), padding=1),
            "input offset rotation weight",
        ),
        "voxelization": (dict(**grid, max_points=2, max_voxels=3), ""),
        "voxelization-dynamic": (dict(**grid, max_points=-1), ""),
        "dynamic_scatter": (scattered, "feats"),
        "dynamic_scatter-mean": (dict(**scattered, reduce_type="mean"), "feats"),
        "points_in_boxes_all": (dict(points=cloud, boxes=solid(6).view(2, 3, 7)), ""),
        "points_in_boxes_cpu": (dict(points=uniform(0, 6, 1, 5, 3), boxes=solid(n)[None]), ""),
        "points_in_boxes_part": (dict(points=cloud, boxes=solid(6).view(2, 3, 7)), ""),
        "roiaware_pool3d": (pooled, "pts_feature"),
        "roiaware_pool3d-avg": (dict(**pooled, mode="avg"), "pts_feature"),
        "furthest_point_sample": (dict(points_xyz=cloud, num_points=n // 2), ""),
        "knn": (dict(k=4, xyz=cloud), ""),
        "three_nn": (dict(target=cloud, source=uniform(0, 6, 2, 7, 3)), ""),
        "ball_query": (dict(**ball, xyz=cloud, center_xyz=cloud[:, :5]), ""),
        "ball_query-stacked": (
            dict(
                **ball,
                xyz=cloud[0],
                center_xyz=cloud[1],
                xyz_batch_cnt=halves,
                center_xyz_batch_cnt=halves.flip(0),
            ),
            "",
        ),
        "gather_points": (dict(features=features, indices=integers(7, 2, n).int()), "features"),
        "grouping_operation": (dict(features=features, indices=integers(7, 2, n, 2)), "features"),
        "grouping_operation-stacked": (
            dict(
                features=features[0].T.contiguous(),
                indices=integers(3, n, 2),
                features_batch_cnt=torch.tensor([3, 4]),
                indices_batch_cnt=halves,
            ),
            "features",
        ),
        "three_interpolate": (
            dict(features=features, indices=integers(7, 2, n, 3), weight=noise(2, n, 3)),
            "features weight",
        ),
    }
    return {
        name: Call(name.partition("-")[0], arguments, tuple(differentiable.split()))
        for name, (arguments, differentiable) in calls.items()
    }


CALLS = make_calls()
