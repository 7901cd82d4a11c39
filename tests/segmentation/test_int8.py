"""Labelling with 8-bit convolutions."""

import json

import numpy as np
import pytest
import torch

from segmentation.running import blank, labels, run, scene
from sparseengine import io, segmentation
from sparseengine.segmentation import _checkpoint


def untrained(**changes):
    task = segmentation.load_model().task
    return _checkpoint.new_model(type(task)(**vars(task) | changes)).eval()


def test_labels_are_nearly_those_of_float_whatever_else_is_labelled(capsys):
    io.write_points("a.laz", blank(scene(103, 20)))
    io.write_points("b.laz", blank(scene(102, 20)))
    run("classify", "b.laz", "--out", "out", "--confidence")
    exact = io.read_points("out/b.laz")
    # The float result does not count as finished.
    run("classify", "a.laz", "b.laz", "--out", "out", "--confidence", "--int8")
    rounded = io.read_points("out/b.laz")
    assert np.mean(labels("out/b.laz") == exact["classification"]) > 0.99
    assert 0 < abs(rounded["confidence"] - exact["confidence"]).mean() < 0.005
    threads = torch.get_num_threads()
    torch.set_num_threads(1 if threads > 1 else 2)
    try:
        alone = segmentation.classify(io.read_points("b.laz"), int8=True, confidence=True)
    finally:
        torch.set_num_threads(threads)
    np.testing.assert_array_equal(alone["classification"], rounded["classification"])
    np.testing.assert_allclose(alone["confidence"], rounded["confidence"], atol=1e-5)
    capsys.readouterr()
    run("evaluate", "out/b.laz", "--int8", "--json")
    assert json.loads(capsys.readouterr().out)["accuracy"] == 1


@pytest.mark.parametrize("network", ["unet", "unet-1"])
def test_other_models_with_their_own_attributes_and_voxels(network):
    sizes = {"voxel_size": 0.3, "max_voxel_size": 0.3, "widths": [16, 16, 16]}
    model = untrained(network=network, inputs={"intensity": [800.0, 250.0]}, **sizes)
    exact, rounded = (
        segmentation.classify(scene(102, 20), model, confidence=True, int8=int8)["confidence"]
        for int8 in (False, True)
    )
    assert 0 < abs(rounded - exact).max() < 0.005


def test_the_option_is_refused_for_a_model_too_narrow_for_it():
    segmentation.save_model("narrow.pt", untrained(network="unet-1", widths=[4, 4, 4]))
    io.write_points("a.laz", scene(102, 20))
    with pytest.raises(SystemExit, match="--int8 has no effect"):
        run("classify", "a.laz", "--out", "out", "--model", "narrow.pt", "--int8")
