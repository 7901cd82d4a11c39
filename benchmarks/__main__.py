"""CPU speed and memory beside spconv (if installed), plain torch and the processor's peak."""

from __future__ import annotations

import argparse
import importlib.util
import zipfile
from pathlib import Path

import numpy as np
import torch

from sparseengine._backends import native

from . import builds, chart, exported, neighbours, operations, overhead, segments, transformer
from .engines import ENGINES
from .scans import as_sites, load_voxels, resized
from .timing import best_seconds, print_header, print_row
from .worker import Result, measure
from .workloads import OURS_ALONE, WORK, useful_flops

PARTS = (
    "engines",
    "conditions",
    "operations",
    "overhead",
    "segments",
    "neighbours",
    "transformer",
    "onnx",
)


def _ms(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds * 1e3:,.{int(seconds < 0.1)}f}"


def _peak_flops() -> float:
    """Of float32 multiply-adds that stay in registers, on all threads."""
    steps = 2_000_000
    return native.host.multiply_add(steps) / best_seconds(lambda: native.host.multiply_add(steps))


def _mm_flops() -> float:
    matrix = torch.randn(2048, 2048)
    return 2 * 2048**3 / best_seconds(lambda: matrix @ matrix, 1.0)


def compare_engines(args: argparse.Namespace, voxels: np.ndarray) -> dict[str, dict[str, float]]:
    names = [*args.engines, "FMA peak"]
    extra = ["spconv / ours"] * ("spconv" in names)
    widths = print_header(
        ["work", *(f"{name} ms" for name in names), *extra, "peak MB, in that order"], 15
    )
    table = {}
    for work in args.work:
        engines = ["sparseengine"] if work in OURS_ALONE else args.engines
        results: dict[str, Result] = {}
        for engine in engines * args.rounds:  # In turn, so that noise falls on all alike.
            result = measure(engine, work, voxels)
            results[engine] = min(result, results.get(engine, result))
        times = table[work] = {engine: result.seconds for engine, result in results.items()}
        if flops := useful_flops(work, as_sites(voxels)):
            times["FMA peak"] = flops / _peak_flops()
        ratio = f"{times['spconv'] / times['sparseengine']:.1f}" if "spconv" in times else ""
        peaks = " / ".join(f"{result.peak_mb:.0f}" for result in results.values())
        print_row(
            [work, *(_ms(times.get(name)) for name in names), *[ratio] * len(extra), peaks], widths
        )
    return table


def vary_conditions(args: argparse.Namespace, voxels: np.ndarray) -> None:
    shuffled = np.random.default_rng(0).permutation(voxels)
    cases: list[tuple[str, str, str, np.ndarray, dict[str, str]]] = [
        ("inference", "sparseengine", "unet_infer", voxels, {}),
        ("inference, rows shuffled", "sparseengine", "unet_infer", shuffled, {}),
        ("training", "sparseengine", "unet_train", voxels, {}),
        ("training, rows shuffled", "sparseengine", "unet_train", shuffled, {}),
        ("inference, one thread", "sparseengine", "unet_infer", voxels, {"OMP_NUM_THREADS": "1"}),
    ]
    for name in native.host.instruction_sets()[1:]:
        cases.append(
            (
                f"inference, {name} forced",
                "sparseengine",
                "unet_infer",
                voxels,
                {"SPARSEENGINE_ISA": name},
            )
        )
    for count in (100_000, 1_000_000, 2_000):
        cases.append(
            (
                f"inference, {count:,} voxels",
                "sparseengine",
                "unet_infer",
                resized(voxels, count),
                {},
            )
        )
    if "spconv" in args.engines:
        cases.append(("the same on spconv", "spconv", *cases[-1][2:]))
    widths = print_header(["U-Net", "ms", "us per voxel", "KB per voxel"], 28)
    for name, engine, work, cells, environment in cases:
        seconds, peak, start = measure(engine, work, cells, args.rounds, **environment)
        print_row(
            [
                name,
                _ms(seconds),
                f"{seconds * 1e6 / len(cells):.1f}",
                f"{(peak - start) * 1024 / len(cells):.1f}",
            ],
            widths,
        )


def main() -> None:
    installed = [name for name in ENGINES if importlib.util.find_spec(name)]
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--scan",
        help="a point-cloud file, or FILE.npz:NAME for integer voxels; default: a made-up sweep",
    )
    parser.add_argument("--voxel-size", type=float, default=0.05, help="for a point-cloud file")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--work", nargs="+", choices=WORK, default=WORK)
    parser.add_argument("--peers", nargs="*", choices=installed[1:], default=installed[1:])
    parser.add_argument(
        "--rounds",
        type=int,
        default=1,
        help="processes per figure; the best counts, or with --wheel the median",
    )
    parser.add_argument("--chart", type=Path, help="draw the engines' times into this PNG")
    parser.add_argument(
        "--published-v3",
        type=lambda text: Path(text).resolve(),
        metavar="DIR",
        help="a checkout of Pointcept/PointTransformerV3 to compare with; needs spconv and addict",
    )
    parser.add_argument(
        "--onnx-library",
        type=lambda text: Path(text).resolve(),
        metavar="FILE",
        help="the operator library, to time that form of an ONNX file too",
    )
    parser.add_argument(
        "--wheel", type=Path, help="time --work on this wheel and on the clone, instead of --parts"
    )
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be 1 or more")
    if args.wheel and not zipfile.is_zipfile(args.wheel):
        parser.error(f"{args.wheel} is not a wheel")
    if args.published_v3 and not (args.published_v3 / "model.py").is_file():
        parser.error(f"{args.published_v3} has no model.py")
    args.engines = ["sparseengine", *args.peers]
    try:
        voxels = load_voxels(args.scan, args.voxel_size)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    machine = f"{torch.get_num_threads()} threads, {native.host.instruction_set()}"
    title = f"{len(voxels):,} voxels, {machine}"
    print(f"{args.scan or 'A made-up sweep'}: {title}")
    print(f"FMA peak: {_peak_flops() / 1e9:.0f} GFLOPS; torch.mm: {_mm_flops() / 1e9:.0f} GFLOPS")
    if args.wheel:
        print()
        builds.report(voxels, args.wheel, args.work, args.rounds)
        return
    for part in args.parts:
        print()
        if part == "engines":
            table = compare_engines(args, voxels)
            if args.chart:
                compared = {work: times for work, times in table.items() if work not in OURS_ALONE}
                chart.draw(compared or table, title, args.chart)
        elif part == "conditions":
            vary_conditions(args, voxels)
        elif part == "neighbours":
            neighbours.report(as_sites(voxels))
        elif part == "onnx" and importlib.util.find_spec("onnxscript"):
            exported.report(voxels, args.onnx_library, args.rounds)
        elif part == "onnx":
            print("The ONNX part needs the onnx extra.")
        elif part == "overhead":
            overhead.report()
        elif part == "segments":
            segments.report(as_sites(voxels))
        elif part == "transformer":
            transformer.report(voxels, args.published_v3, args.rounds)
        else:
            operations.report(as_sites(voxels))


if __name__ == "__main__":
    main()
