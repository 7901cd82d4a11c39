"""The geometry under the model, against brute force."""

from pathlib import Path

import numpy as np
import pytest
import torch

from sparseengine.segmentation import _relief
from sparseengine.segmentation._blocks import Blocks
from sparseengine.segmentation._optimizer import orthogonalized
from sparseengine.segmentation._outline import Outline
from sparseengine.segmentation._scenes import random_scene
from sparseengine.segmentation._scenes.rays import SOLID, Pulses, hit_solids
from sparseengine.segmentation._source import Spread


@pytest.mark.parametrize("confined", [False, True])
@pytest.mark.parametrize("radius", [1, 2, 5])
def test_an_opening_is_the_highest_minimum_of_the_windows_over_a_cell(radius, confined):
    rng = np.random.default_rng(radius)
    raster = np.where(rng.random((9, 13)) < 0.7, rng.normal(size=(9, 13)), np.inf).astype("f4")
    cells = np.argwhere(np.isfinite(raster))
    opened = _relief._opening(raster, radius, confined)
    for cell in cells:
        centres = cell - radius + np.argwhere(np.ones((2 * radius + 1,) * 2))
        centres = [c for c in centres if not confined or (cells == c).all(1).any()]
        minima = [raster[tuple(cells[abs(cells - c).max(1) <= radius].T)].min() for c in centres]
        assert opened[tuple(cell)] == max(minima)


def test_heights_ignore_a_slope_and_an_outlier_and_see_a_roof_wider_than_the_tile():
    xy = np.random.default_rng(0).uniform(-200, 200, (400_000, 2))
    roof = 20.0 * (abs(xy).max(1) < 60)
    xyz = np.c_[xy, 0.1 * xy[:, 0] + roof + 9000]
    xyz[np.argmin(abs(xy - [110, 0]).sum(1)), 2] -= 30
    widest = _relief.SURFACES - len(_relief.CONFINED_RADII) - 1
    on_roof = _relief.heights(xyz[abs(xy).max(1) < 20], xyz, 8)
    assert on_roof[:, widest].min() > 10 and abs(on_roof[:, -1]).max() < 0.05
    on_ground = _relief.heights(xyz[abs(xy - [100, 0]).max(1) < 20], xyz, 8)
    assert np.percentile(abs(on_ground[:, widest]), 99.9) < 1.5
    assert np.percentile(abs(on_ground[:, -1]), 99) < 0.02


def test_blocks_return_the_records_in_an_area():
    rng, dtype = np.random.default_rng(0), np.dtype([("xyz", "f8", 3), ("row", "i2")])
    records, blocks = np.zeros(3000, dtype), Blocks(Path("blocks"), dtype, 7.0)
    records["xyz"], records["row"] = rng.integers(-20, 20, (3000, 3)), np.arange(3000)
    for chunk in np.split(records, [0, 1000, 1001]):
        blocks.add(chunk)
    for low, high in np.sort(rng.integers(-25, 25, (30, 2, 2)), axis=1):
        inside = ((records["xyz"][:, :2] >= low) & (records["xyz"][:, :2] <= high)).all(1)
        assert sorted(blocks.within(low, high)["row"]) == np.flatnonzero(inside).tolist()


def test_an_outline_has_the_lowest_point_of_each_cell_and_a_density_that_strays_leave_alone():
    xyz = np.random.default_rng(0).uniform([-40, 100, 0], [40, 160, 9], (24_000, 3))
    outline = Outline(Path("outline"), 0.5)
    for chunk in [*np.split(xyz, 3), np.array([[1e7, -1e7, 0]])]:
        outline.add(chunk)
    outline.finish()
    lowest = {}
    for point in xyz[np.argsort(-xyz[:, 2])]:
        lowest[tuple(point[:2] // 2)] = tuple(point)
    assert sorted(map(tuple, outline.around(xyz[0, :2], xyz[0, :2]))) == sorted(lowest.values())
    assert outline.density == pytest.approx(5, rel=0.05)


def test_spreads_merge_like_one_array():
    values, spread = np.random.default_rng(0).normal(1e9, 3, 1000), Spread()
    for part in np.split(values, [0, 10, 600]):
        spread.add(np.r_[part, np.nan])
    assert (spread.count, spread.least, spread.most) == (1000, values.min(), values.max())
    assert (spread.mean, spread.deviation) == pytest.approx((values.mean(), values.std()))


def test_orthogonalizing_keeps_the_singular_vectors_and_evens_out_their_values():
    left, _, right = torch.linalg.svd(torch.randn(200, 12), full_matrices=False)
    values = left.T @ orthogonalized(left * torch.logspace(0, -2, 12) @ right) @ right.T
    assert values.diagonal().min() > 0.6 and values.diagonal().max() < 1.25
    assert (values - values.diagonal().diag()).abs().max() < 0.01


def test_pulses_stop_where_marching_down_them_first_enters_a_house():
    rng = np.random.default_rng(0)
    house = np.array([(1, -2, 0.5, 12, 8, -3, 5, 0.6, 1.5, 0, 1, 6)], SOLID)
    pulses = Pulses(
        np.c_[rng.uniform(-12, 12, (400, 2)), np.zeros(400)], rng.normal(0, 0.2, (400, 2))
    )
    heights, _ = hit_solids(pulses, house, rng)
    z = np.arange(0, 9, 0.002)[:, None]
    x, y = (pulses.ground[:, axis] + z * pulses.tilt[:, axis] for axis in range(2))
    local = (x - 1 + 1j * (y + 2)) * np.exp(-0.5j)
    ends, sides = 6 - abs(local.real), 4 - abs(local.imag)
    inside = (ends > 0) & (sides > 0) & (z < 5 + np.minimum(1.5 * ends, 0.6 * sides))
    np.testing.assert_allclose(heights, (z * inside).max(0), atol=0.003)
    assert np.sum((heights > 0) & (heights < 5)) > 3  # some hit a wall


def test_random_scenes_repeat_and_hold_every_class():
    scenes = [random_scene(seed) for seed in range(6)]
    np.testing.assert_array_equal(scenes[3].xyz, random_scene(3).xyz)
    assert all(np.isfinite(scene.xyz).all() for scene in scenes)
    assert set(np.concatenate([scene["classification"] for scene in scenes])) == {0, 1, 2, 5, 6}


@pytest.mark.parametrize("density", [0.002, 0.05, 0.4, 30])
def test_density_is_right_from_very_thin_to_dense(density):
    outline = Outline(Path("outline"), 0.5)
    outline.add(np.random.default_rng(0).uniform(0, (50_000 / density) ** 0.5, (50_000, 3)))
    outline.finish()
    assert outline.density == pytest.approx(density, rel=0.12)
