"""Throws wrong arguments and damaged pickles at the public names; test_limits.py runs it.

Each call must raise ValueError or TypeError, run out of memory, or give a result that works.
"""

import contextlib
import pickle
import random
import re
import warnings

import numpy as np
import torch

import sparseengine as se
from sparseengine import functional as F

# Errors of torch's own that already name the cause.
CLEAR_IN_TORCH = "can't allocate|have storage|Promotion|mixed dtype|expected scalar|Boolean value"
LOW, HIGH = -(2**31), 2**31 - 1
sites = torch.tensor([[0, 0, 0], [0, 2, 2], [1, 2, 4]])
features, vector, mask = torch.randn(3, 4), torch.ones(4), torch.tensor([True, False, True])
fine = se.SparseTensor(features, sites)
x = F.sum_pool(fine, 2)
field = se.TensorField(features, sites[:, 1:].float(), sites[:, 0])
manager, key = x.manager, x.key
neighbours = manager.kernel_map(key, key, 3)

DTYPES = [
    torch.bool,
    torch.uint8,
    torch.uint32,
    torch.int64,
    torch.half,
    torch.double,
    torch.cfloat,
]
JUNK = [
    *(
        None,
        True,
        "",
        "max",
        "window",
        "generative",
        "linear",
        b"a",
        object(),
        {},
        slice(1, None, HIGH),
    ),
    *(0, 1, -1, 3, 2**20, 2**30, HIGH, LOW, 2**63, -(2**70), 10**400, 0.5, 1e-300, 1e300, 1j),
    *(float("nan"), float("inf"), [], [0], [1, 2**30], [LOW, HIGH], [None, -1], [1, 2, 3]),
    *([[LOW, LOW], [HIGH, HIGH]], [[0], [1, 2]], [x, field], [features, 1], [features, vector]),
    *(
        torch.ones(shape)
        for shape in [(), (0,), (3,), (3, 0), (0, 4), (3, 1), (2, 4), (9, 4, 0), (1, 3, 4)]
    ),
    *(tensor.to(dtype) for tensor in (features, vector, sites, mask) for dtype in DTYPES),
    *(
        features.T.contiguous().T,
        features[:1].expand(3, 4),
    ),
    *(
        features.to_sparse(),
        features.to(torch.float8_e5m2),
        features * torch.nan,
        features[:, :2] * 1e30,
    ),
    *(sites.clamp(max=1) * torch.tensor([1, LOW, HIGH]), sites * 2**40, -sites),
    *(
        features.numpy()[::-1],
        vector.numpy(),
        np.array(["a"] * 3),
        np.array([None]),
        np.zeros((0, 2), int),
    ),
    *(
        fine,
        x,
        field,
        key,
        manager,
        neighbours,
        se.KernelShape([[2**30, -(2**30)]]),
        se.KernelShape.cross(3),
    ),
    *(
        x.to(torch.int64),
        x.to(torch.half),
        x.with_features(features[:, :0]),
        F.prune(x, mask & False),
    ),
    *(
        field.to(torch.int64),
        se.TensorField(features, features),
        se.SparseTensor(features, sites[:, ::2]),
    ),
    se.SparseTensor(features, torch.tensor([[0, LOW, HIGH], [0, HIGH, LOW], [5, 0, 0]])),
    se.SparseTensor(features[:1], torch.tensor([[0, LOW, 2**30]]), stride=2**30),
]

window = dict(kernel_size=3, stride=2, padding=0, dilation=1, sites=None)
frame = dict(stride=1, batch_size=None, bounds=None, voxel_size=None, origin=None)
grid = dict(field=field, voxel_size=1.0, origin=0.0, stride=1, manager=None)
conv = dict(x=x, weight=torch.ones(9, 4, 2), bias=None, groups=1, **window)
affine = dict(x=x, weight=vector, bias=vector, eps=1e-5)
dense = dict(x=x, shape=None, begin=None)
segments = dict(values=features, num_segments=2)
attention = dict(qkv=x.with_features(features[:, :3]), heads=1, scale=None, position_bias=None)
CALLS = [
    (
        se.SparseTensor,
        dict(features=features, coordinates=sites, reduce="mean", manager=None, **frame),
    ),
    (
        se.SparseTensor.from_dense,
        dict(
            dense=x.to_dense(),
            channels_last=False,
            mask=None,
            like=None,
            begin=None,
            stride=None,
            origin=None,
        ),
    ),
    (se.TensorField, dict(features=features, points=field.points, batch=None, batch_size=None)),
    (se.KernelShape, dict(offsets=[[0, 1]])),
    (se.KernelShape.cross, dict(size=3, ndim=2)),
    (se.KernelShape.hybrid, dict(size=3, axes=["cube", "cross"])),
    (se.collate, dict(samples=[x, x], stack=())),
    (x.with_features, dict(features=features)),
    (x.__getitem__, dict(index=slice(None))),
    (lambda a, b: a * b if hasattr(a, "key") and not torch.is_tensor(b) else None, dict(a=x, b=x)),
    (lambda a, b: se.cat(a, b), dict(a=x, b=x)),
    (lambda a, b: F.union(a, b), dict(a=x, b=x)),
    (manager.insert, dict(coordinates=sites, **frame)),
    (manager.stride, dict(key=key, stride=2)),
    (manager.expand, dict(key=key, kernel_size=3, dilation=1, tensor_stride=None, bounds=None)),
    (manager.prune, dict(key=key, mask=mask)),
    (manager.union, dict(keys=[key, key])),
    (manager.locate, dict(key=key, coordinates=sites)),
    (manager.kernel_map, dict(input=key, output=key, kernel_size=3, dilation=1)),
    (F.conv, conv),
    (F.conv, conv | dict(sites="window")),
    (F.conv_transpose, conv),
    (F.conv_transpose, conv | dict(sites="window", output_padding=0)),
    (F.max_pool, dict(x=x, **window)),
    (F.unpool, dict(x=x, reduce="mean", **window)),
    (
        F.gather_gemm,
        dict(features=features, weight=conv["weight"], kernel_map=neighbours, bias=None, groups=1),
    ),
    (F.gather_reduce, dict(features=features, kernel_map=neighbours, reduce="sum", weights=None)),
    (
        se.KernelMap.from_edges,
        dict(inputs=sites[:, 1], outputs=sites[:, 0], input_rows=3, output_rows=2),
    ),
    (F.knn, dict(field=field, k=2, queries=None)),
    (F.radius_search, dict(field=field, radius=3.0, queries=field, max_neighbors=None)),
    (F.farthest_points, dict(field=field, count=1, ratio=None)),
    (F.farthest_points, dict(field=field, ratio=0.5)),
    (F.connected_components, dict(graph=field, radius=3.0, labels=sites[:, 1], ignore_index=0)),
    (F.connected_components, dict(graph=neighbours, radius=None, labels=None)),
    (F.global_max_pool, dict(x=x)),
    (F.broadcast, dict(x=x, values=features[:2], mode="add")),
    (F.prune_topk, dict(x=x, scores=features[:, 0], k=1)),
    (F.crop, dict(x=x, begin=[0, 0], size=[1, -1])),
    (F.to_dense, dense),
    (F.to_coo, dense),
    (F.to_bev, dense | dict(axis=0, reduce="mean")),
    (F.voxelize, grid | dict(reduce="mean", bounds=None)),
    (F.voxelize, dict(field=field, reduce="first", sites=x)),
    (F.locate, dict(x=x, field=field)),
    (field.__getitem__, dict(rows=mask)),
    (F.segment_reduce, segments | dict(index=sites[:, 0], reduce="min", ignore_index=None)),
    (F.segment_softmax, segments | dict(offsets=torch.tensor([0, 1, len(features)]))),
    (F.encode_curve, dict(cells=sites.abs(), bits=9, curve="hilbert")),
    (F.decode_curve, dict(codes=sites[:, 0], bits=9, curve="hilbert", ndim=2)),
    (F.serialize, dict(x=x, curve="hilbert")),
    (F.patch_attention, attention | dict(patch_size=2, curve="z")),
    (F.window_attention, attention | dict(window_size=2, shift=1)),
    (F.splat, grid | dict(align="center")),
    (F.interpolate, dict(x=x, field=field, mode="nearest", normalize=True)),
    (F.voxelize_labels, dict(x=x, field=field, labels=sites[:, 1], mode="vote", ignore_index=0)),
    (
        F.batch_norm,
        affine
        | dict(
            running_mean=vector.clone(),
            running_var=vector.clone(),
            training=True,
            momentum=0.1,
            residual=None,
        ),
    ),
    (F.instance_norm, affine),
    (F.group_norm, affine | dict(num_groups=2)),
    (F.layer_norm, affine),
]


def use(result):
    """Whatever was accepted must be sound enough to compute with."""
    if isinstance(result, se.SparseTensor):
        assert len(result.features) == len(result.coordinates.unique(dim=0))
        result = result.key
    if isinstance(result, se.CoordinateKey):
        found = result.manager.locate(result, result.coordinates)
        assert found.tolist() == list(range(len(result)))
    if isinstance(result, se.TensorField):
        assert len(result.features) == len(result.points) == len(result.batch)
    if isinstance(result, se.KernelMap):
        assert (result.table() >= 0).sum() == len(result.pairs()[0])


def attempt(function, arguments, changed):
    """A description of what went wrong, if anything did."""
    try:
        use(function(**arguments | changed))
    except (ValueError, TypeError, OverflowError, MemoryError):
        pass
    except Exception as error:
        if not re.search(CLEAR_IN_TORCH, str(error)):
            return f"{function.__name__} with {changed!r:.300}: {error!r:.150}"
    return None


def restorer(original):
    def restore(**state):
        fresh = object.__new__(type(original))
        fresh.__setstate__({name: value for name, value in state.items() if value is not Ellipsis})
        return fresh

    return restore, original.__getstate__()


def main(seed=0, rounds=100):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    rng, faults = random.Random(seed), []
    for function, arguments in [
        *CALLS,
        *map(restorer, (x, key, field, neighbours, F.knn(field, 2))),
    ]:
        use(function(**arguments))
        changes = [{name: value} for name in arguments for value in [*JUNK, ...]]
        changes += [rng.choice(changes) | rng.choice(changes) for _ in range(rounds)]
        faults += filter(None, (attempt(function, arguments, changed) for changed in changes))
    whole = pickle.dumps((x, field))
    for length in range(0, len(whole), 7):
        with contextlib.suppress(pickle.UnpicklingError, EOFError):
            faults.append(f"a pickle cut to {length} bytes gave {pickle.loads(whole[:length])}")
    assert not faults, "\n".join(faults)
