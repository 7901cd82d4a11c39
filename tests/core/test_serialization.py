"""Space-filling curves, by their defining properties and in Python's own integers."""

import random

import pytest
import torch

import sparseengine as se
from core.cases import coordinates, random_sites
from sparseengine import functional as F

curves = pytest.mark.parametrize("curve", ["z", "z-trans", "hilbert", "hilbert-trans"])


def interleaved(cell, bits):
    return int("0" + "".join(str(c >> bit & 1) for bit in range(bits)[::-1] for c in cell), 2)


@pytest.mark.parametrize(("ndim", "bits"), [(1, 62), (2, 31), (3, 21), (3, 0), (8, 7)])
def test_z_order_interleaves_bits(device, ndim, bits):
    cells = torch.randint(2**bits, (50, ndim))
    found = F.encode_curve(cells.to(device), bits)
    assert found.tolist() == [interleaved(cell, bits) for cell in cells.tolist()]


@pytest.mark.parametrize(("ndim", "bits"), [(1, 5), (2, 4), (3, 3), (4, 2), (8, 1)])
def test_a_hilbert_curve_visits_each_cell_in_unit_steps_and_cube_by_cube(device, ndim, bits):
    cells = F.decode_curve(torch.arange(2 ** (ndim * bits), device=device), bits, "hilbert", ndim)
    cells = cells.cpu()
    assert len(cells.unique(dim=0)) == len(cells) and cells.max() == 2**bits - 1
    assert not cells[0].any() and (cells.diff(dim=0).abs().sum(1) == 1).all()
    for level in range(bits):
        cubes = (cells >> level).view(-1, 2 ** (ndim * level), ndim)
        assert (cubes == cubes[:, :1]).all()


def test_the_hilbert_curve_is_oriented_as_published_weights_expect():
    cells = torch.tensor([[5, 10, 20], [31, 0, 0], [1, 2, 3]])
    assert F.encode_curve(cells, 5, "hilbert").tolist() == [7865, 32767, 22]


@curves
@pytest.mark.parametrize(("ndim", "bits"), [(1, 9), (2, 31), (3, 21), (7, 9)])
def test_decoding_undoes_encoding(device, curve, ndim, bits):
    cells = torch.randint(2**bits, (50, ndim)).to(device)
    codes = F.encode_curve(cells, bits, curve)
    assert torch.equal(F.decode_curve(codes, bits, curve, ndim), cells)
    if curve.endswith("trans") and ndim > 1:
        exchanged = cells[:, [1, 0, *range(2, ndim)]]
        assert torch.equal(F.encode_curve(exchanged, bits, curve.removesuffix("-trans")), codes)


def counted_from_corner(sites, stride):
    """Each site's item and cell, as `serialize` describes them, and the bits that they need."""
    cells = []
    for item, *site in sites:
        axes = zip(*(other[1:] for other in sites if other[0] == item), strict=True)
        cells.append([(c - min(0, *axis)) // stride for c, axis in zip(site, axes, strict=True)])
    return [site[0] for site in sites], cells, max(map(max, cells)).bit_length()


@curves
@pytest.mark.parametrize("seed", range(8))
def test_rows_are_sorted_by_item_and_then_by_code(device, curve, seed):
    rng = random.Random(seed)
    ndim, stride = rng.choice([1, 2, 3, 3, 6]), rng.choice([1, 2, 3])
    # Only the Z-order is known here for codes beyond 63 bits.
    placement = "far" if curve == "z" and seed % 2 else rng.choice(["near", "positive"])
    sites = random_sites(rng, ndim, 80, (stride,) * ndim, placement)
    items, cells, bits = counted_from_corner(sites, stride)
    if curve == "z":
        codes = [interleaved(cell, bits) for cell in cells]
    else:
        codes = F.encode_curve(torch.tensor(cells), bits, curve).tolist()
    features = torch.ones(len(sites), 1, device=device)
    x = se.SparseTensor(features, coordinates(sites, ndim, device), stride=stride)
    F.serialize(x, curve)[0].zero_()  # What is cached must not change.
    order, inverse = F.serialize(x, curve)
    assert order.tolist() == sorted(range(len(sites)), key=lambda row: (items[row], codes[row]))
    assert order[inverse].tolist() == list(range(len(sites)))


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("cells of 2 bits must be from 0 to 3, got 4", lambda c: F.encode_curve(c + 4, 2)),
        ("from 0 to 3, got -1", lambda c: F.encode_curve(c - 1, 2)),
        ("bits for 3 axes .* from 0 to 21, got 22", lambda c: F.encode_curve(c, 22)),
        ("cells must be integer", lambda c: F.encode_curve(c.float(), 2)),
        ("curve must be one of", lambda c: F.encode_curve(c, 2, "peano")),
        ("3 axes and 1 bits must be from 0 to 7, got 8", lambda c: F.decode_curve(c[0] + 8, 1)),
        ("serialize takes a SparseTensor", F.serialize),
    ],
)
def test_mistakes_are_named(message, call):
    with pytest.raises((ValueError, TypeError), match=message):
        call(torch.zeros(1, 3, dtype=torch.int64))
