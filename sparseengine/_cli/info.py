"""Describe scans or models."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

from ..io import find_files
from ..io._scratch import scratch_folder
from ..segmentation import _checkpoint, _units
from ..segmentation._codes import ASPRS_NAMES
from ..segmentation._outline import Outline
from ..segmentation._preparation import LABEL_NAMES
from ..segmentation._source import MAX_CODES, Reading, Source, Spread, Summary
from ..segmentation._training_options import VOXEL_SIZES
from . import arguments
from .console import explained, say

AFTER_INTERRUPTION = ""
_MODEL_SUFFIXES = (".pt", ".pth", ".ckpt")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="*",
        action=arguments.Paths,
        metavar="PATH",
        help="scans, folders or models (the aerial model)",
    )
    arguments.add_flag(parser, "--json", "print a line of JSON for each file")
    arguments.add_reading(parser)


def _describe_model(path: Path) -> dict[str, Any]:
    saved = _checkpoint.read(path)
    model = _checkpoint.build_model(saved, path)
    task, training = model.task, saved.get("training")
    return {
        "model": str(path),
        "format_version": saved["format_version"],
        "classes": task.classes,
        "label": task.label,
        "attributes": task.attributes,
        "voxel_size": sorted({task.voxel_size, task.max_voxel_size}),
        "trained_densities": task.densities,
        "widths": task.widths,
        "parameters": sum(weight.numel() for weight in model.parameters()),
        "steps": training and {"done": training["step"], "planned": training["recipe"]["steps"]},
    }


def _describe_units(source: Source) -> tuple[np.ndarray | None, dict[str, Any]]:
    """The scale to metres, unless the scan has none, and what to say of it."""
    name = None
    try:
        crs = _units.read_crs(source.sample.las_header)
        name = crs and crs.name
    except ValueError:
        name = "cannot be understood"
    try:
        scale = source.scale()
    except ValueError as error:
        return None, {"crs": name, "units": str(error).removeprefix(f"{source.name}: ")}
    if scale is None:
        return np.ones(3), {"crs": name, "units": "not stated; taken as m"}
    across, up = map(_units.unit_name, scale[1:])
    return scale, {"crs": name, "units": across if across == up else f"{across}, heights in {up}"}


def _describe_scan(path: Path, reading: Reading) -> dict[str, Any]:
    source = Source(path, reading)
    sample, header = source.sample, source.sample.las_header
    scale, units = _describe_units(source)
    label = next((name for name in LABEL_NAMES if name in sample), None)
    summary, axes = Summary(list(sample.attributes), label), {axis: Spread() for axis in "xyz"}
    dropped = 0
    with scratch_folder() as folder:
        outline = Outline(folder / "outline", VOXEL_SIZES[0])
        for chunk in source.chunks():
            summary.add(chunk)
            for spread, values in zip(axes.values(), chunk.xyz.T, strict=True):
                spread.add(values)
            if scale is not None:
                outline.add(chunk.xyz * scale)
            dropped += chunk.dropped
        outline.finish()

    def ranges(spreads: dict[str, Spread]) -> dict[str, Any]:
        return {name: [s.least, s.most] if s.count else None for name, s in spreads.items()}

    codes = sorted(summary.codes.items()) if len(summary.codes) <= MAX_CODES else []
    las = header and f"LAS {header.version}, point format {header.point_format.id}"
    return {
        "scan": str(path),
        "format": las or path.suffix.lower()[1:],
        "points": axes["x"].count,
        "dropped": dropped,
        **units,
        "density": outline.density or None,
        "bounds": ranges(axes),
        "attributes": ranges(summary.spreads),
        "label": label,
        "codes": {f"{code:.12g}": count for code, count in codes},
    }


def _cell(key: str, value: Any) -> str:
    if isinstance(value, list):
        joint = (
            ", "
            if key in ("classes", "widths") or not value or isinstance(value[0], str)
            else " to "
        )
        return joint.join(_cell(key, item) for item in value) or "none"
    if isinstance(value, float):
        return f"{value:.3g}" if "densit" in key else f"{value:.12g}"
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else str(value)


def _as_text(facts: dict[str, Any]) -> str:
    lines = []
    for key, value in facts.items():
        title = key.replace("_", " ")
        if isinstance(value, dict):
            lines.append(title)
            names = ASPRS_NAMES if key == "codes" and facts["label"] == "classification" else {}
            for name, entry in value.items():
                lines.append(f"  {f'{name} {names.get(name, str())}':<23} {_cell(key, entry)}")
        else:
            unit = " points per square metre" if "densit" in key and value else ""
            lines.append(f"{title:<26}{_cell(key, value)}{unit}")
    return "\n".join(lines)


def run(options: argparse.Namespace) -> None:
    given = options.paths or [_checkpoint.SHIPPED]
    is_shipped = [str(path) == arguments.SHIPPED_NAME and not path.exists() for path in given]
    paths = find_files(
        _checkpoint.SHIPPED if s else p for p, s in zip(given, is_shipped, strict=True)
    )
    scans = [path for path in paths if path.suffix.lower() not in _MODEL_SUFFIXES]
    arguments.check_reading(options, scans)
    if not scans and (flags := arguments.flags_among(options, ("units", "z_units"))):
        raise ValueError(f"{flags[0]} has no effect on a model")
    reading, failures = Reading(**arguments.given(options, Reading)), []
    for path in paths:
        try:
            facts = _describe_scan(path, reading) if path in scans else _describe_model(path)
        except (OSError, ValueError, ImportError) as error:
            failures.append(f"error: {explained(error)}")
            continue
        say(json.dumps(facts) if options.json else _as_text(facts) + "\n" * (path != paths[-1]))
    if failures:
        sys.exit("\n".join(failures))
