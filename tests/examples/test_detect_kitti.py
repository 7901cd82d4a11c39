"""examples/detect.py on a made-up folder in KITTI's layout."""

import csv
import importlib
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from kitti_files import corners, dont_care_line, pixels, write_frame
from sparseengine import io, ops
from sparseengine.models import BevDetector

RANGE = (0, -8, -3, 16, 8, 1)
CAR, CYCLIST = (1.5, 1.7, 4, -2, 1.7, 9, 0.4), (1.8, 0.7, 1.9, 3, 1.7, 7, -2.5)
FRAMES = {
    "000000": [("Car", CAR), ("Cyclist", CYCLIST)],
    "000007": [("Car", (1.4, 1.6, 3.8, 1, 1.7, 11, 2.0))],
    "000010": [],
}


@pytest.fixture
def example(monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module


@pytest.fixture
def root(tmp_path):
    for seed, (name, objects) in enumerate(FRAMES.items()):
        write_frame(tmp_path / "training", name, objects, seed)
    return tmp_path / "training"


@pytest.fixture
def run(example, root, tmp_path):
    def with_options(*options):
        common = ["--kitti", tmp_path, "--out", tmp_path / "out", "--device", "cpu", "--steps", 2]
        example("detect").main([*map(str, [*common, "--range", *RANGE, *options])])
        return tmp_path / "out"

    return with_options


@pytest.fixture
def detector(example):
    model = BevDetector(classes=2, point_range=RANGE, full_heading=True)
    return example("detection.detector").Detector(model, ["car", "Cyclist"], False)


@pytest.mark.slow
def test_a_fitted_detector_finds_the_objects_and_their_headings(run, root, capsys):
    out = run("--steps", 250, "--no-augment", "--predict", root / "velodyne/000007.bin")
    assert "is not an accuracy" in capsys.readouterr().out
    rows = list(csv.DictReader((out / "results/objects.csv").read_text().splitlines()))
    assert [row["class"] for row in rows] == ["Car", "Car", "Cyclist"]
    assert all(float(row["iou"]) > 0.5 and float(row["heading_error"]) < 15 for row in rows)
    name, *numbers = (out / "results/data/000007.txt").read_text().splitlines()[0].split()
    assert name == "Car"
    assert [*map(float, numbers[7:14])] == pytest.approx(FRAMES["000007"][0][1], abs=0.3)
    assert (out / "000007.objects.csv").read_text().splitlines()[1].endswith(",Car")

    shutil.rmtree(root / "label_2")
    run("--checkpoint", out / "detector.pt")
    for name in FRAMES:
        first, second = (out / each / f"data/{name}.txt" for each in ("results", "results.1"))
        assert first.read_text() == second.read_text()


def test_held_out_frames_are_scored(run, root, capsys):
    out = run("--hold-out", 0.3, "--classes", "Car")
    printed = capsys.readouterr().out
    assert "Training on 2 frames" in printed and "trained on" not in printed
    assert [path.name for path in (out / "results/data").iterdir()] == ["000010.txt"]
    run("--checkpoint", out / "detector.pt", "--classes", "car", "--score", 0)
    printed = capsys.readouterr().out
    assert "2 of these frames were trained on" in printed and ", 0 false" not in printed
    run("--checkpoint", out / "detector.pt", "--hold-out", 0.6)
    assert "1 of these frames were trained on" in capsys.readouterr().out
    for sweep in (root / "velodyne").iterdir():  # Other frames of the same names.
        sweep.write_bytes(sweep.read_bytes()[16:])
    run("--checkpoint", out / "detector.pt")
    assert "trained on" not in capsys.readouterr().out
    with pytest.raises(SystemExit, match="was trained with --classes Car,"):
        run("--checkpoint", out / "detector.pt", "--classes", "Van")


def test_split_lists(example, root):
    split, listed = example("detection.kitti").Folder(root).split, root / "list.txt"
    listed.write_bytes(b"\xef\xbb\xbf000010\r\n0\r\n\r\n10\r\n")
    both = ["000010", "000000"]
    assert split(None, listed, 0) == (["000007"], both)
    assert split(listed, None, 0) == (both, both)
    assert split(listed, None, 0.5) == (["000010"], ["000000"])
    listed.write_text("000007\n000008\n")
    with pytest.raises(ValueError, match=r"list\.txt: line 2: '000008' is no frame"):
        split(listed, None, 0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--classes", "Car", "Bus"], r"no training frame has a Bus; they have Car \(2\)"),
        (["--range", 30, 0, -3, 40, 8, 1], "no training frame has a Car .* within"),
        (["--range", 0, -8, 5, 16, 8, 9], "no training frame has a Car .* within"),
        (["--learning-rate", 1e12, "--steps", 20], "lower --learning-rate"),
        (["--hold-out", 0.99], "none is left to train on"),
        (["--kitti", "nowhere"], "has no folder velodyne"),
    ],
)
def test_bad_options_are_named(run, options, cause):
    with pytest.raises(SystemExit, match=cause):
        run(*options)


@pytest.mark.parametrize("name", ["calib/000010.txt", "label_2/000010.txt", "velodyne/000010.bin"])
def test_a_damaged_file_stops_the_run_before_training(run, root, capsys, name):
    (root / name).write_text("Car 1 2")
    with pytest.raises(SystemExit, match=Path(name).name):
        run("--hold-out", 0.3)
    assert "Training" not in capsys.readouterr().out


def test_only_the_cameras_view_counts(example, root):
    folder = example("detection.kitti").Folder
    ahead, all_around = (folder(root, each).frame("000000") for each in (False, True))
    assert ahead.points()[:, 0].min() > 0 > all_around.points()[:, 0].min()
    boxes = torch.tensor([[9.0, 0, -1, 4, 2, 1.5, 0], [2, 12, -1, 4, 2, 1.5, 0]])
    assert ahead.covers(boxes).tolist() == [True, False] and all_around.covers(boxes).all()
    (root / "image_2").mkdir()
    example("PIL.Image").new("L", (640, 200)).save(root / "image_2/000000.png")
    assert folder(root).frame("000000").calibration.image_size == (640, 200)


def test_augmented_boxes_keep_their_points_and_their_front(example, root, detector):
    kitti = example("detection.kitti")
    frames = [kitti.Folder(root).frame("000000")]
    samples = kitti.samples(frames, detector, np.random.default_rng(0), True)
    for _ in range(8):
        points, boxes, labels = next(samples)
        assert labels.tolist() == [0, 1]
        masks = ops.points_in_boxes_all(points[None], boxes[None], "center")[0].T.bool()
        for box, inside in zip(boxes, masks, strict=True):
            tall = points[inside & (points[:, 2] > box[2] + 0.1), :2] - box[:2]
            assert (
                inside.sum() > 190 and (tall @ torch.stack([box[6].cos(), box[6].sin()]) > 0).all()
            )


def test_look_alikes_and_dont_care_regions_are_not_errors(example, root, detector, capsys):
    van, far, unlabelled, nothing = (
        (1.5, 1.7, 4, x, 1.7, z, 0) for x, z in [(3, 6), (0, 30), (7, 14), (-8, 14)]
    )
    write_frame(root, "a", [("Car", box) for box in (van, far, unlabelled, nothing, CAR)])
    write_frame(root, "b", [("Car", CAR), ("Van", van), ("Car", far)])
    seen = pixels(corners(unlabelled))
    with (root / "label_2/b.txt").open("a") as file:
        file.write(dont_care_line([*seen.min(0), *seen.max(0)]))
    frame = example("detection.kitti").Folder(root).frame("b")
    boxes = torch.tensor(io.read_kitti_labels(root / "label_2/a.txt", frame.calibration).boxes)
    results = example("detection.kitti_results")
    found = results.Found(boxes.float(), torch.linspace(0.9, 0.5, 5), torch.zeros(5))
    results.report(detector, [results.Outcome(frame, found, torch.ones(2))], 0.4, root / "o.csv")
    printed = capsys.readouterr().out
    assert "car: 1 of 2 labelled" in printed and "1 found, 1 false" in printed
    assert "AP at 3D IoU 0.5: 0.500" in printed
