"""Every sparse operation as a function. `sparseengine.nn` has the modules."""

from ._attention import patch_attention, window_attention
from ._components import connected_components
from ._convolution import conv, conv_transpose
from ._cropping import crop
from ._dense import to_bev, to_coo, to_dense
from ._gemm import gather_gemm
from ._global_pooling import broadcast, global_avg_pool, global_max_pool, global_sum_pool
from ._interpolation import interpolate, splat
from ._neighbours import farthest_points, knn, radius_search
from ._normalization import batch_norm, group_norm, instance_norm, layer_norm
from ._pooling import avg_pool, max_pool, sum_pool, unpool
from ._pruning import prune, prune_topk, topk_mask
from ._reduce import gather_reduce
from ._segments import segment_reduce, segment_softmax
from ._serialization import decode_curve, encode_curve, serialize
from ._union import align, cat, union
from ._voxelization import locate, voxelize, voxelize_labels

__all__ = [
    "align",
    "avg_pool",
    "batch_norm",
    "broadcast",
    "cat",
    "connected_components",
    "conv",
    "conv_transpose",
    "crop",
    "decode_curve",
    "encode_curve",
    "farthest_points",
    "gather_gemm",
    "gather_reduce",
    "global_avg_pool",
    "global_max_pool",
    "global_sum_pool",
    "group_norm",
    "instance_norm",
    "interpolate",
    "knn",
    "layer_norm",
    "locate",
    "max_pool",
    "patch_attention",
    "prune",
    "prune_topk",
    "radius_search",
    "segment_reduce",
    "segment_softmax",
    "serialize",
    "splat",
    "sum_pool",
    "to_bev",
    "to_coo",
    "to_dense",
    "topk_mask",
    "union",
    "unpool",
    "voxelize",
    "voxelize_labels",
    "window_attention",
]
