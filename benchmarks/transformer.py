"""Point Transformer V3 beside the published code on spconv, each in a process of its own."""

from __future__ import annotations

import importlib
import importlib.util
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

import sparseengine as se

from .scans import as_sites, resized
from .timing import print_header, print_row
from .worker import in_process, print_result

CHANNELS = 4


def _stand_in(name: str, **members: object) -> None:
    """For two packages that take long to install, and that do next to none of the work."""
    if name not in sys.modules and importlib.util.find_spec(name.partition(".")[0]) is None:
        module = sys.modules[name] = types.ModuleType(name)
        vars(module).update(members)


def published_model(folder: Path) -> torch.nn.Module:
    """From a checkout of Pointcept/PointTransformerV3, with its random orders turned off."""
    _stand_in("timm.models.layers", DropPath=torch.nn.Identity)
    _stand_in(
        "torch_scatter",
        segment_csr=lambda rows, ends, reduce: torch.segment_reduce(rows, reduce, offsets=ends),
    )
    package = sys.modules["published_v3"] = types.ModuleType("published_v3")
    package.__path__ = [str(folder)]
    model = importlib.import_module("published_v3.model").PointTransformerV3(
        CHANNELS, enable_flash=False
    )
    for module in model.eval().modules():
        if hasattr(module, "shuffle_orders"):
            module.shuffle_orders = False
        if hasattr(module, "indice_key"):
            module.train()  # On a CPU, spconv can add a bias only in this mode.
    return model


def run_published(model: Any, features: torch.Tensor, sites: torch.Tensor) -> torch.Tensor:
    cells, batch = sites[:, 1:], sites[:, 0].long()
    return model(
        {"feat": features, "grid_coord": cells, "coord": cells.float(), "batch": batch}
    ).feat


def _largest_difference(folder: Path, sites: torch.Tensor) -> float:
    published, features = published_model(folder), torch.randn(len(sites), CHANNELS)
    ours = se.models.load_point_transformer(published.state_dict())
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # On more, spconv's CPU kernels lose terms.
    try:
        with torch.no_grad():
            expected = run_published(published, features, sites)
            found = ours(se.SparseTensor(features, sites)).features
    finally:
        torch.set_num_threads(threads)
    return float((found - expected).abs().max() / expected.abs().max())


def report(voxels: np.ndarray, folder: Path | None, rounds: int) -> None:
    sides = {"sparseengine": ""} | ({"published, on spconv": str(folder)} if folder else {})
    runs = [
        [in_process(__name__, [source], voxels) for source in sides.values()] for _ in range(rounds)
    ]
    results = [min(side) for side in zip(*runs, strict=True)]
    widths = print_header(["Point Transformer V3, inference", "ms", "ratio", "peak MB"], 31)
    for name, (seconds, peak, _) in zip(sides, results, strict=True):
        ratio = seconds / results[0].seconds
        print_row([name, f"{seconds * 1e3:,.0f}", f"{ratio:.1f}", f"{peak:,.0f}"], widths)
    if folder:
        difference = _largest_difference(folder, as_sites(resized(voxels, 5000)))
        print(f"On the same weights, the outputs differ by {difference:.0e} of the largest.")


def _prepare(source: str, sites: torch.Tensor) -> Callable[[], object]:
    features = torch.randn(len(sites), CHANNELS)
    if source:
        published = published_model(Path(source))
        return lambda: run_published(published, features, sites)
    model = se.models.PointTransformer(CHANNELS, None).eval()
    return lambda: model(se.SparseTensor(features, sites))


if __name__ == "__main__":
    torch.manual_seed(0)
    print_result(torch.no_grad()(_prepare(sys.argv[1], as_sites(np.load(sys.argv[2])))))
