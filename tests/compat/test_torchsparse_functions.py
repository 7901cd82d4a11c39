"""All of both versions but the convolutions, against plain loops."""

import itertools

import numpy as np
import pytest
import torch
from torch.nn import functional as dense

from compat.samples import assert_same, by_site, random_features
from compat.test_torchsparse_layers import SHAPE, both, caches, cells, layer, site_list, tensor
from core.cases import run_python
from sparseengine.compat import torchsparse as new
from sparseengine.compat import torchsparse14 as old
from sparseengine.compat.torchsparse.nn import functional as F
from sparseengine.compat.torchsparse.utils import tensor_cache


def fnv(row):
    value = 0xCBF29CE484222325
    for number in row:
        value = (value ^ number % 2**32) * 0x100000001B3 % 2**64
    return value


def test_hash_values(device):
    coords = torch.randint(-99, 99, (9, 4), dtype=torch.int32).to(device)
    want = [fnv(row) for row in coords.tolist()]
    assert [value % 2**64 for value in F.sphash(coords).tolist()] == want
    assert old.nn.functional.sphash(coords).tolist() == [v >> 60 ^ v % 2**60 for v in want]
    offsets = new.nn.utils.get_kernel_offsets(2, 4, device=device)
    for ts, padding in ((new, (1, 0)), (old, (0, 1))):
        sphash = ts.nn.functional.sphash
        shifted = [sphash(coords + dense.pad(offset, padding)) for offset in offsets]
        assert torch.equal(sphash(coords, offsets), torch.stack(shifted))


def test_kernel_offsets():
    offsets = new.nn.utils.get_kernel_offsets
    assert offsets((3, 1, 3), 2)[:4].tolist() == [[-2, 0, -2], [0, 0, -2], [2, 0, -2], [-2, 0, 0]]
    assert offsets((2, 1, 4), 1, 3)[2:5].tolist() == [[0, 0, 3], [0, 0, 6], [3, 0, -3]]


def test_queries_and_counts(device):
    references = torch.tensor([7, -(2**63), 0, 7, 2**62]).to(device)
    queries = torch.tensor([[0, 2**63 - 1, 7], [2**62, -(2**63), 1]]).to(device)
    found = F.sphashquery(queries, references)
    assert found.tolist() == [[2, -1, 0], [4, 1, -1]]
    assert F.sphashquery(queries, references[:0]).tolist() == [[-1] * 3] * 2
    counts = F.spcount(found.flatten().clamp(max=2).int(), 4)
    assert counts.tolist() == [1, 1, 2, 0] and counts.dtype == torch.int32


@pytest.mark.parametrize("size", [1, 2, 3])
def test_the_hash_table_lives_in_the_given_tensors(device, size):
    coords = tensor(old, device).C
    storage = [torch.zeros(2 * len(coords), dtype=t).to(device) for t in (torch.long, torch.int)]
    new.backend.GPUHashTable(*storage).insert_coords(coords)
    sizes, strides = torch.tensor([size] * 3), torch.tensor([2, 1, 1])
    got = new.backend.GPUHashTable(*storage).lookup_coords(coords, sizes, strides, size**3)
    rows = {tuple(site): row + 1 for row, site in enumerate(coords.tolist())}
    offsets = new.nn.utils.get_kernel_offsets(size).tolist()
    want = [
        [rows.get((2 * x + i, y + j, z + k, b), 0) for i, j, k in offsets]
        for x, y, z, b in coords.tolist()
    ]
    assert got.tolist() == want + [[0] * size**3] * (-len(want) % 128)
    table = new.backend.GPUHashTable(2)
    table.insert_vals(torch.tensor([5, 9]).to(device))
    assert table.lookup_vals(torch.tensor([9, 1, 5]).to(device))[:3].tolist() == [2, 0, 1]


def test_voxelize_divides_by_the_given_counts(device):
    feats, voxels = random_features(6, 2, device), torch.tensor([2, 0, -1, 2, 3, 0]).to(device)
    counts = torch.tensor([2, 0, 3, 0], dtype=torch.int32).to(device)
    want = [(feats[1] + feats[5]) / 2, feats[0] * 0, (feats[0] + feats[3]) / 3, feats[0] * 0]
    got, want = F.spvoxelize(feats, voxels, counts), torch.stack(want)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), feats) for y in (got, want)))
    assert torch.equal(F.spvoxelize(feats, voxels[:, None], counts), got)
    large = torch.full((6, 1), 60000.0).half().to(device)
    assert F.spvoxelize(large, voxels, counts)[0].item() == 60000


@pytest.mark.parametrize("stride", [1, 4])
def test_devoxelize_interpolates_among_the_corners_present(device, stride):
    x, old_functional = tensor(old, device, low=-3, stride=stride), old.nn.functional
    places = (torch.rand(30, 3, dtype=torch.float64) * 6 - 3) * stride
    points = torch.cat([places, torch.randint(2, (30, 1))], 1).to(device)
    feet = torch.cat([(points[:, :3] / stride).floor() * stride, points[:, 3:]], 1).int()
    hashes = old_functional.sphash(feet, old.nn.utils.get_kernel_offsets(2, stride, 1, device))
    corners = old_functional.sphashquery(hashes, old_functional.sphash(x.C))
    weights = old_functional.calc_ti_weights(points, corners, stride).T
    assert torch.equal(weights, F.calc_ti_weights(points[:, :3], corners.T, stride))
    nearness = (1 - (points[:, None, :3] - x.C[:, :3]).abs() / stride).clamp(min=0).prod(2)
    shares = nearness * (points[:, None, 3] == x.C[:, 3])
    want = shares / (shares.sum(1, keepdim=True) + 1e-8) @ x.F
    got = F.spdevoxelize(x.F, corners.T, weights)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x.F) for y in (got, want)))


@both
def test_pooling_and_norms_by_item(ts, device):
    x = tensor(ts, device, 4)
    norm = ts.nn.GroupNorm(2, 4).double().to(device)
    torch.nn.init.normal_(norm.weight)
    for item in range(2):
        rows = (cells(x)[:, 0] == item).to(device)
        own = x.F[rows]
        torch.testing.assert_close(ts.nn.GlobalAvgPool()(x)[item], own.mean(0))
        torch.testing.assert_close(ts.nn.GlobalMaxPool()(x)[item], own.amax(0))
        want = dense.group_norm(own.T[None].cpu(), 2, norm.weight.cpu(), norm.bias.cpu())[0].T
        torch.testing.assert_close(norm(x).F[rows].cpu(), want)


@both
def test_per_row_layers_keep_coords_and_caches(ts, device):
    x = tensor(ts, device, stride=2)
    twin, norm = torch.nn.BatchNorm1d(3).double(), ts.nn.BatchNorm(3).double().to(device)
    feats = x.F.cpu()
    for y, want in [
        (norm(x), twin(feats)),
        (ts.nn.ReLU()(x), feats.relu()),
        (ts.nn.SiLU()(x), dense.silu(feats)),
        (ts.nn.functional.leaky_relu(x, inplace=False), dense.leaky_relu(feats, 0.1)),
        (ts.nn.utils.fapply(x, torch.add, 1, alpha=2), feats + 2),
        (ts.cat([x, x + x]), torch.cat([feats, 2 * feats], 1)),
    ]:
        torch.testing.assert_close(y.F.cpu(), want)
        assert type(y) is ts.SparseTensor and y.C is x.C and y.s == (2, 2, 2)
        assert caches(y).kmaps is caches(x).kmaps and caches(y).cmaps is caches(x).cmaps
    torch.testing.assert_close(norm.state_dict(), twin.state_dict(), check_device=False)


@pytest.mark.filterwarnings("ignore:input's size at dim")
def test_instance_norm_is_over_each_row():
    x = tensor(new, "cpu")
    torch.testing.assert_close(new.nn.InstanceNorm(3)(x).F, dense.layer_norm(x.F, [3]))


@both
def test_crop_reads_the_first_three_columns(ts, device):
    x = tensor(ts, device)
    y = ts.nn.SparseCrop((1, 0, 2), (5, 4, 4))(x)
    kept = [i for i, (a, b, c, _) in enumerate(x.C.tolist()) if 1 <= a < 5 and b < 4 and 2 <= c < 4]
    assert kept and torch.equal(y.C.cpu(), x.C.cpu()[kept])
    assert torch.equal(y.F.cpu(), x.F.cpu()[kept])


def test_dense_and_generative_add(device):
    a, b = (tensor(new, device, spatial_range=(2, *SHAPE)) for _ in range(2))
    total = new.generative_add(a, b)
    assert site_list(total) == sorted({*site_list(a), *site_list(b)})
    torch.testing.assert_close(total.dense(), a.dense() + b.dense())
    want = torch.sparse_coo_tensor(cells(a).T, a.F.cpu(), (2, *SHAPE, 3), check_invariants=True)
    torch.testing.assert_close(a.dense().cpu(), want.to_dense())


@both
@pytest.mark.parametrize("dim", [0, 1, 2])
def test_birds_eye_views(ts, device, dim):
    x = tensor(ts, device, stride=2)
    grid = new.SparseTensor(dense.pad(x.F.cpu(), (0, 1), value=1), cells(x), 1, (2, *SHAPE)).dense()
    grid = grid.movedim(1 + dim, 3)  # [batch, u, v, height, channels and a count]
    feats, counts = grid[..., :3], grid[..., 3:].sum(3)

    def columns(values, step=1):
        values = dense.avg_pool2d(values.movedim(3, 1), step, ceil_mode=True, divisor_override=1)
        sites = dense.max_pool2d(counts[..., 0], step, ceil_mode=True).nonzero()
        flat = torch.cat([sites[:, : 1 + dim], sites[:, :1] * 0, sites[:, 1 + dim :]], 1)
        return by_site(flat, values.movedim(1, 3)[sites.unbind(1)])

    def summed(conv):
        torch.nn.init.normal_(conv.double().to(device).bias)
        return torch.einsum("buvhi,hio->buvo", feats, conv.kernel.cpu()) + counts * conv.bias.cpu()

    y = ts.nn.ToBEVReduction(dim)(x)
    assert_same(by_site(cells(y), y.F.cpu()), columns(feats.sum(3) / counts.clamp(min=1)))
    conv = ts.nn.ToBEVConvolution(3, 2, SHAPE[dim], 2, dim, True)
    want, y = columns(summed(conv), 2), conv(x)
    assert_same(by_site(cells(y), y.F.cpu()), want)
    conv = ts.nn.ToDenseBEVConvolution(3, 2, SHAPE, dim=dim, bias=True)
    torch.testing.assert_close(summed(conv).movedim(3, 1), conv(x).cpu())
    assert set(conv.state_dict()) == {"kernel", "bias", "offset", "shape"}
    shape = [2 if axis == dim else size + 1 for axis, size in enumerate(SHAPE)]
    offset = [0 if axis == dim else -2 if ts is old else -1 for axis in range(3)]
    got = ts.nn.ToBEVHeightCompression(3, shape, offset, dim).to(device)(x).cpu()
    want = torch.cat([feats[..., 0, :], feats[..., 1:, :].sum(3)], 3).movedim(3, 1)
    torch.testing.assert_close(got, dense.pad(want, (1, 0, 1, 0)))


@both
@pytest.mark.parametrize("size", [1, 0.7, (0.5, 1, 2)], ids=str)
def test_quantize(ts, size):
    points = torch.randn(200, 3).numpy() * 2
    every = np.floor(points / np.array(size)).astype(np.int32)
    want = np.unique(every, return_index=True, return_inverse=True, axis=0)
    quantize = ts.utils.quantize
    coords, first, inverse = quantize.sparse_quantize(
        points, size, return_index=True, return_inverse=True
    )
    assert coords.dtype == np.int32 and first.dtype == inverse.dtype == np.int64
    assert np.array_equal(coords, want[0] - (every.min(0) if ts is old else 0))
    assert np.array_equal(first, want[1]) and np.array_equal(inverse, want[2].ravel())
    assert np.array_equal(np.unique(quantize.ravel_hash(every), return_index=True)[1], first)
    assert np.array_equal(quantize.sparse_quantize(points, size), coords)
    assert quantize.sparse_quantize(coords, return_index=True)[1].tolist() == [*range(len(coords))]
    assert quantize.sparse_quantize(points[:0]).shape == (0, 3)


def test_only_release_1_4_0_shifts_and_says_so(monkeypatch):
    quantize, points = old.utils.quantize.sparse_quantize, np.array([[13, 0, -2]])
    with pytest.warns(UserWarning, match="1.4.post"):
        assert quantize(points).tolist() == [[0, 0, 0]]
    monkeypatch.setattr(old._build, "is_later", True)
    assert quantize(points).tolist() == [[13, 0, -2]]


@both
def test_collation(ts):
    def sample(n):
        x = ts.SparseTensor(np.arange(n), np.full((n, 3), 8, np.int32), 2)
        return {"x": x, "name": str(n), "more": {"array": np.ones(2) * n, "one": torch.tensor(n)}}

    batch = ts.utils.collate.sparse_collate_fn([sample(1), sample(2)])
    x = batch["x"]
    assert type(x) is ts.SparseTensor and x.C.dtype == torch.int32 and x.F.tolist() == [0, 0, 1]
    assert site_list(x) == [(b, *[4 if ts is old else 8] * 3) for b in (0, 1, 1)]
    assert batch["name"] == ["1", "2"] and batch["more"]["one"].tolist() == [1, 2]
    assert batch["more"]["array"].tolist() == [[1, 1], [2, 2]]


@both
def test_tensors_change_in_place(ts, device):
    x = tensor(ts, "cpu")
    assert x.detach().half().to(device) is x and not x.F.requires_grad
    assert (x.F.dtype, x.C.dtype, x.C.device) == (torch.float16, torch.int32, x.F.device)
    for given in (2, [2, 2, 2], torch.tensor([[2, 2, 2]]), np.int64(2)):
        x.s = given
        assert x.stride == (2, 2, 2)
    points = ts.PointTensor(x.F, x.C)
    total = points + points
    assert torch.equal(total.F, 2 * x.F) and total.idx_query is points.idx_query
    assert total.additional_features is points.additional_features


def test_a_global_cache_is_shared_but_never_stale():
    conv = layer(new, "cpu", 3, 2)
    tensor_cache.set_tensor_cache_mode(tensor_cache.TensorCacheMode.GLOBAL_TENSOR_CACHE)
    try:
        a, b = tensor(new, "cpu"), tensor(new, "cpu")
    finally:
        tensor_cache.set_tensor_cache_mode(tensor_cache.TensorCacheMode.SEPARATE_TENSOR_CACHE)
        tensor_cache.clear_global_tensor_cache()
    assert a._caches is b._caches
    for x in (a, b, a):
        assert torch.equal(conv(x).F, conv(new.SparseTensor(x.F, x.C)).F)


ROWS, ONES = torch.tensor([0, 3]), torch.ones(2, 8)
OUTSIDE = new.SparseTensor(ONES, torch.tensor([[0, 0, 0, 0], [0, 2, 2, 2]]), 1, (1, 2, 2, 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: F.spcount(ROWS, 3), "from -1 to 2"),
        (lambda: F.spvoxelize(ONES, ROWS, ROWS), "from -1 to 1"),
        (lambda: F.spvoxelize(ONES[:1], ROWS.clamp(max=1), ROWS), "1 rows of features"),
        (lambda: F.spdevoxelize(ONES, ONES.int() * 2, ONES), "from -1 to 1"),
        (lambda: F.spdevoxelize(ONES, ONES.int().T, ONES.T), r"\[points, 8\]"),
        (lambda: F.calc_ti_weights(ONES, ONES.T), "8 corners"),
        (lambda: F.sphash(OUTSIDE.C, OUTSIDE.C), r"\[volume, 3\]"),
        (lambda: F.sphashquery(ROWS.float(), ROWS), "int64"),
        (lambda: new.backend.GPUHashTable(1).insert_vals(ROWS), "capacity 1"),
        (OUTSIDE.dense, "in spatial_range"),
        (new.cat([OUTSIDE]).dense, "needs a spatial_range"),
        (lambda: new.nn.ToBEVHeightCompression(8, (2, 2, 2))(OUTSIDE), "in shape"),
        (lambda: new.nn.ToBEVConvolution(8, 1, 2)(OUTSIDE), "heights"),
        (lambda: new.utils.quantize.sparse_quantize(np.full((1, 3), np.nan)), "finite"),
        (lambda: new.utils.quantize.sparse_quantize(np.zeros((1, 4))), r"\[points, 3\]"),
        (lambda: new.utils.collate.sparse_collate([]), "one stride"),
        (lambda: new.utils.make_ntuple((1, 2), 3), "3 of them"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


COMMON_PATHS = {
    "": "SparseTensor PointTensor cat",
    ".tensor": "SparseTensor PointTensor",
    ".operators": "cat",
    ".backend": "",
    ".nn": "Conv3d BatchNorm ToBEVReduction",
    ".nn.modules.conv": "Conv3d",
    ".nn.modules.norm": "GroupNorm",
    ".nn.functional.conv": "conv3d",
    ".nn.functional.devoxelize": "calc_ti_weights spdevoxelize",
    ".nn.functional.query": "sphashquery",
    ".nn.utils.kernel": "get_kernel_offsets",
    ".utils.collate": "sparse_collate_fn",
    ".utils.quantize": "sparse_quantize",
    ".utils.utils": "make_ntuple",
}


@pytest.mark.parametrize(("name", "version"), [("torchsparse", "2.1"), ("torchsparse==1.4", "1.4")])
def test_import_paths(name, version):
    lines = [f"import sparseengine.compat; sparseengine.compat.install({name!r})"]
    for path, names in COMMON_PATHS.items():
        lines.append(f"import torchsparse{path} as module; assert module is torchsparse{path}")
        lines += [f"from torchsparse{path} import {member}" for member in names.split()]
    script = itertools.chain(lines[:1], ["import torchsparse, sys"], lines[1:])
    last = "print(torchsparse.__version__, 'torchsparse.utils.tensor_cache' in sys.modules)"
    assert run_python("\n".join([*script, last])).stdout == f"{version}.0 {version == '2.1'}\n"
