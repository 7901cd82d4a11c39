"""The command line."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable, Sequence
from pathlib import Path

_DEFAULT_STEPS, _SYNTHETIC_STEPS = 1500, 400
_WIDTHS = [16, 32, 48, 64, 64, 64, 48, 32, 16]


def _at_least(kind: type, least: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be at least {least}, got {text}")
        return value

    return number


def _class(text: str) -> tuple[str, list[int]]:
    name, _, codes = text.rpartition("=")
    try:
        if name:
            return name, [int(code) for code in codes.split(",")]
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(
        f"expected NAME=CODE[,CODE...], such as tree=4,5; got {text!r}"
    )


def _parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    count, whole = _at_least(int, 1), _at_least(int, 0)

    add = parser.add_argument_group("data (files or folders)").add_argument
    add("--train", nargs="+", type=Path, metavar="PATH", help="labelled scans to learn from")
    add("--val", nargs="+", type=Path, metavar="PATH", help="labelled scans to score on")
    add("--predict", nargs="+", type=Path, metavar="PATH", help="scans to label, of any size")
    add("--label", metavar="NAME", help="attribute with the labels (classification or label)")
    add(
        "--classes",
        nargs="+",
        type=_class,
        metavar="NAME=CODES",
        help="label codes of each class; the first is written, unlisted ones are ignored",
    )
    add("--attributes", nargs="*", metavar="NAME", help="inputs (intensity, returns and colour)")

    add = parser.add_argument_group("output").add_argument
    add("--out", type=Path, default=Path("runs/segment"), help="folder (%(default)s)")
    add("--checkpoint", type=Path, metavar="FILE", help="to write or read (OUT/checkpoint.pt)")
    add("--format", choices=("las", "laz", "ply", "pcd", "npz"), help="(that of the input)")
    add("--show", action="store_true", help="open the first labelled scan in Open3D")

    add = parser.add_argument_group("training").add_argument
    add("--steps", type=count, help=f"({_DEFAULT_STEPS}; {_SYNTHETIC_STEPS} on synthetic data)")
    add("--voxel-size", type=_at_least(float, 1e-6), default=0.5, help="(%(default)s)")
    add("--widths", nargs="+", type=count, default=_WIDTHS, help="channels of the U-Net's stages")
    add("--crop-size", type=count, default=40, help="side of a crop, in voxels (%(default)s)")
    add("--batch-size", type=count, default=3, help="crops per step and process (%(default)s)")
    add("--learning-rate", type=_at_least(float, 1e-9), default=0.005, help="(%(default)s)")
    add("--seed", type=whole, default=0, help="(%(default)s)")
    add("--save-every", type=count, default=100, metavar="STEPS", help="(%(default)s)")
    add("--resume", action="store_true", help="go on from the checkpoint of the same command")

    add = parser.add_argument_group("running").add_argument
    add("--device", default="cpu", help="such as cpu or cuda (%(default)s)")
    add("--amp", action="store_true", help="mixed precision, in bfloat16")
    add("--tile-size", type=count, default=192, help="side of a tile, in voxels (%(default)s)")
    add("--halo", type=whole, default=32, help="context around a tile, in voxels (%(default)s)")
    add("--adjoining", action="store_true", help="the --predict files are parts of one scene")
    return parser


def parse_options(description: str, arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser(description)
    options = parser.parse_args(arguments)
    if options.predict and (options.train or options.val or options.resume or options.classes):
        parser.error("--predict takes its model and classes from --checkpoint; train separately")
    if options.val and not options.train:
        parser.error("--val needs --train")
    if options.classes:
        codes = [code for _, codes in options.classes for code in codes]
        if len(set(codes)) < len(codes) or len(dict(options.classes)) < len(options.classes):
            parser.error("--classes uses a name or a code twice")
        options.classes = dict(options.classes)
    options.checkpoint = options.checkpoint or options.out / "checkpoint.pt"
    options.steps = options.steps or (_DEFAULT_STEPS if options.train else _SYNTHETIC_STEPS)
    return options
