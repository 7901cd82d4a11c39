"""Bad input raises an error that names the cause, and both sides of a mismatch."""

import pytest
import torch
from torch import ones, tensor

import sparseengine as se
from sparseengine import KernelShape, SparseTensor, TensorField, nn
from sparseengine import functional as F

SITES = tensor([[0, 0, 0], [0, 1, 2], [1, 3, 3]])
x = SparseTensor(ones(3, 4), SITES)
bounded = SparseTensor(ones(3, 4), SITES, bounds=4, voxel_size=0.5)
coarse = SparseTensor(ones(3, 4), SITES * tensor([1, 2, 2]), stride=2)
line = SparseTensor(ones(3, 4), SITES[:, :2])
field = TensorField(ones(3, 4), SITES[:, 1:].float())
neighbours = x.manager.kernel_map(x.key, x.key, 3)

WRONG_VALUES = {
    "2 rows of features for 3 coordinates": lambda: SparseTensor(ones(2, 4), SITES),
    r"features must be \[rows, channels\], got shape \[3\]": lambda: SparseTensor(ones(3), SITES),
    r"batch index first, with D from 1 to 8; got shape \[3, 10\]": lambda: SparseTensor(
        ones(3, 1), ones(3, 10).int()
    ),
    "row 1 are outside the int32 range": lambda: SparseTensor(ones(3, 1), SITES * 2**30),
    "batch indices .* got -1": lambda: SparseTensor(ones(3, 1), -SITES),
    "batch index 1 is too large for batch_size=1": lambda: SparseTensor(
        ones(3, 1), SITES, batch_size=1
    ),
    "row 1 are not multiples of the stride": lambda: SparseTensor(ones(3, 1), SITES, stride=2),
    r"to \(3, 3\) lie outside the bounds": lambda: SparseTensor(ones(3, 1), SITES, bounds=3),
    "lie above the upper bounds": lambda: SparseTensor(ones(3, 1), SITES, bounds=((5, 0), (4, 4))),
    "one of 'first', 'sum', 'mean', 'max', got 'avg'": lambda: SparseTensor(
        ones(3, 1), SITES, reduce="avg"
    ),
    "a key already fixes": lambda: SparseTensor(ones(3, 1), x.key, stride=2),
    "on meta, but the sites are on cpu": lambda: x.with_features(ones(3, 1, device="meta")),
    "1 of 2 points are NaN or infinite, the first in row 1": lambda: TensorField(
        ones(2, 1), tensor([[0], [torch.nan]])
    ),
    r"batch must be integer \[3\]": lambda: TensorField(ones(3, 1), ones(3, 2), ones(3)),
    "voxel_size must be finite and positive": lambda: field.voxelize(0),
    "pass an origin near the points": lambda: field.voxelize(1e-12),
    "2D points for 1D sites": lambda: line.at(field),
    r"labels must be integer \[3\]": lambda: F.voxelize_labels(x, field, tensor([1, 2])),
    r"Conv\(32 -> 64\) got features with 4 channels": lambda: nn.Conv(32, 64, ndim=2)(x),
    r"Linear\(3 -> 2\) got features with 4 channels": lambda: nn.Linear(3, 2)(x),
    r"LayerNorm\(\[3, 4\]\) got features with 4 channels": lambda: nn.LayerNorm(
        (3, 4), elementwise_affine=False
    )(x),
    "a 3D layer got a 2D tensor; pass ndim=2": lambda: nn.Conv(4, 4)(x),
    r"weight must be \[9, .* got \[8, 4, 4\]": lambda: F.conv(x, ones(8, 4, 4), kernel_size=3),
    r"bias must be \[4\], got \[3\]": lambda: F.conv(x, ones(1, 4, 4), ones(3), kernel_size=1),
    "weight: on meta, but the features are on cpu": lambda: nn.Conv(4, 4, ndim=2, device="meta")(x),
    "3 groups must divide both": lambda: nn.Conv(4, 6, groups=3),
    "padding applies only to sites='window'": lambda: nn.Conv(4, 4, padding=1),
    "sites='same' needs stride 1": lambda: nn.Conv(4, 4, stride=2, sites="same"),
    r"stride \(2, 2\) has 2 axes, but the space has 3": lambda: nn.Conv(4, 4, 3, (2, 2)),
    r"stride \(2, 2\) cannot refine a tensor of stride \(1, 1\)": lambda: F.unpool(x, 2),
    "has none to return to": lambda: F.unpool(coarse, 2),
    r"given sites have stride \(2, 2\), but .* \(1, 1\)": lambda: F.sum_pool(x, 1, sites=coarse),
    "2 given sites hold only 1": lambda: F.sum_pool(x, 1, sites=SITES[[0, 0]]),
    "the kernel has 3 axes, but the space has 2": lambda: F.sum_pool(x, KernelShape.cross(3)),
    r"offset \[1\] is listed twice": lambda: KernelShape([[1], [0], [1]]),
    r"mask must be bool \[3\].* shape \[2\]": lambda: F.prune(x, ones(2).bool()),
    r"mask must be bool .*int64": lambda: F.prune(x, tensor([0, 1, 2])),
    r"scores must be real \[3\].* \[3, 4\]": lambda: F.prune_topk(x, x.features, 1),
    "k has 3 entries for 2 batch items": lambda: F.prune_topk(x, ones(3), [1, 1, 1]),
    r"stride \(1, 1\) with sites of stride \(2, 2\)": lambda: x + coarse,
    "2D sites with 1D sites": lambda: F.union(x, line),
    r"voxel_size \(0.5, 0.5\) with sites of voxel_size \(1.0, 1.0\)": lambda: (
        bounded + field.voxelize()
    ),
    "4 channels with features of 2 channels": lambda: x * x.with_features(ones(3, 2)),
    r"different sites \(3 and 2 rows\)": lambda: se.cat(x, x[1:]),
    "different points": lambda: field + TensorField(ones(3, 4), ones(3, 2)),
    "3 rows of features for 2 batch items": lambda: F.broadcast(x, ones(3, 4)),
    "values of 3 channels and rows of 4": lambda: F.broadcast(x, ones(2, 3)),
    r"4 channels, but its weight has shape \[5\]": lambda: nn.BatchNorm(5)(x),
    "3 groups do not divide 4 channels": lambda: F.group_norm(x, 3),
    "cells 2:9 are out of range on axis 1, which spans 0:4": lambda: bounded[:, 2:9],
    "cells 3:5 are out of range on axis 0, which spans 0:4": lambda: bounded.crop([3, 0], [2, 1]),
    "3 slices for 2 spatial axes": lambda: x[:, :, :],
    "step must be from 1": lambda: x[::-1],
    r"to \(3, 3\) do not fit a dense shape of \(3, 9\)": lambda: x.to_dense([3, 9]),
    r"mask must be bool \[1, 3\], got torch.bool \[3\]": lambda: SparseTensor.from_dense(
        ones(1, 2, 3), mask=ones(3).bool()
    ),
    "2 rows of features for 3 inputs": lambda: F.gather_reduce(ones(2, 4), neighbours),
    r"weights must be \[3\] or \[3, heads\]": lambda: F.gather_reduce(
        ones(3, 4), neighbours, weights=ones(3, 3)
    ),
    r"samples of shapes \[3, 4\] and \[3\]": lambda: se.collate([ones(3, 4), ones(3)]),
    "momentum must be from 0 to 1, got nan": lambda: nn.BatchNorm(4, momentum=torch.nan)(x),
    "cannot batch 2D samples with 1D": lambda: se.collate([x, line]),
}
WRONG_TYPES = {
    "must be integers, got torch.float32; TensorField": lambda: SparseTensor(
        ones(3, 1), SITES.float()
    ),
    "features must be a tensor, got list": lambda: SparseTensor([[1.0]], SITES),
    "Conv takes a SparseTensor, got TensorField; call its voxelize": lambda: nn.Conv(4, 4)(field),
    "features are torch.float64 but the weight is torch.float32": lambda: nn.Conv(4, 4, ndim=2)(
        x.to(torch.float64)
    ),
    "needs floating-point features, got torch.int64": lambda: F.max_pool(x.to(torch.int64), 2),
    "kernel_size must be an integer, got 2.5": lambda: nn.Conv(4, 4, 2.5),
    "pass actual sites when calling": lambda: nn.Conv(4, 4, sites=x),
    "a rule belongs in the constructor": lambda: nn.MaxPool(2)(x, "window"),
    "functional.prune selects rows": lambda: x[0],
    "cannot combine a TensorField with a SparseTensor": lambda: field + x,
    "cannot batch a SparseTensor with a TensorField": lambda: se.collate([x, field]),
}


@pytest.mark.parametrize("message", WRONG_VALUES | WRONG_TYPES)
def test_the_error_names_the_cause(message):
    with pytest.raises(ValueError if message in WRONG_VALUES else TypeError, match=message):
        (WRONG_VALUES | WRONG_TYPES)[message]()


def test_bounds_may_be_the_elements_of_a_tensor():
    shape = tuple(SITES[:, 1:].amax(0) + tensor([1, 2]))
    assert SparseTensor(ones(3, 1), SITES, bounds=shape).bounds == ((0, 0), (4, 5))


def test_torch_s_instance_norm_is_not_applied_to_rows():
    x = se.SparseTensor(torch.ones(1, 4), torch.tensor([[0, 0]]))
    with pytest.raises(TypeError, match=r"sparseengine\.nn\.InstanceNorm"):
        se.nn.Sequential(torch.nn.InstanceNorm1d(4))(x)
