"""From labelled scans to a task and a dataset, in two passes that each hold one chunk at a time."""

from __future__ import annotations

import collections
import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ..io import PointCloud
from ..io._cloud import canonical_name
from . import _fit, _version1
from ._classify import warn_of_dropped
from ._codes import AERIAL_CLASSES, NEVER_CLASSIFIED, NOISE
from ._crops import thinnest
from ._dataset import Dataset
from ._options import IneffectiveOption
from ._scenes import random_scene
from ._source import MAX_CODES, ScanLike, Source, Spread, Summary, usable
from ._task import RETURNS, Task, check_classes, class_indices, has_numbers, numbers
from ._training_options import LEAST_AERIAL_VOXEL, WIDTHS, TrainingOptions

LABEL_NAMES = ("classification", "label", "class", "scalar_classification", "scalar_label")
_USUAL_INPUTS = ("intensity", *RETURNS, "red", "green", "blue")
_CROWDED_COLUMN = 400  # points above one voxel's square


def find_label(cloud: PointCloud) -> str:
    for name in LABEL_NAMES:
        if name in cloud:
            return name
    raise ValueError(f"{cloud.source}: pass --label with one of {list(cloud.attributes)}")


def _find_classes(summaries: Sequence[Summary], label: str) -> dict[str, list[int]]:
    """A class for each code, but for negative ones and LAS's codes for no class and for noise."""
    counts = sum((summary.codes for summary in summaries), collections.Counter[float]())
    if len(counts) > MAX_CODES or any(code != round(code) for code in counts):
        raise ValueError(f"{label!r} does not look like class codes; pass --label or --classes")
    unused = (NEVER_CLASSIFIED, *NOISE) if label.endswith("classification") else ()
    return {f"class {c:.0f}": [int(c)] for c in sorted(counts) if c >= 0 and c not in unused}


def _choose_inputs(
    summaries: Sequence[Summary], asked: Sequence[str] | None
) -> tuple[dict[str, list[float]], bool]:
    """The mean and deviation of each input, and whether return numbers are among them."""
    recorded = [summary.recorded() for summary in summaries]
    if asked is None:
        names = [name for name in _USUAL_INPUTS if all(name in found for found in recorded)]
    else:
        names = [name for name in asked if any(name in found for found in recorded)]
        for name in [name for name in asked if name not in names]:
            if not any(summary.spreads[name].count for summary in summaries):
                raise ValueError(f"the training scans have no attribute {name!r} with numbers")
            warnings.warn(f"--attributes {name}: it never varies", IneffectiveOption, stacklevel=2)
    inputs = {}
    for name in [name for name in names if name not in RETURNS]:
        spread = Spread()
        for summary, found in zip(summaries, recorded, strict=True):
            spread.merge(summary.spreads[name] if name in found else Spread())
        inputs[name] = [spread.mean, spread.deviation]
    return inputs, any(name in RETURNS for name in names)


def is_aerial(task: Task) -> bool:
    """Whether made-up terrain suits the task. The heights of version 1 cannot follow slopes."""
    return task.voxel_size >= LEAST_AERIAL_VOXEL and task.network != _version1.NETWORK


class Preparation:
    """Reads the scans once to settle `task`. `given` is that of a model to go on from."""

    def __init__(
        self, scans: Sequence[ScanLike], options: TrainingOptions, given: Task | None
    ) -> None:
        self._scans, self._options = scans, options
        self._without_units = self._left_out = 0
        sample = Source(scans[0], options).sample
        label = options.label or (given.label if given and given.label in sample else None)
        label = canonical_name(label or find_label(sample))
        asked = options.attributes and list(dict.fromkeys(map(canonical_name, options.attributes)))
        if label in (given.attributes if given else asked or ()):
            raise ValueError(f"{label!r} cannot be both the label and an input")
        names = (
            given.attributes if given else _USUAL_INPUTS if asked is None else [*asked, *RETURNS]
        )
        self._summaries = [
            self._summarize(scan, [n for n in names if n != label], label) for scan in scans
        ]

        if options.classes is not None:
            classes = check_classes(options.classes)
        elif given and label == canonical_name(given.label):
            classes = given.classes
        else:
            classes = _find_classes(self._summaries, label)
        if len(classes) < 2:
            raise ValueError(
                f"training needs two classes or more, but {label!r} gives {list(classes)}"
            )
        if given:
            self.task = dataclasses.replace(given, classes=classes, label=label)
        else:
            inputs, uses_returns = _choose_inputs(self._summaries, asked)
            (least, most), widths = options.voxel_sizes, list(options.widths or WIDTHS)
            network = options.network or Task.network
            self.task = Task(
                classes, label, least, inputs, widths, most, uses_returns, None, network
            )
        if options.made_up:
            self._check_made_up()

    def _summarize(self, scan: ScanLike, names: Sequence[str], label: str) -> Summary:
        source, summary, dropped = Source(scan, self._options), Summary(names, label), 0
        numbers(source.sample, label)
        for chunk in source.chunks():
            summary.add(chunk, usable(chunk, label, self._options.classes or {}))
            dropped += chunk.dropped
        warn_of_dropped(source.name, dropped)
        return summary

    def _check_made_up(self) -> None:
        task = self.task
        written = [codes[0] for codes in AERIAL_CLASSES.values()]
        known = class_indices(np.array(written), task.classes) >= 0
        if not (is_aerial(task) and known.all()):
            raise ValueError(
                f"--made-up scenes are aerial: they need voxels of {LEAST_AERIAL_VOXEL} m or more, "
                f"classes for the ASPRS codes {written}, and a model newer than format version 1"
            )

    def _labelled(self, source: Source, names: Sequence[str]) -> Iterator[PointCloud]:
        task = self.task
        _fit.require_inputs(task, source)
        scale, has_units = _fit.scale_for(task, source, self._options)
        self._without_units += not has_units
        for chunk in source.chunks():
            target = class_indices(chunk[task.label], task.classes)
            inputs = {name: chunk[name] for name in names if has_numbers(chunk, name)}
            cloud = PointCloud(chunk.xyz * scale, inputs | {"target": target})
            cloud = cloud[usable(chunk, task.label, task.classes)]
            self._left_out += len(chunk) - len(cloud)
            yield cloud

    def notes(self, dataset: Dataset) -> Iterator[str]:
        """What was assumed or left out, and might not be what the user meant."""
        if self._without_units:
            yield f"{self._without_units} scans state no units and were taken to be in metres."
        listed = {code for codes in self.task.classes.values() for code in codes}
        if unlisted := sorted({code for s in self._summaries for code in s.codes} - listed):
            yield f"Codes in no class: {', '.join(f'{code:g}' for code in unlisted[:20])}."
        if self._left_out:
            yield f"Left out {self._left_out:,} noise and withheld points."
        for name, size in zip(self.task.classes, dataset.class_sizes, strict=True):
            if not size:
                yield f"The scans have no point of the class {name!r}."

    def store(self, folder: Path) -> Dataset:
        """Read the scans again into `folder`, and add the densities that they cover to `task`."""
        task = self.task
        dataset = Dataset(folder, task.voxel_size, len(task.classes))
        for scan, summary in zip(self._scans, self._summaries, strict=True):
            names = [n for n in task.attributes if n in _fit.inputs_to_use(task, summary)]
            dataset.add(self._labelled(Source(scan, self._options), names), names)
        if not dataset.class_sizes.any():
            raise ValueError("no training point has a code of the classes; check --classes")
        densities = [scan.outline.density for scan in dataset.scans if scan.outline.density]
        if np.median(densities) * task.voxel_size**2 > _CROWDED_COLUMN:
            message = (
                f"the scans have about {np.median(densities):,.0f} points per square metre, so "
                f"voxels of {task.voxel_size} m lose their detail; try a smaller --voxel-size"
            )
            warnings.warn(message, stacklevel=2)
        if task.network != _version1.NETWORK:
            densities += [thinnest(task, density) for density in densities] + (task.densities or [])
            self.task = dataclasses.replace(task, densities=[min(densities), max(densities)])
        for seed in range(self._options.made_up):
            scene = random_scene(seed)
            is_labelled = scene["classification"] != NEVER_CLASSIFIED
            scene = scene.with_attributes(
                target=class_indices(scene["classification"], task.classes)
            )
            dataset.add([scene[is_labelled]], RETURNS * task.uses_returns, scene.xyz[~is_labelled])
        return dataset
