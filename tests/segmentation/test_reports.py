"""`evaluate`, `info`, and the command with no arguments."""

import json
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

from segmentation.running import VERSION_1, labels, run, scene
from sparseengine import io
from sparseengine._cli import main


def test_evaluate_scores_what_classify_writes_less_noise_withheld_and_unlisted_codes(capsys):
    cloud = scene()
    cloud["classification"][:60] = np.repeat([7, 9, 3], 20)
    cloud = cloud.with_attributes(withheld=np.arange(len(cloud)) % 50 == 0)
    io.write_points("a.laz", cloud)
    run("classify", "a.laz", "--out", "out")
    truth = np.where(cloud["classification"] == 3, 5, cloud["classification"])
    scored, predicted, codes = ~cloud["withheld"], labels("out/a.laz"), (1, 2, 5, 6)
    counts = np.array(
        [[np.sum(scored & (truth == t) & (predicted == p)) for p in codes] for t in codes]
    )
    ious = counts.diagonal() / (counts.sum(0) + counts.sum(1) - counts.diagonal())
    capsys.readouterr()
    run("evaluate", "a.laz", "--json")
    scores = json.loads(capsys.readouterr().out)
    assert scores["confusion"] == counts.tolist() and scores["miou"] == pytest.approx(ious.mean())
    assert list(scores["iou"].values()) == pytest.approx(ious)
    run("evaluate", "a.laz")
    text = capsys.readouterr().out
    assert f"{counts[1, 1]:,}" in text and text.endswith(f"mIoU {ious.mean():.3f}\n")


def test_evaluate_takes_other_codes_and_goes_on_after_a_failure(capsys):
    cloud = scene()
    io.write_points("a.ply", io.PointCloud(cloud.xyz, {"truth": 10 * cloud["classification"]}))
    io.write_points("b.ply", io.PointCloud(cloud.xyz))
    with pytest.raises(SystemExit, match=r"b\.ply has no attribute 'truth'"):
        run("evaluate", ".", "--label", "truth", "--classes", "building=60", "ground=20", "--json")
    scores = json.loads(capsys.readouterr().out)
    assert scores["iou"]["ground"] > 0.95 and len(scores["failures"]) == 1
    assert scores["miou"] == pytest.approx(
        (scores["iou"]["ground"] + scores["iou"]["building"]) / 2
    )
    assert scores["points"] == np.isin(cloud["classification"], [2, 6]).sum()
    with pytest.raises(SystemExit, match="two classes or more"):
        run("evaluate", "a.ply", "--label", "truth", "--classes", "ground=20")
    with pytest.raises(SystemExit, match="nothing to score"):
        run("evaluate", "a.ply", "--label", "truth")
    with pytest.raises(SystemExit, match="the model has no class 'water'"):
        run("evaluate", "a.ply", "--classes", "water=9")


def test_evaluate_says_when_the_truth_is_a_model_s_work(capsys):
    io.write_points("a.laz", scene(side=12))
    run("classify", "a.laz", "--out", "out")
    run("evaluate", ".")
    assert f"{Path('out/a.laz')}, were labelled by a model" in capsys.readouterr().err


def test_info_describes_scans_and_models(capsys):
    cloud = scene()
    io.write_points("a.laz", cloud)
    run("info", "a.laz", VERSION_1, "aerial", "--json")
    scan, old, shipped = map(json.loads, capsys.readouterr().out.splitlines())
    assert scan["points"] == len(cloud) and 10 < scan["density"] < 16
    assert scan["codes"]["2"] == np.sum(cloud["classification"] == 2)
    assert scan["bounds"]["z"] == pytest.approx([cloud.xyz[:, 2].min(), cloud.xyz[:, 2].max()])
    assert old["format_version"] == 1 and "intensity" in old["attributes"]
    assert shipped["classes"]["building"] == [6]
    Path("b.las").touch()
    with pytest.raises(SystemExit, match=r"b\.las: is empty"):
        run("info", "b.las", "a.laz", VERSION_1)
    text = capsys.readouterr().out
    assert f"{len(cloud):,}" in text and "2 ground" in text and "voxel size" in text


@pytest.mark.slow
def test_with_no_arguments_the_command_reports_the_installation():
    (script,) = metadata.entry_points(group="console_scripts", name="sparseengine")
    assert script.load() is main
    assert b"instruction set" in subprocess.check_output([sys.executable, "-m", "sparseengine"])
