"""Dense forms and spatial slicing, against torch's own indexing."""

import random

import pytest
import torch

import sparseengine as se
from core.cases import assert_agrees, random_tensor, sites_of, sparse, values_of

dimensions = pytest.mark.parametrize("ndim", [1, 2, 3, 4, 7])


def random_grid(ndim):
    """[2, 3, *shape], and the mask of its present sites."""
    shape = [7, 5, 6, 3, 2, 2, 2][:ndim]
    return (2, 3, *shape), torch.rand(2, *shape) < 0.4


def from_dense(grid, mask, **options):
    return se.SparseTensor.from_dense(grid, mask=mask.to(grid.device), **options)


@dimensions
@pytest.mark.parametrize(
    ("convert", "reference"),
    [
        (lambda x: x.to_dense(), lambda grid: grid),
        (lambda x: x.to_dense(channels_last=True), lambda grid: grid.movedim(1, -1)),
        (lambda x: x.to_bev(), lambda grid: grid.movedim(-1, 2).flatten(1, 2)),
        (lambda x: x.to_bev(0), lambda grid: grid.flatten(1, 2)),
        (lambda x: x.to_bev(0, "sum"), lambda grid: grid.sum(2)),
    ],
    ids=["dense", "channels_last", "bev", "bev_first_axis", "bev_sum"],
)
def test_dense_forms(device, ndim, convert, reference):
    shape, mask = random_grid(ndim)
    assert_agrees(
        lambda grid: convert(from_dense(grid, mask, begin=-3, stride=2)),
        lambda grid: reference(grid * mask[:, None]),
        [shape],
        device,
    )


@pytest.mark.parametrize("ndim", [1, 3, 6])  # torch's COO gradients take up to 7 sparse axes.
def test_coo_tensors(device, ndim):
    shape, mask = random_grid(ndim)

    def both_ways(grid):
        coo = from_dense(grid, mask, begin=-3).to_coo()
        return coo.to_dense().movedim(-1, 1) + se.SparseTensor.from_dense(coo).to_dense()

    assert_agrees(both_ways, lambda grid: 2 * grid * mask[:, None], [shape], device)


@pytest.mark.parametrize("how", ["mean", "max"])
def test_a_bird_s_eye_view_reduces_the_present_rows_only(device, how):
    shape, mask = random_grid(3)
    present = mask[:, None]

    def reference(grid):
        if how == "mean":
            return (grid * present).sum(-1) / present.sum(-1).clamp(min=1)
        return torch.where(present.any(-1), grid.masked_fill(~present, -torch.inf).amax(-1), 0)

    assert_agrees(
        lambda grid: from_dense(grid, mask).to_bev(reduce=how), reference, [shape], device
    )


@dimensions
@pytest.mark.parametrize("channels_last", [False, True])
def test_a_round_trip_keeps_sites_and_placement(device, ndim, channels_last):
    x = random_tensor(device, ndim=ndim, stride=(2,) * ndim)
    x = se.SparseTensor(x.features, x.coordinates, stride=2, voxel_size=0.1, origin=6277500.1)
    grid = x.to_dense(channels_last=channels_last)
    back = se.SparseTensor.from_dense(grid, channels_last=channels_last, like=x)
    assert sites_of(back) == sorted(sites_of(x)) and not (back - x).features.any()
    assert (back.stride, back.voxel_size, back.origin) == (x.stride, x.voxel_size, x.origin)
    assert torch.equal(back.to_dense(channels_last=channels_last), grid)


@dimensions
@pytest.mark.parametrize("seed", range(6))
def test_slices_and_crops_are_those_of_the_dense_tensor(device, ndim, seed):
    rng = random.Random(f"{ndim}{seed}")
    shape, mask = random_grid(ndim)
    slices, windows, begin, size = [], [], [], []
    for extent in shape[2:]:
        start = rng.randrange(extent)
        stop = rng.randint(start + (seed > 0), extent)
        from_end = [stop - extent] if stop < extent else []
        slices.append(
            slice(
                rng.choice([None, start, start - extent]),
                rng.choice([None, stop, *from_end]),
                rng.choice([None, 2, 3]),
            )
        )
        begin.append(rng.choice([None, start]))
        size.append(rng.choice([None, -1, stop - start]))
        end = None if size[-1] in (None, -1) else (begin[-1] or 0) + size[-1]
        windows.append(slice(begin[-1], end))
    stride = 1 + seed % 2
    for take, index in (
        (lambda x: x[tuple(slices)], slices),
        (lambda x: x.crop(begin, size), windows),
    ):
        assert_agrees(
            lambda grid, take=take: take(from_dense(grid, mask, stride=stride)).to_dense(),
            lambda grid, index=index: (grid * mask[:, None])[(..., *index)],
            [shape],
            device,
        )


def test_without_bounds_negative_positions_are_cells(device):
    x = sparse({3: 1, -2: 2, 0: 3, -5: 4}, device)
    assert list(values_of(x[-2:]).items()) == [(3, 1), (-2, 2), (0, 3)]
    assert values_of(x.crop([-9], [5])) == {-5: 4}
    assert len(x[50:]) == len(x[:-50]) == 0


def test_an_ellipsis_stands_for_whole_axes(device):
    x = random_tensor(device)
    assert sites_of(x[..., 0:1]) == [site for site in sites_of(x) if site[3] == 0]
    assert sites_of(x[0:1]) == [site for site in sites_of(x) if site[1] == 0]


def test_a_stepped_slice_keeps_its_cells_in_place(device):
    y = sparse({1: 1, 2: 2, 5: 3}, device, voxel_size=0.5, origin=10)[1::2]
    corners = y.centers() - 0.5
    assert corners.flatten().tolist() == [10.5, 12.5] and y.features.tolist() == [[1], [3]]
