"""The steps of an export: run the model, record it, check the result."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, nn

from ..._arguments import PathLike
from .checking import Checker, session_options
from .convert import convert
from .lowering import tidy
from .signature import Signature, named_outputs

_LARGEST_FILE = 2**31 - 1  # Protobuf's limit.


def _arrays(tensors: dict[str, Tensor]) -> dict[str, np.ndarray]:
    for name, tensor in tensors.items():
        if tensor.dtype in (torch.float16, torch.bfloat16):
            raise NotImplementedError(f"{name} is {tensor.dtype}; export the model in float32")
    return {name: tensor.numpy(force=True) for name, tensor in tensors.items()}


@torch.no_grad()
def _results(model: nn.Module, signature: Signature, inputs: Any) -> dict[str, np.ndarray]:
    copies = {name: tensor.clone() for name, tensor in inputs.items()}  # It may write to them.
    return _arrays(named_outputs(model(*signature.arguments(copies))))


def serialized(graph: ir.Model, **metadata: str) -> bytes:
    tidy(graph)
    graph.metadata_props.update(metadata)
    weights = [value.const_value for value in graph.graph.initializers.values()]
    if sum(weight.nbytes for weight in weights if weight is not None) > _LARGEST_FILE:
        raise NotImplementedError("the weights exceed the 2 GB that one ONNX file can hold")
    return ir.to_proto(graph).SerializeToString()


def exported(model: nn.Module, example: Any, library: PathLike | None, check_input: Any) -> bytes:
    """`model` is a frozen copy on the CPU."""
    options, signature = session_options(library), Signature(model, example)
    first = _results(model, signature, signature.inputs)
    cases = {"the example": (signature.inputs, first)}
    if check_input is not None:
        given = Signature(model, check_input)
        cases["check_input"] = given.inputs, _results(model, given, given.inputs)
    else:
        inputs = signature.other_inputs()
        try:
            cases["a second input"] = inputs, _results(model, signature, inputs)
        except Exception as error:
            raise ValueError(
                "the model fails on a second input, made of some of the example's rows; pass one "
                f"that it takes as check_input=. {type(error).__name__}: {error}"
            ) from error
    content = serialized(convert(model, signature, list(first), library is not None))
    checker = Checker(content, options)
    for which, (inputs, expected) in cases.items():
        checker.compare(_arrays(inputs), expected, which)
    return content
