"""`cumm.tensorview`, and the voxelizers that take its tensors."""

import copy
import pickle

import numpy as np
import pytest
import torch

from sparseengine.compat.cumm import tensorview as tv
from sparseengine.compat.spconv import utils


def test_a_tensor_shares_memory_and_numpy_copies():
    array = np.arange(6, dtype=np.int32).reshape(2, 3)
    x = tv.from_numpy(array)
    assert (x.shape, x.stride, x.ndim, x.size, x.dim(1)) == ([2, 3], [3, 1], 2, 6, 3)
    assert (x.itemsize, x.bytesize(), x.device, x.empty()) == (4, 24, -1, False)
    assert tv.Tensor().empty() and x.is_contiguous() and not x[:, :2].is_contiguous()
    assert np.shares_memory(x.slice_first_axis(1, 2).view([3]).numpy_view(), array[1])
    for copied in (x.numpy(), x.cpu().numpy_view(), x.clone().numpy_view()):
        assert np.array_equal(copied, array) and not np.shares_memory(copied, array)


@pytest.mark.parametrize("name", [n for n in tv.__all__ if n != "bfloat16" and n[-1] in "2468_"])
def test_types(name):
    assert tv.from_numpy(np.ones(1, name)).dtype == getattr(tv, name)


def test_arrays_that_torch_cannot_share_are_copied():
    array = np.arange(4.0)
    for awkward in (array[::-1], np.broadcast_to(array, (2, 4)), array.astype(">f8")):
        assert np.array_equal(tv.from_numpy(awkward).numpy(), awkward)


def test_activations_survive_copies():
    kinds = tv.gemm.Activation
    assert pickle.loads(pickle.dumps(kinds.None_)) == kinds.None_ != kinds.ReLU
    assert {kinds.LeakyReLU: 1}[copy.deepcopy(kinds.LeakyReLU)] and int(kinds.Sigmoid) == 2


@pytest.mark.parametrize("ndim", [1, 2, 3, 4])
@pytest.mark.parametrize("mean", [False, True])
def test_voxelizers_match_a_loop(device, ndim, mean):
    points = np.random.default_rng(0).uniform(-0.5, 2.5, (60, 5)).astype(np.float32)
    groups = {}
    for point in points[((points[:, :ndim] >= 0) & (points[:, :ndim] < 2)).all(1)]:
        groups.setdefault(tuple(point[:ndim][::-1].astype(int)), []).append(point)
    kept = [group[:3] for group in groups.values()][:6]
    want = [group + [np.mean(group, 0) * mean] * (3 - len(group)) for group in kept]

    arguments = [1] * ndim, [0] * ndim + [2] * ndim, 5, 6, 3
    host = getattr(utils, f"Point2VoxelCPU{ndim}d")(*arguments)
    other = getattr(utils, f"Point2VoxelGPU{ndim}d")(*arguments)
    for voxels, cells, counts in (
        (host.point_to_voxel_empty_mean if mean else host.point_to_voxel)(tv.from_numpy(points)),
        other.point_to_voxel_hash(tv.Tensor(torch.tensor(points, device=device)), True, mean),
    ):
        np.testing.assert_allclose(voxels.cpu().numpy_view(), want, atol=1e-6)
        assert np.array_equal(cells.numpy(), list(groups)[:6]) and cells.dtype == tv.int32
        assert counts.numpy().tolist() == [len(group) for group in kept]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tv.from_numpy([1.0]), "NumPy array"),
        (lambda: tv.from_numpy(np.ones(1, complex)), "real"),
        (lambda: tv.gemm.Activation(4), "activation"),
        (lambda: utils.Point2VoxelCPU2d([1] * 3, [0, 0, 0, 1, 1, 1], 3, 1, 1), "2 sizes"),
        (lambda: utils.Point2VoxelCPU1d([1], [0, 1], 3, 1, 1).point_to_voxel(None), "points"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("make", [np.float32, torch.tensor])
def test_plain_points_give_torch_tensors(make):
    voxelizer = utils.Point2VoxelCPU3d([1, 1, 1], [0, 0, 0, 4, 4, 4], 3, 10, 3)
    _, cells, _ = voxelizer.point_to_voxel(make([[2.5, 0.5, 1.5]]))
    assert torch.equal(cells, torch.IntTensor([[1, 0, 2]]))
