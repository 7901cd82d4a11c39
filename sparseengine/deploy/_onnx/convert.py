"""From a model to an ONNX graph, through `torch.export`."""

from __future__ import annotations

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator

import onnx_ir as ir
import torch
from torch import Tensor, nn

from ..._recording import node, recording
from ..._version import __version__
from . import lowering
from .errors import explained
from .graph import OPSET
from .operators import OperatorsAsNodes
from .repairs import TRANSLATIONS
from .signature import Signature, named_outputs
from .sites import Recorder


class _Recorded(nn.Module):
    def __init__(self, model: nn.Module, signature: Signature) -> None:
        super().__init__()
        self.model, self._signature = model, signature

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        # torch would take a size from the example where Python code asks for it. With sizes that
        # it does not know, such code raises an error instead.
        free = [
            node("Input", [x], (x.dtype, [None, *x.shape[1:]]))[0] if x.ndim else x for x in tensors
        ]
        recorder = Recorder()
        with recording(recorder.insert), OperatorsAsNodes():
            inputs = dict(zip(self._signature.inputs, free, strict=True))
            results = named_outputs(self.model(*self._signature.arguments(inputs)))
        first, *others = results.values()
        # Each output needs a node of its own.
        return [result.clone() for result in (recorder.after_checks(first), *others)]


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """torch's exporter reports on its own workings, and prints the graph when it fails."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


def record(model: nn.Module, signature: Signature, output_names: list[str]) -> ir.Model:
    """The graph with the nodes of `_recording.py`, from which either form is made."""
    examples = signature.inputs.values()
    blanks = [x.new_zeros((2, *x.shape[1:]) if x.ndim else ()) for x in examples]
    rows = [{0: torch.export.Dim(f"rows_{i}")} if x.ndim else None for i, x in enumerate(blanks)]
    try:
        with _quietly(), torch.no_grad():
            program = torch.export.export(
                _Recorded(model, signature), (blanks,), dynamic_shapes=(rows,), strict=False
            )
            converted = torch.onnx.export(
                program,
                input_names=list(signature.inputs),
                output_names=output_names,
                opset_version=OPSET,
                custom_translation_table=TRANSLATIONS,
                dynamo=True,
                optimize=False,
                verbose=False,
            )
    except Exception as error:  # torch has no one type for what it cannot trace or translate.
        raise explained(error, model) from error
    assert converted is not None
    return converted.model


def convert(
    model: nn.Module, signature: Signature, output_names: list[str], uses_library: bool
) -> ir.Model:
    result = record(model, signature, output_names)
    with _quietly():
        lowering.lower(result, uses_library)
    for value in result.graph.inputs:
        if value.shape:
            value.shape = ir.Shape([f"{value.name}_rows", *value.shape[1:]])
    result.producer_name, result.producer_version = "sparseengine", __version__
    return result
