"""The example's flags, whose work the command's own tests cover, and the plain training loop."""

import importlib
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from segmentation.running import CLASSES, LABELLED_BY_VERSION_1, SMALL, VERSION_1, labels, scene
from sparseengine import io

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
segment = importlib.import_module("segment")
train_loop = importlib.import_module("train_loop")


@pytest.fixture(autouse=True)
def scans(tmp_path, monkeypatch):
    """Work in a folder with train/a.laz and val/b.laz."""
    monkeypatch.chdir(tmp_path)
    io.write_points("train/a.laz", scene(101, 40))
    io.write_points("val/b.laz", scene(102, 30))


def run(*arguments):
    segment.main([str(argument) for argument in arguments])


def test_the_default_is_synthetic_and_says_so(capsys, monkeypatch):
    monkeypatch.setattr("sparseengine._cli.train._DEMO_SCENES", 1)
    run("--steps", 2, "--amp", *SMALL)
    lines = capsys.readouterr().out.splitlines()
    assert "synthetic" in lines[0] and re.fullmatch(r"mIoU 0\.\d{3}", lines[-1])
    assert Path("runs/segment/truth-and-prediction.png").read_bytes().startswith(b"\x89PNG")
    assert len(io.read_points("runs/segment/labelled/synthetic.laz")) > 10_000


def test_it_predicts_what_it_scored_and_only_warns_of_flags_without_effect(capsys):
    run("--train", "train", "--val", "val", "--steps", 5, *CLASSES, *SMALL)
    scored = labels("runs/segment/labelled/b.laz")
    run("--predict", "val", "--steps", 5)
    np.testing.assert_array_equal(labels("runs/segment/labelled/b.laz"), scored)
    assert [path.name for path in Path("runs/segment/labelled").glob("b*")] == ["b.laz"]
    run("--train", "train", "--steps", 1, "--halo", 8, "--attributes", "gps_time", *SMALL)
    said = capsys.readouterr().err
    assert all(f"warning: --{flag}" in said for flag in ("steps", "halo", "attributes"))


def test_a_checkpoint_of_format_version_1_gives_every_point_the_label_that_it_gave():
    assert torch.load(VERSION_1, weights_only=True)["format_version"] == 1
    before = io.read_points(LABELLED_BY_VERSION_1)
    io.write_points("c.laz", before.with_attributes(classification=np.full(len(before), 7)))
    run("--predict", "c.laz", "--checkpoint", VERSION_1, "--label", "guess")
    after = io.read_points("runs/segment/labelled/c.laz")
    assert np.sum(before["classification"] != after["guess"]) <= 1  # a tie may round either way
    np.testing.assert_array_equal(after.xyz, before.xyz)
    np.testing.assert_array_equal(after["intensity"], before["intensity"])


def test_tiles_and_adjoining_files_give_the_labels_of_the_whole():
    cloud = io.read_points("val/b.laz")
    west = cloud.xyz[:, 0] < np.median(cloud.xyz[:, 0])
    io.write_points("parts/west/b.laz", cloud[west])
    io.write_points("parts/east/b.ply", cloud[~west])
    run("--predict", "val", "--checkpoint", VERSION_1, "--tile-size", 10**9, "--out", "whole")
    tiles = ["--tile-size", 24, "--halo", 48, "--adjoining"]
    run("--predict", "parts", "--checkpoint", VERSION_1, *tiles, "--out", "tiled")
    whole = labels("whole/labelled/b.laz")
    np.testing.assert_array_equal(labels("tiled/labelled/west/b.laz"), whole[west])
    np.testing.assert_array_equal(labels("tiled/labelled/east/b.ply"), whole[~west])


def test_a_table_is_labelled_into_a_ply_and_shown(monkeypatch):
    cloud, shown = io.read_points("val/b.laz")[:500], []
    names = ["intensity", "return_number", "number_of_returns"]
    table = np.column_stack([cloud.xyz, *(cloud[name] for name in names)])
    np.savetxt("b.csv", table, delimiter=",", header=",".join(["X", "Y", "Z", *names]))
    monkeypatch.setattr(io, "to_open3d", lambda cloud: None)
    monkeypatch.setattr(io, "show", lambda points, labels, title: shown.append(labels))
    run("--predict", "b.csv", "--checkpoint", VERSION_1, "--show")
    np.testing.assert_array_equal(shown, [labels("runs/segment/labelled/b.csv.ply")])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--train gone", "gone: no such file"),
        ("--train cut.laz", "cut.laz: is cut off"),
        ("--train bare.ply", "pass --label"),
        ("--train train --val bare.ply", "bare.ply has no attribute 'classification'"),
        ("--train train --classes a=20 b=21", "no training point"),
        ("--train train --classes a=2 b=6 --attributes classification", "both the label and"),
        ("--train train --checkpoint val/b.laz", "not a checkpoint"),
        ("--train train --device cuda:99", "not available"),
        ("--predict val", "there is no checkpoint"),
        ("--predict val --checkpoint future.pt", "format version 99"),
        ("--predict bare.ply --checkpoint V1", "no attribute 'intensity'"),
        ("--predict labelled --checkpoint V1 --out .", "is an input"),
    ],
)
def test_mistakes_end_with_their_cause(arguments, message):
    scan = Path("val/b.laz").read_bytes()
    Path("cut.laz").write_bytes(scan[:-100])
    for path in ("bare.ply", "labelled/bare.ply"):
        io.write_points(path, io.PointCloud(np.eye(3)))
    torch.save({"format_version": 99}, "future.pt")
    with pytest.raises(SystemExit, match=message):
        run(*(VERSION_1 if word == "V1" else word for word in arguments.split()))
    assert Path("val/b.laz").read_bytes() == scan


@pytest.mark.slow
def test_the_plain_loop_learns(capsys):
    train_loop.main(["--steps", "40"])
    assert float(capsys.readouterr().out.split()[-1]) > 0.7  # half of the points are ground
