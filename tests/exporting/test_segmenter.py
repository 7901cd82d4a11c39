"""`sparseengine export`, and the C++ example that runs its files."""

import json
import os
import subprocess

import numpy as np
import pytest
import torch

from exporting.files import open_session, trained_like
from segmentation.running import VERSION_1, run, scene
from sparseengine import io, segmentation
from sparseengine.segmentation._checkpoint import new_model
from sparseengine.segmentation._onnx.export import _whole_patch
from sparseengine.segmentation._scenes import random_scene
from sparseengine.segmentation._task import Task

pytestmark = [pytest.mark.onnx, pytest.mark.filterwarnings("ignore::UserWarning")]


def results(session, model, cloud):
    inputs = {name: np.float32(cloud.attributes.get(name, [])) for name in model.task.attributes}
    return session.run(["labels", "scores"], {"points": cloud.xyz} | inputs)


def check(session, model, cloud):
    labels, scores = results(session, model, cloud)
    with torch.no_grad():
        expected = model(model._field([_whole_patch(model, cloud)]))
    np.testing.assert_allclose(scores, expected, rtol=0, atol=1e-4)
    whole = segmentation.classify(cloud, model, tile_size=10_000, include_noise=True)
    assert (labels == whole["classification"]).mean() > 0.999


@pytest.mark.parametrize("form", ["standard", "library"])
def test_the_shipped_model(form, request, tmp_path):
    library = [request.getfixturevalue("library")] if form == "library" else []
    path = tmp_path / "new folder" / "aérial.onnx"
    run("export", "aerial", "--out", path, *[f"--library={used}" for used in library])
    session, model = open_session(path, *library), segmentation.load_model()
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == model.classes

    town = scene(7, 50)
    on_a_map = io.PointCloud(town.xyz + np.array([-712_345.6, 6_277_500.2, 1200]), town.attributes)
    for cloud in on_a_map, random_scene(3), io.PointCloud(town.xyz[::150]), town[:1]:
        check(session, model, cloud)
    assert [part.shape for part in results(session, model, town[:0])] == [(0,), (0, 4)]

    none = np.zeros(0, np.float32)
    for message, xyz, numbers in [
        ("must be finite", [[0, 0, 0], [np.nan, 0, 0]], none),
        ("must be finite", [[0, 0, 1e30]], none),
        ("cut the scan up", [[0, 0, 0], [9e11, 9e11, 0]], none),
        ("a value for each point, or none", [[0, 0, 0], [1, 1, 1]], np.ones(1, np.float32)),
    ]:
        inputs = {"points": np.float64(xyz), "return_number": numbers, "number_of_returns": none}
        with pytest.raises(Exception, match=message):
            session.run(None, inputs)

    if program := os.environ.get("SPARSEENGINE_TEST_LABEL_SWEEP"):
        check_the_example(program, path, library, tmp_path)


def check_the_example(program, model, library, folder):
    xyz = scene(8, 40).xyz
    sweep = np.pad(xyz - xyz.mean(0), ((0, 0), (0, 1))).astype(np.float32)
    sweep[0, 1] = np.nan
    sweep.tofile(folder / "sweep.bin")
    command = [program, model, folder / "sweep.bin", folder / "sweep.label", *library]
    subprocess.run(command, check=True)
    labels = np.fromfile(folder / "sweep.label", np.int32)
    expected = segmentation.classify(io.PointCloud(sweep[1:, :3]))["classification"]
    assert labels[0] == 0 and len(set(expected)) == 4 and (labels[1:] == expected).mean() > 0.999
    again = subprocess.run(command, capture_output=True, text=True)
    assert again.returncode == 1 and "exists" in again.stderr


def untrained(network):
    classes, inputs = {"a": [-3], "b": [70_000]}, {"intensity": [90.0, 40.0]}
    torch.manual_seed(0)
    task = Task(classes, "classification", 0.3, inputs, [8, 16, 8], 0.6, False, None, network)
    return trained_like(new_model(task))


def test_a_point_voxel_model_with_an_attribute(tmp_path):
    model = untrained("spvcnn")
    segmentation.export_model(tmp_path / "model.onnx", model)
    session, town = open_session(tmp_path / "model.onnx"), scene()
    varying = np.where(np.arange(len(town)) % 9, np.arange(len(town)) % 400, np.nan)
    for attributes in {"intensity": varying}, {"intensity": np.ones(len(town))}, {}:
        check(session, model, io.PointCloud(town.xyz, attributes))


def test_a_model_of_format_version_1(tmp_path):
    run("export", VERSION_1, "--out", tmp_path / "model.onnx")
    session, model = open_session(tmp_path / "model.onnx"), segmentation.load_model(VERSION_1)
    check(session, model, scene())
    with pytest.raises(Exception, match="a value for each point"):
        results(session, model, io.PointCloud(scene().xyz))


def test_mistakes_get_one_line(tmp_path):
    segmentation.save_model(stored := tmp_path / "model.pt", untrained("transformer"))
    (other := tmp_path / "other.onnx").write_text("earlier")
    for message, arguments in [
        ("cannot export the layer 'unet", [stored, "--out", other, "--overwrite"]),
        ("is an input", [stored, "--out", stored, "--overwrite"]),
        ("pass --overwrite", ["aerial", "--out", other]),
        ("no checkpoint or model", [tmp_path / "absent.pt", "--out", tmp_path / "new.onnx"]),
    ]:
        with pytest.raises(SystemExit, match=f"^error: .*{message}.*$"):
            run("export", *arguments)
    assert other.read_text() == "earlier" and len(list(tmp_path.iterdir())) == 2
