"""KITTI's labels, results and calibration."""

import dataclasses
import itertools
import re

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from kitti_files import Rig, corners, dont_care_line, in_camera, label_line, pixels
from sparseengine import io, ops

CAR = (1.5, 1.7, 4.2, -3.0, 1.6, 14.0, 2.4)
LABELS = (
    label_line("Car", CAR)
    + dont_care_line((500, 170, 590.5, 190))
    + label_line("Fußgänger", (1.8, 0.5, 0.9, 2, 1.5, 8, -0.3))
)


@pytest.fixture
def load(tmp_path):
    def from_content(labels=LABELS, calibration=None):
        for name, content in ("label.txt", labels), ("calib.txt", calibration or Rig().text()):
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        camera = io.read_kitti_calibration(tmp_path / "calib.txt")
        return io.read_kitti_labels(tmp_path / "label.txt", camera), camera

    return from_content


def random_boxes(count=50):
    low, high = [1, 0.5, 0.5, -20, 0, 6, -np.pi], [3, 2.5, 6, 20, 3, 60, np.pi]
    return np.random.default_rng(0).uniform(low, high, (count, 7))


def lines_of(boxes):
    return "".join(label_line("Car", box) for box in boxes)


def assert_same(first, second):
    assert first.names.tolist() == second.names.tolist()
    assert (first.scores is None) == (second.scores is None)
    for field in dataclasses.fields(first):
        if field.name != "names" and (values := getattr(first, field.name)) is not None:
            assert_allclose(values, getattr(second, field.name), atol=1e-5, err_msg=field.name)


def written_results(tmp_path, boxes, camera):
    results = io.KittiLabels(boxes, ["Car"] * len(boxes), torch.linspace(0, 1, len(boxes)))
    io.write_kitti_labels(tmp_path / "out.txt", results, camera)
    assert_allclose(io.read_kitti_labels(tmp_path / "out.txt", camera).boxes, boxes, atol=1e-5)
    return np.loadtxt(tmp_path / "out.txt", usecols=range(1, 16), ndmin=2)


# An upright box can follow a tilted one only to the tilt times its half-diagonal.
@pytest.mark.parametrize(("pan", "tilt", "slack"), [(0, 0, 1e-9), (2, 0, 1e-9), (0.1, 0.01, 0.05)])
def test_boxes_have_the_corners_that_the_camera_frame_gives(load, pan, tilt, slack):
    rig, boxes = Rig(pan, tilt), random_boxes()
    labels, _ = load(lines_of(boxes), rig.text())
    expected = np.stack([rig.to_lidar(corners(box)) for box in boxes])
    assert_allclose(ops.box_corners(torch.from_numpy(labels.boxes)), expected, atol=slack, rtol=0)
    assert_allclose(labels.boxes[:, :3], expected.mean(1), atol=1e-9)


def test_every_column_is_read(load):
    labels, _ = load()
    assert labels.names.tolist() == ["Car", "Fußgänger"] and labels.scores is None
    assert (labels.truncation[0], labels.occlusion[0], labels.alpha[0]) == (0.25, 1, -0.5)
    assert labels.image_boxes.tolist() == [[10, 20, 30.5, 40]] * 2
    assert labels.dont_care.tolist() == [[500, 170, 590.5, 190]]


@pytest.mark.parametrize("text", ["", "\n", "\ufeff", " \r\n\r\n", dont_care_line((1, 2, 3, 4))])
def test_a_frame_without_objects(load, text):
    labels, _ = load(text)
    assert (labels.boxes.shape, labels.image_boxes.shape) == ((0, 7), (0, 4))
    assert labels.dont_care.shape == ("DontCare" in text, 4)


@pytest.mark.parametrize("text", [LABELS, "", re.sub("(?m)^([CF].*)", r"\1 1.5e-9", LABELS)])
def test_what_was_read_is_written_back(load, tmp_path, text):
    labels, camera = load(text)
    io.write_kitti_labels(tmp_path / "out.txt", labels, camera)
    again = io.read_kitti_labels(tmp_path / "out.txt", camera)
    assert_same(labels, again)
    assert np.array_equal(labels.scores, again.scores)
    rows = [line.split() for line in (tmp_path / "out.txt").read_bytes().splitlines()]
    # The evaluation scans a fixed number of columns, and the occlusion as an integer.
    assert all(len(row) == 15 + (labels.scores is not None) and int(row[2]) < 4 for row in rows)


def test_results_are_in_the_camera_frame_with_alpha_and_a_clipped_image_box(load, tmp_path):
    boxes = random_boxes()
    labels, camera = load(lines_of(boxes))
    table = written_results(tmp_path, labels.boxes, camera)
    assert_allclose(table[:, 7:14], boxes, atol=1e-5)
    assert (table[:, :2] == -1).all() and (abs(table[:, 2]) <= np.pi).all()
    assert_allclose(table[:, 14], np.linspace(0, 1, len(boxes)), atol=1e-7)
    for row, box in zip(table, boxes, strict=True):
        sight = complex(box[5], box[3])
        assert np.exp(1j * row[2]) * sight / abs(sight) == pytest.approx(np.exp(1j * box[6]), 1e-5)
        seen = pixels(corners(box)).clip(0, [1241, 374])
        expected = np.r_[seen.min(0), seen.max(0)] * np.ptp(seen, axis=0).all()
        assert_allclose(row[3:7], expected, atol=0.006)


def test_boxes_behind_the_camera(load, tmp_path):
    behind, beside = (1.5, 1.7, 4, 0, 1.6, -9, 0), (1.5, 1.7, 4, -30, 1.6, 0, 1)
    passing = (1.5, 1.7, 9, 2.5, 1.7, 2, np.pi / 2)
    labels, camera = load(lines_of([behind, beside, passing]))
    rectangles = written_results(tmp_path, labels.boxes, camera)[:, 3:7]
    assert not rectangles[:2].any()
    steps = np.linspace(0, 1, 21)
    inside = in_camera(passing, np.array(list(itertools.product(steps - 0.5, steps - 0.5, steps))))
    seen = pixels(inside[inside[:, 2] > 0]).clip(0, [1241, 374])
    assert_allclose(rectangles[2], np.r_[seen.min(0), seen.max(0)], atol=0.01)


def test_points_in_view(load):
    points = np.random.default_rng(0).uniform(-20, 20, (2000, 3))
    u, v = pixels(points).T
    expected = (points[:, 2] > 0) & (u >= 0) & (u < 900) & (v >= 0) & (v < 300)
    camera = dataclasses.replace(load()[1], image_size=(900, 300))
    assert expected.any() and (camera.in_view(Rig().to_lidar(points)) == expected).all()
    assert not camera.in_view([[np.nan, 0, 0], [np.inf, 0, 0]]).any()


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("cp1252"),
        lambda text: "\n" + text.replace("\n", " \n\n"),
        lambda text: text.replace(" ", "\t").rstrip(),
        lambda text: text.replace(".", ","),
    ],
)
def test_files_as_people_save_them(load, save):
    assert_same(load()[0], load(save(LABELS), save(Rig().text()))[0])


def test_calibration_of_the_other_benchmarks(load):
    rig = Rig()
    tracking = rig.text().replace("R0_rect:", "R_rect").replace("Tr_velo_to_cam:", "Tr_velo_cam")
    raw = "calib_time: 09-Jan-2012 13:57:47\n" + rig.text().replace("P2", "P_rect_02")
    pose = rig.rectify @ np.c_[rig.turn, rig.shift]
    odometry = rig.text().split("R0_rect")[0] + "Tr: " + " ".join(map(str, pose.flat))
    for text in (tracking, raw.replace("R0_rect", "R_rect_00"), odometry):
        assert_same(load()[0], load(calibration=text)[0])


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (" -0.3\n", "\n", "line 3: has 14 columns"),
        (" -0.3\n", " -0.3 0.9\n", "line 3: has 16 columns, but the objects before it have 15"),
        ("Car", "0 5 Car", "line 1: has 17 columns"),
        ("Car", "Race car", "line 1: 'car' is not a number"),
        ("Car", '"Car"', "line 1: .* is not a plain class name"),
        ("4.2", "4.2m", "line 1: '4.2m' is not a number"),
        ("4.2", "nan", "line 1: 'nan' is not a finite number"),
        ("4.2", "-1", "line 1: Car has no 3D box"),
        ("Car 0.25 1", "Car 0.25 0.5", "line 1: the occlusion"),
    ],
)
def test_damaged_labels_are_named(load, old, new, cause):
    with pytest.raises(ValueError, match=f"label.txt: {cause}"):
        load(LABELS.replace(old, new))


@pytest.mark.parametrize(
    ("pattern", "new", "cause"),
    [
        ("R0_rect.*", "", "has no line that starts with R0_rect"),
        (r"P2: \S+", "P2:", "line 2: P2 has 11 values, but needs 12"),
        (r"P2: \S+", "P2: x", "line 2: 'x' is not a number"),
        ("P3", "P2", "line 3: P2 is given again"),
        ("P2.*", "P2:" + " 0" * 12, "projection .* is singular"),
        ("R0_rect.*", "R0_rect:" + " 0" * 9, ".* must be a rotation"),
        ("Tr_velo_to_cam.*", "Tr_velo_to_cam: 1 0 0 0 0 1 0 0 0 0 1 0", "the camera's y axis is 9"),
    ],
)
def test_damaged_calibration_is_named(load, pattern, new, cause):
    with pytest.raises(ValueError, match=f"calib.txt: {cause}"):
        load(calibration=re.sub(pattern, new, Rig().text()))


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"names": ["traffic cone"]}, ValueError, "one printable word"),
        ({"names": ["Car\n"]}, ValueError, "one printable word"),
        ({"names": [""]}, ValueError, "one printable word"),
        ({"names": ['"Car"']}, ValueError, "without quotes"),
        ({"names": ["DontCare"]}, ValueError, "pass dont_care="),
        ({"names": ["Car", "Van"]}, ValueError, "2 names for 1 boxes"),
        ({"names": "C"}, TypeError, "a class name for each box"),
        ({"names": [0]}, TypeError, "must be strings"),
        ({"boxes": np.ones((1, 6))}, ValueError, r"boxes must have shape \[any, 7\]"),
        ({"boxes": np.zeros((1, 7))}, ValueError, "positive sizes"),
        ({"scores": [np.nan]}, ValueError, "scores must be finite"),
        ({"scores": [1, 2]}, ValueError, r"scores must have shape \[1\]"),
        ({"occlusion": [0.5]}, ValueError, "occlusion must be"),
    ],
)
def test_bad_objects_are_refused(change, error, cause):
    with pytest.raises(error, match=cause):
        io.KittiLabels(**{"boxes": np.ones((1, 7)), "names": ["Car"]} | change)


def test_a_name_changed_in_place_is_written_whole_or_refused(load, tmp_path):
    labels, camera = load(label_line("Car", CAR))
    labels.names[0] = "Vehicle"
    io.write_kitti_labels(tmp_path / "out.txt", labels, camera)
    labels.names[0] = "a b"
    with pytest.raises(ValueError, match="one printable word"):
        io.write_kitti_labels(tmp_path / "out.txt", labels, camera)
    assert (tmp_path / "out.txt").read_text().startswith("Vehicle ")
