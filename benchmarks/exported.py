"""MinkUNet34C as an ONNX file in both forms, beside eager mode, each in a process of its own."""

from __future__ import annotations

import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

import sparseengine as se

from .engines import IN_CHANNELS, Sparseengine
from .scans import as_sites, resized
from .timing import best_seconds, print_header, print_row
from .worker import forget_peak, in_process, peak_mb


def _model() -> torch.nn.Module:
    torch.manual_seed(0)
    return Sparseengine().unet().eval()


def report(voxels: np.ndarray, library: Path | None, rounds: int) -> None:
    forms = {"standard operators": None} | ({"our operators": library} if library else {})
    sites = as_sites(resized(voxels, 2000))
    example = se.SparseTensor(torch.randn(len(sites), IN_CHANNELS), sites)
    with tempfile.TemporaryDirectory() as folder:
        sides = {"eager mode": ["", ""]}
        for name, used in forms.items():
            se.deploy.export_onnx(_model(), example, path := Path(folder, name), library=used)
            sides[name] = [str(path), str(used or "")]
        runs = [[in_process(__name__, a, voxels) for a in sides.values()] for _ in range(rounds)]
    results = [min(side) for side in zip(*runs, strict=True)]
    columns = ["MinkUNet34C in ONNX Runtime", "ms", "ratio", "peak MB beyond imports", "ratio"]
    widths, (eager_seconds, eager_peak, eager_start) = print_header(columns, 27), results[0]
    for name, (seconds, peak, start) in zip(sides, results, strict=True):
        ratios = seconds / eager_seconds, (peak - start) / (eager_peak - eager_start)
        cells = (
            f"{seconds * 1e3:,.0f}",
            f"{ratios[0]:.2f}",
            f"{peak - start:,.0f}",
            f"{ratios[1]:.2f}",
        )
        print_row([name, *cells], widths)


def _prepare(path: str, library: str, sites: torch.Tensor) -> Callable[[], object]:
    features = torch.randn(len(sites), IN_CHANNELS)
    if not path:
        model = _model()
        return torch.no_grad()(lambda: model(se.SparseTensor(features, sites)))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.enable_mem_pattern = False  # It would serve only scans of one and the same size.
    if library:
        options.register_custom_ops_library(library)
    session = onnxruntime.InferenceSession(path, options)
    inputs = {"features": features.numpy(), "coordinates": sites.numpy()}
    return lambda: session.run(None, inputs)


if __name__ == "__main__":
    import onnxruntime

    imported = peak_mb()  # So the memory of a run includes the weights.
    run = _prepare(sys.argv[1], sys.argv[2], as_sites(np.load(sys.argv[3])))
    forget_peak()
    print(json.dumps([best_seconds(run, 3), peak_mb(), imported]))
