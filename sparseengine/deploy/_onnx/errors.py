"""Says which layer cannot be exported, and why."""

from __future__ import annotations

import traceback

import torch
from torch import nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode


def refusal(layer: str, reason: str) -> NotImplementedError:
    place = f"the layer {layer!r}" if layer else "the model's own forward"
    return NotImplementedError(f"cannot export {place} to ONNX: {reason}")


def _causes(error: BaseException | None) -> list[BaseException]:
    return [] if error is None else [error, *_causes(error.__cause__)]


def explained(error: Exception, model: nn.Module) -> NotImplementedError:
    """For an error in recording or converting a model that runs in eager mode."""
    names, layer = {id(module): name for name, module in model.named_modules()}, ""
    causes = _causes(error)
    for frame, _ in (step for cause in causes for step in traceback.walk_tb(cause.__traceback__)):
        layer = names.get(id(frame.f_locals.get("self")), layer)
        node = frame.f_locals.get("node")
        if isinstance(node, torch.fx.Node) and (stack := node.meta.get("nn_module_stack")):
            layer = [*stack.values()][-1][0].removeprefix("model").removeprefix(".")
    reason = str(causes[-1]).strip().partition("\n")[0] or type(causes[-1]).__name__
    if any(isinstance(cause, GuardOnDataDependentSymNode) for cause in causes):
        reason = (
            "Python code in it reads a tensor's values or its number of rows, which differ from "
            "scan to scan. Write x.features.shape[0] for len(x), and do not branch on either"
        )
    elif "no memory of its own" in reason or "C++ type" in reason:  # It got a fake, or a symbol.
        reason = "it calls a kernel that has no ONNX form"
    return refusal(layer, reason)
