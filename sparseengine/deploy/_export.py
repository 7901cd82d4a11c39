"""Export to ONNX. The work is in `_onnx`, which imports the optional packages."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, BinaryIO

import torch
from torch import nn

from .._arguments import PathLike, describe
from ..fusion import fuse


@contextlib.contextmanager
def exporting(path: PathLike, library: PathLike | None) -> Iterator[BinaryIO]:
    """Checks for the packages, and opens a file that appears only if the export succeeds."""
    # Here, so that importing the package does not load every file reader.
    from ..io._atomic import atomic_write
    from ..io._extras import require

    if torch.__version__ < "2.9":
        raise ImportError(f"ONNX export needs torch 2.9 or later, got {torch.__version__}")
    for package in ("onnxscript", "onnxruntime"):
        require(package, "ONNX export", "onnx")
    with (
        atomic_write(path, [] if library is None else [library]) as file,
        torch.inference_mode(False),
        torch.autocast("cpu", enabled=False),
    ):
        yield file


def export_onnx(
    model: nn.Module,
    example: Any,
    path: PathLike,
    *,
    library: PathLike | None = None,
    check_input: Any = None,
) -> None:
    """Write a model, as it runs in eval mode, to an ONNX file that builds its own kernel maps.

    For a sparse tensor the file takes `features` [rows, C] and int32 `coordinates` [rows, 1 + D],
    of any row count and batch size. It returns `output_features` in eager mode's row order, then
    `output_coordinates`. The file is written only if ONNX Runtime gives the model's results, on the
    example and on a second input.

    Args:
        model: A float32 module of native, MinkowskiEngine, spconv and dense layers. It is not
            changed.
        example: Its input: a sparse tensor, a field or a tensor, or a tuple of several arguments.
            The stride, bounds, voxel size and origin become constants of the file.
        path: The file to write.
        library: The path of sparseengine's operator library. The file then uses its faster
            operators, and needs it to run. By default the file has standard operators only.
        check_input: The second input, in the form of `example`. By default it is made of some of
            the example's rows.

    Raises:
        NotImplementedError: If a layer cannot be exported. The message names it.
        ValueError: If the file does not give the model's results.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, got {describe(model)}")
    with exporting(path, library) as file:
        from ._onnx.export import exported

        file.write(exported(fuse(model).cpu(), example, library, check_input))
