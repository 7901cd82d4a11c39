"""Files on their own: without torch, in the oldest runtime, from an earlier release, on threads."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import onnx
import sparseengine as se
from exporting.files import open_session, scan, trained_like

pytestmark = pytest.mark.onnx

# A file with each operator of version 1, and eager mode's results. Never regenerate them.
VERSION_1 = Path(__file__).with_name("operators-v1.onnx")

ALONE = """
import sys
sys.modules["torch"] = sys.modules["sparseengine"] = None  # Importing either now raises.
import numpy, onnxruntime

options = onnxruntime.SessionOptions()
for library in sys.argv[1:]:
    options.register_custom_ops_library(library)
session = onnxruntime.InferenceSession("model.onnx", options)
numpy.save("found.npy", session.run(None, dict(numpy.load("inputs.npz")))[0])
"""


def unet():
    return trained_like(se.models.MinkUNet(4, 3, widths=(8, 32, 8), blocks=(1, 1), stem_size=3))


@pytest.mark.parametrize("form", ["standard", "library"])
def test_a_file_runs_in_a_process_without_torch_or_sparseengine(form, request, tmp_path):
    library = request.getfixturevalue("library") if form == "library" else None
    model, path = unet(), tmp_path / "model.onnx"
    se.deploy.export_onnx(model, se.SparseTensor(*scan(100)), path, library=library)
    onnx.checker.check_model(path)
    domains = {opset.domain for opset in onnx.load(path).opset_import}
    assert domains == ({"", "sparseengine"} if library else {""})

    features, coordinates = scan(30_000, (0, 1), -20, 20)
    np.savez(tmp_path / "inputs.npz", features=features, coordinates=coordinates)
    with torch.no_grad():
        expected = model(se.SparseTensor(features, coordinates)).features
    for runtime in {"", os.environ.get("SPARSEENGINE_TEST_OLD_ONNXRUNTIME", "")}:
        command = [sys.executable, "-c", ALONE, *filter(None, [library])]
        subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": runtime}, check=True)
        np.testing.assert_allclose(np.load(tmp_path / "found.npy"), expected, rtol=0, atol=1e-4)


def test_the_library_repeats_bit_for_bit_on_any_threads(library, tmp_path):
    path, (features, coordinates) = tmp_path / "model.onnx", scan(20_000, (0, 1), -15, 15)
    se.deploy.export_onnx(unet(), se.SparseTensor(*scan(100)), path, library=library)
    inputs, results = {"features": features.numpy(), "coordinates": coordinates.numpy()}, []
    for threads in 1, 2, 7:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.register_custom_ops_library(library)
        session = onnxruntime.InferenceSession(path, options)
        with ThreadPoolExecutor(4) as pool:
            results += pool.map(session.run, [None] * 4, [inputs] * 4)
    assert all(np.array_equal(found[0], results[0][0]) for found in results)


def test_the_operators_of_version_1_stay(library):
    nodes = onnx.load(VERSION_1).graph.node
    assert len({node.op_type for node in nodes if node.domain == "sparseengine"}) == 11
    stored, session = np.load(VERSION_1.with_suffix(".npz")), open_session(VERSION_1, library)
    results = session.run(None, {"points": stored["points"]})
    for output, found in zip(session.get_outputs(), results, strict=True):
        np.testing.assert_allclose(found, stored[output.name], rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("FloorSites<stride=[2]>(sites, wild)", "an order must be from 0 to 1"),
        ("FloorSites<stride=[2]>(sites, twice)", "must be distinct"),
        ("FloorSites<stride=[2, 2]>(sites, twice)", "extent 3"),
        ("FloorSites<stride=[0]>(sites, twice)", "stride of 0"),
        ("FloorSites(sites, twice)", "attribute"),
    ],
)
def test_a_damaged_file_gets_an_error(library, call, message):
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 18, "sparseengine": 1]>
        damaged () => (int32[N, 2] out)
        <int32[2, 2] sites = {{0, 1, 0, 5}}, int32[2] wild = {{0, 9}}, int32[2] twice = {{1, 1}}>
        {{ out = sparseengine.{call} }}""")
    with pytest.raises(Exception, match=message):
        open_session(model.SerializeToString(), library).run(None, {})
