"""GPU speed beside the portable back end, the dense `mm` rate, and spconv or spconv-triton."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import importlib.util
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch

from sparseengine._backends import dispatch, portable

from .engines import Sparseengine, Spconv
from .scans import as_sites, load_voxels, resized
from .timing import print_header, print_row
from .workloads import prepare, useful_flops

LAYER_VOXELS = 50_000
CASES = [
    *((work, "fp16") for work in ("map", "conv32", "conv96", "conv256")),
    *(("conv96", kind) for kind in ("bf16", "tf32", "fp32")),
    *((work, "fp16") for work in ("unet_infer", "unet_fused", "unet_train")),
]
DTYPES = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "tf32": torch.float32,
    "fp32": torch.float32,
}


class Peer(Spconv):
    def __init__(self, package: str) -> None:
        self.sp = importlib.import_module(f"{package}.pytorch")


@contextlib.contextmanager
def working_in(kind: str, device: torch.device, training: bool = False) -> Iterator[None]:
    """New tensors and layers get this type; training keeps float32 weights and uses autocast."""
    torch.set_default_dtype(torch.float32 if training else DTYPES[kind])
    torch.set_float32_matmul_precision("high" if kind == "tf32" else "highest")
    try:
        with torch.autocast(device.type, torch.float16, enabled=training, cache_enabled=False):
            yield
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_float32_matmul_precision("highest")


def median_ms(run: Callable[[], object], device: torch.device) -> float:
    """Of calls queued back to back, so the host's time counts only where the card waits for it."""
    wait = torch.get_device_module(device).synchronize

    def mean_seconds(calls: int) -> float:
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        wait()
        return (time.perf_counter() - start) / calls

    mean_seconds(2)
    calls = max(int(0.05 / mean_seconds(1)), 1)
    return 1e3 * statistics.median(mean_seconds(calls) for _ in range(5))


def engine_ms(engine: Any, work: str, kind: str, sites: torch.Tensor) -> float:
    with working_in(kind, sites.device, work == "unet_train"):
        with sites.device:
            run = prepare(engine, work, sites)
        return median_ms(run, sites.device)


def portable_ms(work: str, kind: str, sites: torch.Tensor) -> float:
    """With the maps still built on the card."""
    plain = dispatch.Backends(portable, portable)
    with mock.patch.multiple(dispatch, _host=plain, _off_host=lambda _: plain):
        return engine_ms(Sparseengine(), work, kind, sites)


def mm_ms(work: str, kind: str, sites: torch.Tensor) -> float:
    """How long the useful arithmetic would take at the rate of a large dense product."""
    size = 8192 if sites.is_cuda else 64
    with working_in(kind, sites.device):
        with sites.device:
            flops = useful_flops(work, sites)  # In this type, its kernels are compiled already.
        matrix = torch.randn(size, size, device=sites.device)
        return flops * median_ms(lambda: matrix @ matrix, sites.device) / (2 * size**3)


def peer_cell(package: str, work: str, kind: str, sites: torch.Tensor) -> str:
    if work == "unet_fused" or kind == "tf32":
        return ""
    try:
        return f"{engine_ms(Peer(package), work, kind, sites):.3f}"
    except Exception as error:  # Such as a CPU-only spconv, or a type that it lacks.
        return type(error).__name__


def report(
    voxels: np.ndarray, device: torch.device, cases: list[tuple[str, str]], peers: list[str]
) -> None:
    widths = print_header(["ms", "voxels", "sparseengine", "portable", "mm rate", *peers], 16)
    for work, kind in cases:
        cells = resized(voxels, LAYER_VOXELS) if work.startswith("conv") else voxels
        case = work, kind, as_sites(cells).to(device)
        times = engine_ms(Sparseengine(), *case), portable_ms(*case), mm_ms(*case)
        own = [f"{ms:.3f}" if ms else "" for ms in times]
        others = [peer_cell(package, *case) for package in peers]
        print_row([f"{work} {kind}", f"{len(cells):,}", *own, *others], widths)


def main() -> None:
    installed = [name for name in ("spconv", "spconv_triton") if importlib.util.find_spec(name)]
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--scan", help="as for `python -m benchmarks`; default: a made-up sweep")
    parser.add_argument("--voxel-size", type=float, default=0.05, help="for a point-cloud file")
    parser.add_argument("--peers", nargs="*", choices=installed, default=installed)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch sees no card")
    try:
        voxels = load_voxels(args.scan, args.voxel_size)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(f"{args.scan or 'A made-up sweep'} on {torch.cuda.get_device_name(0)}")
    report(voxels, torch.device("cuda", 0), CASES, args.peers)


if __name__ == "__main__":
    main()
