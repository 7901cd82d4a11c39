"""Write a model as an ONNX file, which labels points without Python."""

from __future__ import annotations

import argparse
from pathlib import Path

from ..io._atomic import refuse_input
from ..segmentation import export_model
from . import arguments
from .console import say

AFTER_INTERRUPTION = ""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=f"a model or checkpoint, or {arguments.SHIPPED_NAME}")
    add("--out", type=Path, required=True, metavar="FILE", help="such as model.onnx")
    add("--library", type=Path, metavar="FILE", help="use this operator library, which is faster")
    arguments.add_flag(parser, "--overwrite", "replace the file if there is one")


def run(options: argparse.Namespace) -> None:
    model = arguments.model_named(options.model)
    refuse_input(options.out, [options.model])
    if options.out.is_file() and not options.overwrite:
        raise FileExistsError(f"{options.out} exists; pass --overwrite to replace it")
    options.out.parent.mkdir(parents=True, exist_ok=True)
    try:
        export_model(options.out, model, library=options.library)
    except NotImplementedError as error:
        raise ValueError(str(error)) from None
    inputs = ", ".join(["points", *model.task.attributes])
    say(f"Exported: {options.out} (takes {inputs}; gives labels, scores)")
