"""The detector and its example."""

import importlib
import math
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from ops.samples import uniform
from sparseengine import ops
from sparseengine.models import BevDetector

RANGE = (0, -4, -2, 13, 4, 1.5)  # Not a multiple of the stride.
BOXES = torch.tensor([[3, 1, -1, 4, 1.8, 1.5, 0.5], [9, -2, 0, 2, 1, 1, -1.2]])


@pytest.fixture
def example(monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module


def cloud(count, seed=0):
    return uniform([*RANGE[:3], 0], [*RANGE[3:], 1], count, 4, seed=seed).float()


def test_maps_fitted_to_the_loss_decode_to_the_boxes():
    model, labels = BevDetector(4, 3, point_range=RANGE), torch.tensor([2, 0])
    maps = torch.zeros(2, 11, 17, 10)
    maps[:, :3] = -4
    optimizer = torch.optim.Adam([maps.requires_grad_()], 0.2)
    for _ in range(80):
        optimizer.zero_grad()
        model.loss(maps, [BOXES[:0], BOXES], [labels[:0], labels]).backward()
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= 0.96
    (nothing, _, _), (boxes, _, found_labels) = model.decode(maps, 0.25)
    order = boxes[:, 0].argsort()
    assert len(nothing) == 0 and found_labels[order].tolist() == [2, 0]
    assert_close(boxes[order], BOXES, atol=0.1, rtol=0)


def test_a_full_heading_tells_front_from_back():
    model = BevDetector(4, point_range=RANGE, full_heading=True)
    truths = [BOXES[:1].clone() for _ in range(6)]
    for truth, yaw in zip(truths, [0.1, 1.6, 3.1, -3.1, -1.6, -1.5], strict=True):
        truth[0, 6] = yaw
    maps = torch.zeros(6, 11, 17, 10)
    maps[:, 0] = -4
    optimizer = torch.optim.Adam([maps.requires_grad_()], 0.2)
    for _ in range(80):
        optimizer.zero_grad()
        model.loss(maps, truths).backward()
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= 0.96
    found = torch.cat([boxes for boxes, _, _ in model.decode(maps, 0.25)])
    assert_close(found, torch.cat(truths), atol=0.03, rtol=0)
    with pytest.raises(ValueError, match=r"full_heading=False takes maps \[B, 9, X, Y\]"):
        BevDetector(4, point_range=RANGE).decode(maps)


def test_a_pickle_without_the_heading_option_works():
    model, points = BevDetector(4, point_range=RANGE).eval(), [cloud(300)]
    expected = model.decode(model(points), 0)
    del model.full_heading
    model = pickle.loads(pickle.dumps(model))
    assert_close(model.decode(model(points), 0), expected)


def test_every_parameter_learns(device):
    model = BevDetector(4, point_range=RANGE).to(device)
    maps = model([cloud(300).to(device), cloud(0).to(device)])
    model.loss(maps, [BOXES.to(device), BOXES[:0].to(device)]).backward()
    assert maps.shape == (2, 9, 17, 10)
    assert all(p.grad.any() and p.grad.isfinite().all() for p in model.parameters())


def test_clouds_in_a_batch_do_not_mix():
    model, clouds = BevDetector(4, point_range=RANGE).eval(), [cloud(200), cloud(300, seed=1)]
    assert_close(model(clouds), torch.cat([model([each]) for each in clouds]))


@pytest.mark.parametrize("training", [False, True])
def test_every_point_outside_the_range(training):
    model = BevDetector(4, point_range=RANGE).train(training)
    points = torch.cat([cloud(50) + 100, torch.full((1, 4), math.nan)])
    assert not model.backbone(model._voxels([points])).to_bev().any()
    maps = model([points])
    model.loss(maps, [BOXES]).backward()
    assert len(model.decode(maps)[0][0]) == 0
    assert all(p.grad.isfinite().all() for p in model.parameters())


def test_autocast():
    model, points = BevDetector(4, point_range=RANGE).eval(), [cloud(300)]
    expected = model.loss(model(points), [BOXES])
    with torch.autocast("cpu"):
        assert_close(model.loss(model(points), [BOXES]), expected, rtol=0.02, atol=0)


def test_bad_input_is_named():
    model = BevDetector(point_range=RANGE)
    with pytest.raises(ValueError, match=r"list of \[points, 3\] clouds, got \[\[9, 4\]\]"):
        model([cloud(9)])
    maps = model([cloud(9)[:, :3]])
    with pytest.raises(ValueError, match="labels must be from 0 to 0"):
        model.loss(maps, [BOXES], [torch.tensor([0, 1])])
    with pytest.raises(ValueError, match="positive sizes"):
        model.loss(maps, [-BOXES])


def test_average_precision(example):
    score = example("detection.scoring").average_precision
    miss = BOXES[:1] + 50
    # In order: a hit, a duplicate, a miss and a hit, out of three true boxes.
    found = [
        (BOXES[[0, 0]], torch.tensor([0.8, 0.9])),
        (torch.cat([miss, BOXES[1:]]), torch.tensor([0.7, 0.6])),
    ]
    assert score(found, [BOXES[:1], BOXES], 0.5) == pytest.approx((1 + 2 / 4) / 3)
    assert score([(BOXES[:0], torch.ones(0))], [BOXES], 0.5) == 0
    assert score([(BOXES, torch.ones(2))], [BOXES[:0]], 0.5) == 0


def test_scenes_have_returns_in_their_cars_and_shadows_behind_solid_things(example):
    scenes = example("detection.scenes")
    scene = scenes.make_scene(3)
    assert len(scene.cars) > 3 and len(scene.distractors) > 0
    for points, cars in (scene[:2], scenes.augmented(scene, np.random.default_rng(0))):
        padded = cars + torch.tensor([0, 0, 0, 0.2, 0.2, 0.2, 0])
        inside = ops.points_in_boxes_all(points[None], padded[None], "center")[0]
        assert inside.sum(0).min() >= scenes.LEAST_RETURNS

    sweep = scenes._Sweep(np.random.default_rng(0))
    sweep.cast(0, [10, 0, 0, 2, 8, 9, 0], [scenes._Block(2, 8, -1, 9)])
    points, owners = sweep.returns()
    assert abs(points[owners == 0, 0] - 9).max() < 0.1
    assert not ((points[:, 0] > 9.1) & (abs(points[:, 1]) < 0.4 * points[:, 0])).any()


def test_the_example_trains_and_then_predicts_from_its_checkpoint(example, tmp_path, capsys):
    main, sweep = example("detect").main, tmp_path / "sweep.bin"
    cloud(500).numpy().tofile(sweep)
    options = ["--device", "cpu", "--score", "0", "--predict", str(sweep), "--out"]
    main(["--steps", "2", "--test-scenes", "1", *options, str(tmp_path / "a")])
    assert "AP at 3D IoU 0.5" in capsys.readouterr().out
    assert (tmp_path / "a/synthetic.png").read_bytes().startswith(b"\x89PNG")
    main(["--checkpoint", str(tmp_path / "a/detector.pt"), *options, str(tmp_path / "b")])
    first, second = ((tmp_path / name / "sweep.cars.csv").read_text() for name in "ab")
    assert first == second and len(first.splitlines()) > 1
    with pytest.raises(SystemExit, match="no checkpoint of this script"):
        main(["--checkpoint", str(sweep), *options, str(tmp_path / "c")])


def test_the_example_reads_a_checkpoint_of_its_first_format(example, tmp_path):
    model, points = BevDetector().eval(), cloud(500)[:, :3]
    stored = {"format": "sparseengine detector 1", "weights": model.state_dict()}
    torch.save(stored, tmp_path / "detector.pt")
    detector = example("detection.detector").load_detector(tmp_path / "detector.pt")
    assert_close(tuple(detector.find(points, 0)), model.decode(model([points]), 0)[0])


def test_heading_errors(example):
    errors = example("detection.scoring").heading_errors
    turned = BOXES.clone()
    turned[:, 6] += torch.tensor([350.0, -170]).deg2rad()
    assert errors(turned, BOXES).tolist() == pytest.approx([10, 170], abs=1e-3)
    assert errors(turned, BOXES, False).tolist() == pytest.approx([10, 10], abs=1e-3)
