"""Options that several subcommands take. One that is not given is None, so that it can be told."""

from __future__ import annotations

import argparse
import dataclasses
import glob
import math
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from ..segmentation import Segmenter, load_model
from ..segmentation._options import MAX_TURNS, IneffectiveOption, Options
from ..segmentation._source import Reading
from ..segmentation._units import UNITS

FORMATS = ("las", "laz", "ply", "pcd", "npz")
SHIPPED_NAME = "aerial"


def at_least(kind: type, least: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be at least {least}, got {text}")
        return value

    return number


count, whole = at_least(int, 1), at_least(int, 0)


def codes(text: str) -> list[int]:
    return [int(code) for code in text.split(",")]


def _class(text: str) -> tuple[str, list[int]]:
    name, _, listed = text.rpartition("=")
    try:
        if name:
            return name, codes(listed)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(
        f"expected NAME=CODE[,CODE...], such as tree=4,5; got {text!r}"
    )


class _Classes(argparse.Action):
    def __call__(self, parser: Any, options: Any, values: Any, flag: str | None = None) -> None:
        listed = [code for _, members in values for code in members]
        if len(set(listed)) < len(listed) or len(dict(values)) < len(values):
            parser.error("--classes uses a name or a code twice")
        options.classes = dict(values)


class Joined(argparse.Action):
    """Takes `a,b c` as three values, and adds to those of an earlier use."""

    def __call__(self, parser: Any, options: Any, values: Any, flag: str | None = None) -> None:
        earlier = getattr(options, self.dest) or []
        setattr(options, self.dest, earlier + [value for some in values for value in some])


class Paths(argparse.Action):
    """Expands `*` and `?`, which the shells of Windows leave to the program."""

    def __call__(self, parser: Any, options: Any, values: Any, flag: str | None = None) -> None:
        paths: list[Path] = []
        for text in values:
            pattern = text.replace("[", "[[]")  # A bracket is part of the name.
            matches = [] if os.path.lexists(text) else sorted(glob.glob(pattern))
            paths += map(Path, matches or [text])
        setattr(options, self.dest, paths)


def add_flag(group: Any, name: str, help: str) -> None:
    group.add_argument(name, action="store_true", default=None, help=help)


def add_model(group: Any) -> None:
    group.add_argument("--model", metavar="FILE", help="a model or checkpoint (the aerial model)")


def add_truth(group: Any, classes_help: str) -> None:
    group.add_argument("--label", metavar="NAME", help="the attribute with the true codes")
    group.add_argument(
        "--classes",
        nargs="+",
        type=_class,
        action=_Classes,
        metavar="NAME=CODES",
        help=classes_help,
    )


def add_reading(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("what a file may leave unsaid").add_argument
    add("--units", choices=UNITS, help="of the coordinates (those of the CRS, or else metres)")
    add("--z-units", choices=UNITS, help="of the heights, if they differ")
    add(
        "--columns",
        nargs="+",
        type=lambda text: text.split(","),
        action=Joined,
        metavar="NAME",
        help="every column of a text table or a bare array, such as id,x,y,z",
    )
    add("--decimal", choices=(".", ","), metavar="MARK", help="a text table's: . or ,")


def add_running(parser: argparse.ArgumentParser, int8: bool = False) -> None:
    group = parser.add_argument_group("running")
    add = group.add_argument
    add("--device", default="cpu", help="such as cpu or cuda (%(default)s)")
    add_flag(group, "--amp", "mixed precision, in bfloat16")
    if int8:
        add_flag(group, "--int8", "convolve in 8-bit integers, for CPUs; a few labels change")
    add_flag(group, "--adjoining", "the files are parts of one survey, and give each other context")
    add(
        "--turns",
        type=int,
        choices=range(1, MAX_TURNS + 1),
        metavar="N",
        help="average over N turned copies: better labels in up to N times as long (1)",
    )
    add("--tile-size", type=count, help=f"side of a tile, in voxels ({Segmenter.tile_size})")
    add("--halo", type=whole, help=f"context around a tile, in voxels ({Options.halo})")
    add("--max-points", type=count, help=f"a tile with more is split ({Options.max_points:,})")


def given(options: argparse.Namespace, kind: Any) -> dict[str, Any]:
    """Those fields of the dataclass `kind` that were given."""
    values = {field.name: getattr(options, field.name, None) for field in dataclasses.fields(kind)}
    return {name: value for name, value in values.items() if value is not None}


def flags_among(options: argparse.Namespace, names: Iterable[str]) -> list[str]:
    return [f"--{name.replace('_', '-')}" for name in names if getattr(options, name) is not None]


def check_reading(options: argparse.Namespace, paths: Sequence[Path]) -> None:
    Reading(**given(options, Reading)).check_against(paths)


def check_adjoining(options: argparse.Namespace, paths: Sequence[Path]) -> None:
    if options.adjoining and len(paths) == 1:
        warnings.warn("--adjoining has no effect on one file", IneffectiveOption, stacklevel=2)


def model_named(name: str | Path | None) -> Segmenter:
    is_shipped = name is None or (name == SHIPPED_NAME and not Path(name).is_file())
    return load_model(None if is_shipped else name)
