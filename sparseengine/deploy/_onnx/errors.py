"""Says which layer cannot be exported, and why."""

from __future__ import annotations

import sys
import traceback

import torch
from torch import nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

_LIBRARIES = "sparseengine", "torch", "onnxscript", "onnx_ir", "sympy"


def layer_name(scope: str) -> str:
    """The user's name for a module, without that of the wrapper that was recorded."""
    return scope.removeprefix("model").removeprefix(".")


def refusal(layer: str, reason: str) -> NotImplementedError:
    place = f"the layer {layer!r}" if layer else "the model's own forward"
    return NotImplementedError(f"cannot export {place} to ONNX: {reason}")


def _causes(error: BaseException | None) -> list[BaseException]:
    return [] if error is None else [error, *_causes(error.__cause__)]


def explained(error: Exception, model: nn.Module) -> NotImplementedError:
    """For an error in recording or converting a model that runs in eager mode."""
    names, layer = {id(module): name for name, module in model.named_modules()}, ""
    causes = _causes(error)
    place = ""
    for frame, line in (
        step for cause in causes for step in traceback.walk_tb(cause.__traceback__)
    ):
        layer = names.get(id(frame.f_locals.get("self")), layer)
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in _LIBRARIES and package not in sys.stdlib_module_names:
            place = f" (at {frame.f_code.co_filename}:{line})"
        node = frame.f_locals.get("node")
        if isinstance(node, torch.fx.Node) and (stack := node.meta.get("nn_module_stack")):
            layer = layer_name([*stack.values()][-1][0])
    reason = str(causes[-1]).strip().partition("\n")[0] or type(causes[-1]).__name__
    if any(isinstance(cause, GuardOnDataDependentSymNode) for cause in causes):
        reason = (
            "it, or a function that it calls, reads a tensor's values or its number of rows in "
            "Python. Write x.features.shape[0] for len(x), and do not branch on either"
        )
    elif "no memory of its own" in reason or "C++ type" in reason:  # It got a fake, or a symbol.
        reason = "it calls a kernel that has no ONNX form"
    return refusal(layer, reason + place)
