"""The command line."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch

from . import kitti

# The options that shape a model, and those that only mean something for a KITTI folder.
MODEL_OPTIONS = ("classes", "range", "voxel_size")
_KITTI_OPTIONS = (
    *MODEL_OPTIONS,
    "train_split",
    "val_split",
    "hold_out",
    "all_around",
    "no_augment",
)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def _parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--predict", type=Path, nargs="+", default=[], metavar="PATH", help="sweeps or folders")
    add("--checkpoint", type=Path, metavar="FILE", help="use these weights and skip training")
    add("--out", type=Path, default=Path("runs/detect"), help="the folder for all results")
    add("--steps", type=positive, default=1000, help="training steps")
    add("--batch-size", type=positive, default=1, help="scenes in a step")
    add("--learning-rate", type=float, default=4e-3)
    add("--scenes", type=positive, default=250, help="synthetic scenes to train on")
    add("--test-scenes", type=positive, default=50, help="unseen synthetic scenes to score")
    add("--score", type=float, default=0.4, help="the least score of a listed or drawn box")
    add("--seed", type=int, default=0)
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--show", action="store_true", help="also open each result in an Open3D window")

    group = parser.add_argument_group("real data")
    add = group.add_argument
    add("--kitti", type=Path, metavar="FOLDER", help="with velodyne, label_2 and calib")
    add("--classes", nargs="+", metavar="NAME", help=f"default: {' '.join(kitti.CLASSES)}")
    add(
        "--range",
        type=float,
        nargs=6,
        metavar=("XMIN", "YMIN", "ZMIN", "XMAX", "YMAX", "ZMAX"),
        help=f"in metres; default: {' '.join(f'{bound:g}' for bound in kitti.RANGE)}",
    )
    add(
        "--voxel-size",
        type=float,
        nargs=3,
        metavar=("X", "Y", "Z"),
        help=f"in metres; default: {' '.join(map(str, kitti.VOXEL_SIZE))}",
    )
    add("--all-around", action="store_true", help="the labels also cover what the camera misses")
    add("--no-augment", action="store_true", help="do not turn, mirror or scale the frames")
    add("--train-split", type=Path, metavar="FILE", help="a list of the frames to train on")
    add = group.add_mutually_exclusive_group().add_argument
    add("--val-split", type=Path, metavar="FILE", help="a list of the frames to score")
    add("--hold-out", type=float, default=0.0, metavar="SHARE", help="score these last frames")
    return parser


def parse(argv: Sequence[str] | None, description: str | None) -> argparse.Namespace:
    parser = _parser(description)
    args = parser.parse_args(argv)
    if not args.kitti and (given := [name for name in _KITTI_OPTIONS if getattr(args, name)]):
        parser.error(f"{flag(given[0])} needs --kitti")
    if not 0 <= args.hold_out < 1:
        parser.error(f"--hold-out must be at least 0 and below 1, got {args.hold_out}")
    if args.range and not all(a < b for a, b in zip(args.range, args.range[3:], strict=False)):
        parser.error(f"--range needs three minima and then three greater maxima, got {args.range}")
    if args.classes and len({name.lower() for name in args.classes}) < len(args.classes):
        parser.error(f"--classes repeats a name: {' '.join(args.classes)}")
    if any(name.lower() == "dontcare" for name in args.classes or []):
        parser.error("--classes cannot hold DontCare, which marks regions without 3D boxes")
    return args
