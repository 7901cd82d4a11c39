"""Runs a file in ONNX Runtime, and compares its results with the model's."""

from __future__ import annotations

import os
from collections.abc import Mapping

import numpy as np
import onnxruntime

from ..._arguments import PathLike

TOLERANCE = 1e-4  # Of an output's largest value, or of 1.

Arrays = Mapping[str, np.ndarray]


def session_options(library: PathLike | None) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Errors are raised anyway.
    if library is not None:
        if not os.path.isfile(library):
            raise FileNotFoundError(f"there is no operator library at {library}")
        try:
            options.register_custom_ops_library(os.path.abspath(library))
        except Exception as error:  # ONNX Runtime's errors have no common base.
            raise ValueError(f"{library} is not the operator library: {error}") from None
    return options


class Checker:
    def __init__(self, content: bytes, options: onnxruntime.SessionOptions) -> None:
        try:
            self._session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        except Exception as error:
            raise NotImplementedError(f"ONNX Runtime cannot load the export: {error}") from None

    def run(self, inputs: Arrays, names: list[str], which: str) -> list[np.ndarray]:
        try:
            return self._session.run(names, dict(inputs))
        except Exception as error:
            raise ValueError(f"the export fails on {which}: {error}") from None

    def compare(self, inputs: Arrays, expected: Arrays, which: str) -> None:
        results = self.run(inputs, list(expected), which)
        for (name, wanted), found in zip(expected.items(), results, strict=True):
            if difference := _difference(found, wanted):
                raise ValueError(
                    f"the export differs from the model on {which}: {name} {difference}. The model "
                    "may depend on something that the file does not take, such as another stride "
                    "or random numbers, or a score may lie at a threshold"
                )


def _difference(found: np.ndarray, wanted: np.ndarray) -> str | None:
    if found.shape != wanted.shape:
        return f"has shape {list(found.shape)}, not {list(wanted.shape)}"
    if wanted.dtype.kind != "f":
        wrong = found != wanted
    else:
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
        wrong = ~np.isclose(found, wanted, rtol=0, atol=TOLERANCE * scale, equal_nan=True)
    if not wrong.any():
        return None
    return f"differs in {wrong.sum():,} values, as in {found[wrong][0]} for {wanted[wrong][0]}"
