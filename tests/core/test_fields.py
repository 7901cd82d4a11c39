"""Taking fields apart, and batches whose items have origins of their own."""

import collections
import math
import pickle

import numpy as np
import pytest
import torch

import sparseengine as se
from core.cases import assert_agrees
from sparseengine import functional as F

BATCH = [2, 0, 2, 2, 0, 3, 0]
ORIGINS = torch.tensor([[770500.1, 6277500.3], [0, 0], [-31.7, 5.5], [770600.9, 6277400]]).double()


def field_of(features, points):
    return se.TensorField(features, points, torch.tensor(BATCH, device=points.device), batch_size=5)


@pytest.mark.parametrize(
    "rows",
    [
        torch.tensor([True, False, False, True, True, False, True]),
        torch.zeros(7, dtype=torch.bool),
        torch.tensor([6, 0, 0, 3, 6, 6], dtype=torch.int16).long(),
        slice(1, None, 2),
        slice(-2, None),
    ],
    ids=["mask", "none", "indices", "step", "tail"],
)
def test_indexing_takes_features_points_and_batch_alike(device, rows):
    def take(features, points):
        part = field_of(features, points)[rows if isinstance(rows, slice) else rows.to(device)]
        assert part.batch.tolist() == torch.tensor(BATCH)[rows].tolist() and part.batch_size == 5
        return torch.cat([part.features, part.points], 1)

    assert_agrees(take, lambda *columns: torch.cat(columns, 1)[rows], [(7, 2), (7, 3)], device)


def test_pruning_a_field_masks_it_and_integers_stay_exact(device):
    values = torch.arange(7, device=device)[:, None] + 2**60
    part = F.prune(field_of(values, values), values[:, 0] % 3 == 1)
    assert part.features.tolist() == part.points.tolist() == [[2**60], [2**60 + 3], [2**60 + 6]]


def test_unbinding_and_collating_a_field_sorts_it_by_item(device):
    order = sorted(range(7), key=BATCH.__getitem__)

    def there_and_back(features, points):
        parts = field_of(features, points).unbind()
        assert [(len(part), part.batch_size) for part in parts] == [(n, 1) for n in (3, 0, 3, 1, 0)]
        joined = se.collate(parts)
        assert joined.batch.tolist() == sorted(BATCH) and joined.batch_size == 5
        return torch.cat([joined.features, joined.points], 1)

    assert_agrees(there_and_back, lambda *both: torch.cat(both, 1)[order], [(7, 2), (7, 3)], device)


def test_unbound_items_stand_alone():
    field = field_of(torch.ones(7, 500, requires_grad=True), torch.rand(7, 2))
    for whole in (field, field.voxelize(1e-3)):
        assert se.nn.ReLU(inplace=True)(whole.unbind()[3]).features.requires_grad
        assert len(pickle.dumps(whole.detach().unbind()[3])) < len(pickle.dumps(whole.detach())) / 3


def test_numpy_takes_a_field_for_one_object():
    field = field_of(torch.ones(7, 1), torch.rand(7, 2))
    assert np.array([field, field[[0, 1]]], object)[0] is np.random.choice([field]) is field


def test_one_point_can_be_interpolated_and_splatted(device):
    one = se.TensorField(torch.ones(1, 1, device=device), torch.full((1, 2), 0.75, device=device))
    assert one.voxelize().at(one, "linear").features.tolist() == [[9 / 16]]
    assert (F.splat(one).features * 16).tolist() == [[9], [3], [3], [1]]


def test_a_batch_of_no_items_unbinds_into_nothing():
    assert se.TensorField(torch.ones(0, 1), torch.ones(0, 2), torch.ones(0).int()).unbind() == []


def scattered(device, sizes=(40, 0, 25, 9)):
    """Fields that lie around ORIGINS."""
    points = [torch.randn(n, 2).double() + origin for n, origin in zip(sizes, ORIGINS, strict=True)]
    return [
        se.TensorField(torch.randn(len(p), 3).double().to(device), p.to(device)) for p in points
    ]


def test_each_point_is_placed_from_the_origin_of_its_item(device):
    field = se.collate(scattered(device))
    x = field.voxelize(0.3, origin=ORIGINS)
    expected = [
        [item, *(math.floor((p - o) / 0.3) for p, o in zip(point, ORIGINS[item], strict=True))]
        for item, point in zip(field.batch.tolist(), field.points.tolist(), strict=True)
    ]
    assert x.coordinates[x.locate(field)].tolist() == expected
    assert ((x.centers()[x.locate(field)] - field.points).abs() <= 0.15 + 1e-9).all()


OPERATIONS = {
    "pool": lambda x, field: F.max_pool(x, 2).at(field).features,
    "linear": lambda x, field: x.at(field, "linear").features,
    "onto": lambda x, field: field.voxelize(sites=x).features,
    "splat": lambda x, field: F.splat(field, 0.3, origin=x.origin).centers(),
    "slice": lambda x, field: x[-7:9:2, -8:8:3].centers(),
    "dense": lambda x, field: x.from_dense(x.to_dense(), like=x).at(field).features,
    "union": lambda x, field: (x + F.prune(x, x.features[:, 0] > 0)).centers(),
    "pickle": lambda x, field: pickle.loads(pickle.dumps(x.cpu())).centers().to(x.device),
    "rebuild": lambda x, field: se.SparseTensor(
        x.features, x.coordinates, voxel_size=x.voxel_size, origin=x.origin
    ).centers(),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_collated_batch_gives_what_its_samples_give(device, name):
    fields = scattered(device, (40, 3, 25, 9))
    voxels = [field.voxelize(0.3, origin=o) for field, o in zip(fields, ORIGINS, strict=True)]
    expected = torch.cat([OPERATIONS[name](*pair) for pair in zip(voxels, fields, strict=True)])
    found = OPERATIONS[name](se.collate(voxels), se.collate(fields))
    assert len(found) and torch.allclose(found, expected, rtol=0, atol=1e-8)


def test_origins_survive_unbinding_and_collating_batches(device):
    x = se.collate(scattered(device)).voxelize(0.3, origin=ORIGINS)
    origins = [tuple(row) for row in ORIGINS.tolist()]
    assert [part.origin for part in x.unbind()] == list(x.origin) == origins
    pair = se.collate(scattered(device)[:2]).voxelize(0.3, origin=7)
    assert se.collate([pair, x]).origin == ((7, 7), (7, 7), *origins)
    assert se.collate([pair, pair]).origin == (7, 7)


def test_points_of_further_items_lie_in_no_site(device):
    fields = scattered(device)
    x = se.collate(fields).voxelize(0.3, origin=ORIGINS)
    assert set(x.locate(se.collate([*fields, fields[3]]))[-9:].tolist()) == {-1}


Sample = collections.namedtuple("Sample", ["labels", "pose"])


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda labels, pose: {"labels": labels, "pose": {"of": pose}}, "pose"),
        (lambda labels, pose: Sample(labels, {"of": pose.numpy()}), "pose"),
        (lambda labels, pose: [labels, {"of": pose}], 1),
    ],
)
def test_collate_stacks_the_parts_that_it_is_told_to(make, name):
    poses = torch.randn(2, 4, 4)
    batch = se.collate([make(torch.ones(3), poses[0]), make(torch.ones(5), poses[1])], stack=[name])
    labels, pose = batch.values() if isinstance(batch, dict) else batch
    assert labels.shape == (8,) and torch.equal(pose["of"], poses)


field = field_of(torch.ones(7, 1), torch.rand(7, 2))
x = field.voxelize(0.5, origin=torch.rand(5, 2))
plain = se.SparseTensor(torch.ones(1, 1), torch.tensor([[8, 0, 0]]))
MISTAKES = {
    "got 4 origins for 5 batch items": lambda: field.voxelize(origin=ORIGINS),
    "got 5 origins for 9 batch items": lambda: x + plain,
    "index 8 is too large for batch_size=4": lambda: se.SparseTensor(
        plain.features, plain.coordinates, origin=ORIGINS
    ),
    "has 3 axes, but the space has 2": lambda: field.voxelize(origin=torch.zeros(5, 3)),
    "origin must be finite": lambda: field.voxelize(origin=torch.full((5, 2), math.nan)),
    r"of origin \(.* in item 0 with sites of origin \(0.0, 0.0\)": lambda: x + field.voxelize(0.5),
    r"voxel_size \(0.2, 0.2\), but the sites have voxel_size \(0.5, 0.5\)": lambda: field.voxelize(
        0.2, sites=x
    ),
    r"stride \(2, 2\), but the sites have stride \(1, 1\)": lambda: field.voxelize(
        stride=2, sites=x
    ),
    r"voxel_size \(1.0, 1.0\), but the sites have": lambda: field.voxelize(1.0, sites=x),
    r"origin \(0.0, 0.0\) in item 0, but the sites": lambda: field.voxelize(origin=0, sites=x),
    r"in item 4 with sites of origin \(9.0, 9.0\)": lambda: (
        x + field.voxelize(0.5, origin=[*x.origin[:4], (9, 9)])
    ),
    "a mask, a slice or indices, got int": lambda: field[3],
    "got 1D points for 2D sites": lambda: field_of(field.features, field.features).voxelize(
        sites=x
    ),
    "sites must be a SparseTensor or a key": lambda: field.voxelize(sites=x.coordinates),
    "indices into 7 points must be from 0 to 6, got 7": lambda: field[torch.tensor([7])],
    "from 0 to 6, got -1": lambda: field[torch.tensor([-1])],
    r"bool mask \[7\].*shape \[3\]": lambda: field[torch.ones(3, dtype=torch.bool)],
    "signed integer indices, got a torch.uint8": lambda: field[torch.ones(7, dtype=torch.uint8)],
    r"mask must be bool \[7\]": lambda: F.prune(field, torch.ones(7, dtype=torch.int64)),
    "not iterable": lambda: list(field),
    r"stack names \['pose'\], but a sample has the parts \[0\]": lambda: se.collate(
        [(field,)], stack=["pose"]
    ),
    "stack must be a list": lambda: se.collate([{"a": 1}], stack="a"),
    r"cannot stack samples of shapes \[2\] and \[3\]": lambda: se.collate(
        [(torch.ones(2),), (torch.ones(3),)], stack=[0]
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    with pytest.raises((ValueError, TypeError), match=message):
        MISTAKES[message]()
