"""Turns the recorded nodes into standard operators, or leaves them to the operator library."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import onnxscript.optimizer
from onnx_ir.passes import common as passes

from ..._recording import DOMAIN, VERSION
from . import standard_features, standard_sites
from .errors import layer_name, refusal
from .graph import DOUBLE, Graph, Value
from .repairs import repair_for

# The library's operators, and their standard forms.
_OPERATORS: dict[str, Callable[..., Any] | None] = {
    "InsertSites": standard_sites.insert_sites,
    "FloorSites": standard_sites.floor_sites,
    "ExpandSites": standard_sites.expand_sites,
    "FindPairs": standard_sites.find_pairs,
    "LocateSites": standard_sites.locate_sites,
    "GatherGemm": standard_features.gather_gemm,
    "GatherReduce": standard_features.gather_reduce,
    "Moments": standard_features.moments,
    "Normalize": standard_features.normalize,
    "Voxelize": None,
    "Nms": None,
}
# Nodes that are standard operators in both forms.
_HELPERS: dict[str, Callable[..., Any]] = {
    "Require": Graph.require,
    "Rows": lambda _, value: value.size(),
    "Input": lambda graph, value: graph.Identity(value),
}
_IR_VERSION = 8  # That of the opset.


def _own_nodes(graph: ir.Graph) -> list[ir.Node]:
    return [node for node in graph if node.domain == DOMAIN]


def _producer(node: ir.Node, index: int) -> ir.Node:
    value = node.inputs[index]
    producer = None if value is None else value.producer()
    assert producer is not None
    return producer


def layer_of(node: ir.Node) -> str:
    scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
    return layer_name(scopes[-2]) if len(scopes) > 1 else ""


def _settle_shapes(graph: ir.Graph) -> None:
    """Gives each result the shape that its `Sized` node has, and removes that node."""
    for node in _own_nodes(graph):
        if node.op_type == "Rows":  # Nothing else may use the results, and then none follows.
            for result in _producer(node, 0).outputs:
                result.shape = None
        elif node.op_type == "Sized":
            for unsized, sized in zip(node.inputs, node.outputs, strict=True):
                assert unsized is not None
                unsized.shape = sized.shape
                sized.replace_all_uses_with(unsized)
            graph.remove(node, safe=True)


def _is_pointwise(gemm: ir.Node) -> bool:
    search = _producer(gemm, 4)
    if search.op_type != "FindPairs" or search.inputs[0] is not search.inputs[2]:
        return False
    return not any(search.attributes["offsets"].as_ints())


def _standard_form(node: ir.Node, uses_library: bool) -> Callable[..., Any] | None:
    """None for a node that stays."""
    name = node.op_type
    if node.domain != DOMAIN:
        return repair_for(node)
    if name in _HELPERS:
        return _HELPERS[name]
    if name not in _OPERATORS:
        raise refusal(layer_of(node), f"its step {name} has no ONNX form")
    if uses_library and not (name == "GatherReduce" and node.outputs[0].dtype == DOUBLE):
        return None
    if _OPERATORS[name] is None:
        reason = f"standard operators cannot express {name}; pass the operator library as library="
        raise refusal(layer_of(node), reason)
    return _OPERATORS[name]


def _replace(node: ir.Node, form: Callable[..., Any]) -> None:
    graph, attributes = Graph(), {name: given.value for name, given in node.attributes.items()}
    if node.op_type == "GatherGemm":
        attributes["is_pointwise"] = _is_pointwise(node)
    results = form(graph, *[x if x is None else Value(graph, x) for x in node.inputs], **attributes)
    values = [
        graph.Identity(x).value for x in (results if isinstance(results, list) else [results])
    ]
    for made in graph.nodes:
        made.name = made.name or f"{node.name}/{made.op_type}"
    assert node.graph is not None
    ir.convenience.replace_nodes_and_values(
        node.graph, node, [node], graph.nodes, node.outputs, values[: len(node.outputs)]
    )


def _infer_types(model: ir.Model) -> None:
    """torch gives the types of its own values, but not of those inside one of its operators."""
    passes.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)


def lower(model: ir.Model, uses_library: bool) -> None:
    passes.InlinePass()(model)
    _settle_shapes(model.graph)
    # Weights are put into their final layout now, whatever their size.
    onnxscript.optimizer.fold_constants(model, input_size_limit=2**31, output_size_limit=2**20)
    passes.RemoveUnusedNodesPass()(model)
    _infer_types(model)
    forms = [(node, _standard_form(node, uses_library)) for node in model.graph]
    for node in model.graph:
        node.name = f"{layer_of(node)}/{node.op_type}"
    for node, form in reversed(forms):  # A convolution looks at the node that made its map.
        if form is not None:
            _replace(node, form)


def tidy(model: ir.Model) -> None:
    """Merges what layers share, and drops torch's notes, which hold the paths of source files."""
    model.ir_version = _IR_VERSION
    for step in (
        passes.NameFixPass(),
        passes.IdentityEliminationPass(),
        passes.CommonSubexpressionEliminationPass(size_limit=4096),
        passes.RemoveUnusedNodesPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.ClearMetadataAndDocStringPass(),
        passes.NameFixPass(),
    ):
        step(model)
    for name in set(model.opset_imports) - {""}:
        del model.opset_imports[name]
    if _own_nodes(model.graph):
        model.opset_imports[DOMAIN] = VERSION
