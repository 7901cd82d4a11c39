"""Joins a model's features, its network and its class codes in one checked graph."""

from __future__ import annotations

import json

import numpy as np
import onnx_ir as ir
import torch

from ...deploy._onnx.checking import Checker, session_options
from ...deploy._onnx.convert import convert
from ...deploy._onnx.export import serialized
from ...deploy._onnx.graph import DOUBLE, FLOAT, INT32, Graph, Value
from ...deploy._onnx.signature import Signature
from ...fusion import fuse
from ...io import PointCloud
from ...io._atomic import PathLike
from ...io._scratch import scratch_folder
from .. import _fit, _version1
from .._features import Patch
from .._model import Segmenter
from .._outline import Outline
from .._scenes import make_scene
from .._source import FARTHEST, HIGHEST, Summary
from .features import network_input

_OWN_NAMES = "points", "labels", "scores"


def _whole_patch(model: Segmenter, scan: PointCloud) -> Patch:
    """What `classify` makes of a scan that fits in one tile."""
    summary = Summary(model.task.attributes)
    summary.add(scan)
    with scratch_folder() as folder:
        outline = Outline(folder / "outline", model.task.voxel_size)
        outline.add(scan.xyz)
        outline.finish()
        lowest = outline.around(scan.xyz[:, :2].min(0), scan.xyz[:, :2].max(0))
    used = {name: scan[name] for name in _fit.inputs_to_use(model.task, summary)}
    return Patch(PointCloud(scan.xyz, used), model.task.voxel_size_at(outline.density), lowest)


def _made_up_scans(model: Segmenter) -> dict[str, PointCloud]:
    """A dense one with the model's attributes, and a thin one with only those that it needs."""
    task, random, scans = model.task, np.random.default_rng(0), {}
    for which, seed, step in ("a made-up scan", 0, 1), ("a thin made-up scan", 1, 30):
        xyz = make_scene(seed, 20 + 30 * seed).xyz[::step] * (task.voxel_size / 0.5)
        drawn = {name: random.integers(1, 4, len(xyz)).astype(float) for name in task.attributes}
        for name, (mean, deviation) in task.inputs.items():
            drawn[name] = random.normal(mean, deviation, len(xyz))
        names = drawn if step == 1 or task.network == _version1.NETWORK else ()
        scans[which] = PointCloud(xyz, {name: drawn[name].astype(np.float32) for name in names})
    return scans


def _input(name: str, dtype: ir.DataType, *shape: int | str) -> ir.Value:
    return ir.Value(name=name, type=ir.TensorType(dtype), shape=ir.Shape(shape))


def _attribute(g: Graph, given: Value, rows: Value, is_needed: bool) -> Value:
    """With NaN for absent values, up to at least one row."""
    fits, message = (
        given.size().equals(rows),
        f"{given.value.name} must have a value for each point",
    )
    if not is_needed:
        fits, message = fits | given.size().equals(0), f"{message}, or none"
    given = g.require(given, fits, message)
    return g.Pad(given, g.sizes(0, g.Max(rows, 1) - given.size()), np.float32(np.nan))


def _put_features_first(graph: ir.Graph, model: Segmenter) -> Value:
    """Returns the number of points."""
    g, task = Graph(), model.task
    inputs = [_input("points", DOUBLE, "points", 3)]
    inputs += [_input(name, FLOAT, f"{name}_count") for name in task.attributes]
    points, *given = (Value(g, value) for value in inputs)
    rows, is_located = points.size(), g.Abs(points) < [FARTHEST, FARTHEST, HIGHEST]
    points = g.require(points, is_located, f"points must be finite, with |z| under {HIGHEST:g}")
    xyz = g.Transpose(g.Pad(points, g.sizes(0, 0, g.Max(rows, 1) - rows, 0)))  # At least one.
    attributes = {
        name: _attribute(g, values, rows, task.network == _version1.NETWORK)
        for name, values in zip(task.attributes, given, strict=True)
    }
    features, positions = map(g.Transpose, network_input(g, xyz, attributes, task))
    stride = model.unet.coarsest_stride  # Map coordinates may be beyond int32.
    positions = positions - g.Floor(positions.part(0, 1) / stride) * stride
    field = features, positions, g.full([xyz.size(1)], 0, INT32)
    for old, new in zip(graph.inputs, field, strict=True):
        old.replace_all_uses_with(new.value)
    graph.inputs.clear()
    graph.inputs.extend(inputs)
    graph.insert_before(graph[0], g.nodes)
    return rows


def _put_labels_last(graph: ir.Graph, model: Segmenter, rows: Value) -> None:
    g = Graph()
    scores = Value(g, graph.outputs[0]).part(0, Value(g, rows.value))
    codes = np.array([codes[0] for codes in model.classes.values()], np.int32)
    labels = g.Gather(codes, g.ArgMax(Value(g, graph.outputs[0]), axis=1, keepdims=0))
    labels = labels.part(0, Value(g, rows.value))
    graph.extend(g.nodes)
    labels.value.name, labels.value.shape = "labels", ir.Shape(["points"])
    scores.value.name, scores.value.shape = "scores", ir.Shape(["points", len(codes)])
    graph.outputs.clear()
    graph.outputs.extend([labels.value, scores.value])


@torch.no_grad()
def exported(model: Segmenter, library: PathLike | None) -> bytes:
    options, frozen, task = session_options(library), fuse(model).cpu(), model.task
    if taken := set(_OWN_NAMES) & set(task.attributes):
        raise ValueError(f"the model's attribute {taken.pop()!r} has the name of another tensor")
    scans = _made_up_scans(model)
    fields = {which: frozen._field([_whole_patch(model, scan)]) for which, scan in scans.items()}
    signature = Signature(frozen, next(iter(fields.values())))
    result = convert(frozen, signature, ["network_scores"], library is not None)
    _put_labels_last(result.graph, model, _put_features_first(result.graph, model))
    checker = Checker(content := serialized(result, classes=json.dumps(model.classes)), options)
    for which, scan in scans.items():
        inputs = {n: scan[n] if n in scan else np.zeros(0, np.float32) for n in task.attributes}
        checker.compare(
            {"points": scan.xyz} | inputs, {"scores": frozen(fields[which]).numpy()}, which
        )
    return content
