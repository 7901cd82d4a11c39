import importlib
import os
import random
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from sparseengine import io

for _extra in ("laspy", "lazrs", "matplotlib", "tqdm"):
    pytest.importorskip(_extra)

EXAMPLES = Path(__file__).parents[2] / "examples"
# Written by this program at format version 1, from synthetic scenes. Never regenerate it.
VERSION_1 = Path(__file__).with_name("segment-v1.pt")
SMALL = ["--widths", 8, 8, 8, "--crop-size", 24, "--batch-size", 2]
CLASSES = ["--classes", "other=1", "ground=2", "vegetation=5,4,3", "building=6"]

sys.path.insert(0, str(EXAMPLES))
segment = importlib.import_module("segment")
scoring = importlib.import_module("segmentation.scoring")
synthetic = importlib.import_module("segmentation.synthetic")


@pytest.fixture(autouse=True)
def scans(tmp_path, monkeypatch):
    """Work in a folder with train/a.laz and val/b.laz."""
    monkeypatch.chdir(tmp_path)
    io.write_points("train/a.laz", synthetic.make_scene(101, side=40))
    io.write_points("val/b.laz", synthetic.make_scene(102, side=30))


def run(*arguments):
    segment.main([str(argument) for argument in arguments])


def start(*arguments, **environment):
    """In a process of its own, on one thread."""
    command = [sys.executable, EXAMPLES / "segment.py", *map(str, arguments)]
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | environment
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def load(path):
    return torch.load(path, weights_only=True)


def labels(path):
    return io.read_points(path)["classification"]


def test_the_default_is_synthetic_and_says_so(capsys, monkeypatch):
    monkeypatch.setattr("segmentation.commands._SYNTHETIC_SCENES", 1)
    run("--steps", 2, "--amp", *SMALL)
    lines = capsys.readouterr().out.splitlines()
    assert "synthetic" in lines[0] and re.fullmatch(r"mIoU 0\.\d{3}", lines[-1])
    assert Path("runs/segment/truth-and-prediction.png").read_bytes().startswith(b"\x89PNG")
    assert len(io.read_points("runs/segment/labelled/synthetic.laz")) > 10_000


def test_it_learns_and_its_score_is_that_of_the_file_it_writes(capsys):
    run(
        "--train", "train", "--val", "val", "--steps", 60, "--learning-rate", 0.02, *CLASSES, *SMALL
    )
    truth, predicted = labels("val/b.laz"), labels("runs/segment/labelled/b.laz")
    ious = [
        np.sum((truth == c) & (predicted == c)) / np.sum((truth == c) | (predicted == c))
        for c in (1, 2, 5, 6)
    ]
    assert capsys.readouterr().out.endswith(f"mIoU {np.mean(ious):.3f}\n")
    assert ious[1] > 0.9 and ious[2] > 0.6
    saved = load("runs/segment/checkpoint.pt")
    assert (saved["format_version"], saved["voxel_size"]) == (1, 0.5)
    assert saved["classes"]["vegetation"] == [5, 4, 3]
    run("--predict", "val", "--out", "again", "--checkpoint", "runs/segment/checkpoint.pt")
    np.testing.assert_array_equal(labels("again/labelled/b.laz"), predicted)


def test_ignored_points_and_absent_classes_do_not_count():
    counts = scoring.confusion(np.array([0, 0, 1, -1]), np.array([0, 1, 1, 0]), 3)
    assert scoring.report(counts, ["a", "b", "c"]).split()[3:] == (
        ["a", "0.500", "2", "b", "0.500", "1", "c", "-", "0", "mIoU", "0.500"]
    )


def test_a_checkpoint_of_format_version_1_still_labels():
    assert load(VERSION_1)["format_version"] == 1
    run("--predict", "val", "--checkpoint", VERSION_1)
    before, after = (
        io.read_points(f"{folder}/b.laz") for folder in ("val", "runs/segment/labelled")
    )
    assert np.mean(before["classification"] == after["classification"]) > 0.9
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


def test_training_killed_at_a_random_moment_resumes_to_the_same_weights(capsys):
    command = ["--train", "train", "--steps", 60, "--save-every", 1, *SMALL]
    process = start(*command, "--out", "killed")
    path = Path("killed/checkpoint.pt")
    step = random.randrange(1, 20)
    while not (path.exists() and load(path)["training"]["step"] >= step):
        assert process.poll() is None
        time.sleep(0.01)
    time.sleep(random.uniform(0, 0.03))
    process.kill()
    process.communicate()
    killed_at = load(path)["training"]["step"]
    assert killed_at < 60

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        run(*command, "--out", "killed", "--resume")
        run(*command, "--out", "unbroken", "--resume")
    finally:
        torch.set_num_threads(threads)
    assert f"Resuming at step {killed_at}." in capsys.readouterr().out
    resumed, unbroken = load(path)["weights"], load("unbroken/checkpoint.pt")["weights"]
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


def test_two_processes_train_and_score_under_torchrun():
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += [EXAMPLES / "segment.py", "--train", "train", "--val", "val", "--steps", 4]
    output = subprocess.check_output(map(str, [*command, "--tile-size", 32, *SMALL]), timeout=300)
    assert output.count(b"mIoU") == 1
    assert load("runs/segment/checkpoint.pt")["training"]["recipe"]["processes"] == 2
    run(
        "--predict",
        "val",
        "--tile-size",
        32,
        "--out",
        "one",
        "--checkpoint",
        "runs/segment/checkpoint.pt",
    )
    np.testing.assert_array_equal(
        labels("one/labelled/b.laz"), labels("runs/segment/labelled/b.laz")
    )


def test_an_earlier_checkpoint_is_kept_and_resumes_only_its_own_run():
    command = ["--train", "train", "--steps", 1, *SMALL]
    run(*command)
    first = Path("runs/segment/checkpoint.pt").read_bytes()
    run(*command, "--seed", 1)
    assert Path("runs/segment/checkpoint.1.pt").read_bytes() == first
    with pytest.raises(SystemExit, match="cannot resume: seed was 1, and is now 0"):
        run(*command, "--resume")
    with pytest.raises(SystemExit, match="cannot resume"):
        run(*command, "--seed", 1, "--train", "val", "--resume")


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
        ("--predict val --checkpoint future.pt", "format version 2"),
        ("--predict bare.ply --checkpoint V1", "no attribute 'intensity'"),
        ("--predict labelled --checkpoint V1 --out .", "is an input"),
    ],
)
def test_mistakes_end_with_their_cause(arguments, message):
    scan = Path("val/b.laz").read_bytes()
    Path("cut.laz").write_bytes(scan[:-100])
    for path in ("bare.ply", "labelled/bare.ply"):
        io.write_points(path, io.PointCloud(np.eye(3)))
    torch.save({"format_version": 2}, "future.pt")
    with pytest.raises(SystemExit, match=message):
        run(*(VERSION_1 if word == "V1" else word for word in arguments.split()))
    assert Path("val/b.laz").read_bytes() == scan
